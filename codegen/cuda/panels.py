"""Emits the copies that gather one step's part of an operand, a panel, into shared memory.

A thread copies a few chunks in every step. Their addresses are written so that the compiler can work out before the
loop whatever does not change with the step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from convplan.codegen.cuda.packs import Packs
from convplan.codegen.cuda.scalars import Scalar
from convplan.codegen.cuda.writer import boolean
from convplan.codegen.ir.access import Access, Guard, Range
from convplan.codegen.ir.index import Index, ceil_div, index, variable
from convplan.codegen.ir.views import in_order_of
from convplan.codegen.maths.casts import storage_kind
from convplan.codegen.targets.gpu import lanes_for
from convplan.layouts.elements import Element

_LEAST_ASYNC_BYTES = 4  # cp.async copies no fewer
_CACHE_LINE = 128
# Chunks of one panel. Each keeps its address in registers, and a plain load its value too.
_UNROLLED_COPIES, _UNROLLED_LOADS = 16, 8
_MASK_BITS = 32


class Panel(NamedTuple):
    """An operand as it will lie in shared memory: in the order of its global memory, so that copies are wide."""

    name: str
    access: Access
    element: Element
    outer: Index
    inner: Index
    width: int  # neighbours along `inner` that one access copies, as a chunk

    @property
    def is_asynchronous(self) -> bool:
        return self.access.buffer.element == self.element and self.width * self.element.size >= _LEAST_ASYNC_BYTES


def declare_panel(code: Packs, name: str, access: Access, element: Element, side: Index, depth: Index) -> Panel:
    outer, inner, width = orientation(code, access, side, depth, lanes_for(element))
    depth_inner = boolean(inner is depth)
    code.line(f"using {name} = Panel<{storage_kind(element)}, {side.high + 1}, {depth.high + 1}, {depth_inner}>;")
    return Panel(name, access, element, outer, inner, width)


def orientation(code: Packs, access: Access, first: Index, second: Index, most: int) -> tuple[Index, Index, int]:
    """Two variables as (outer, inner, width). Inner allows the wider accesses or, on a tie, has the shorter stride."""
    for each in (first, second):
        code.bind(each, each)  # undo any earlier binding
    spans = [Range(each, index(each.high + 1)) for each in (first, second)]
    outer, inner = (span.variable for span in in_order_of(code.resolve_access(access), spans))
    outer_width = code.width(access, outer, min(most, outer.high + 1))
    inner_width = code.width(access, inner, min(most, inner.high + 1))
    if outer_width > inner_width:
        return inner, outer, outer_width
    return outer, inner, inner_width


def copy_panel(code: Packs, panel: Panel, thread: Index, step: Index, absent: Scalar | None) -> None:
    """Emit the copy in which some threads fill a panel. Where a guard fails it writes `absent`, or else zero."""
    threads, lines, pitch = thread.high + 1, panel.outer.high + 1, panel.inner.high + 1
    # Neighbouring threads read one cache line. A thread's further chunks stay on as few of the panel's lines as they
    # can, because in upd each line is a pixel whose coordinates take divisions.
    chunks = pitch // panel.width
    across = min(max(_CACHE_LINE // (panel.width * panel.element.size), threads // lines), chunks, threads)
    down = min(threads // across, lines)
    strips = chunks // across
    rounds = strips * ceil_div(lines, down)
    most_unrolled = _UNROLLED_COPIES if panel.is_asynchronous else _UNROLLED_LOADS
    lane = variable("lane", panel.width)
    with code.when(code.holds([Guard(thread, across * down)])), code.loop(rounds, min(rounds, most_unrolled)) as i:
        own_line, own_chunk = divmod(thread % (across * down), across)
        band, strip = divmod(i, strips)
        code.bind(panel.outer, band * down + own_line)
        code.bind(panel.inner, (strip * across + own_chunk) * panel.width + lane)
        parts = own_line * pitch + own_chunk * panel.width, band * down * pitch + strip * across * panel.width
        places = ", ".join(f"{panel.name}::place({code.integer(part)})" for part in parts)
        to = code.define("auto", f"in_{panel.name} + {panel.name}::joined({places})")

        first = code.resolve_access(panel.access).given(lane, 0)
        valid = _holds(code, first.guards, step, i) if rounds <= most_unrolled else code.holds(first.guards)
        if absent:
            with code.when(f"!{valid}"):
                code.line(f"store({to}, filled<{panel.width}>({absent.to(storage_kind(panel.element))}));")
        with code.when(valid if absent else "true"):
            if panel.is_asynchronous:
                code.line(f"copy_async<{panel.width * panel.element.size}>({to}, {code.pointer(first)}, {valid});")
            else:
                code.line(f"store({to}, {code.read(panel.access, lane, panel.element).name});")


def _holds(code: Packs, guards: Sequence[Guard], step: Index, chunk: Index) -> str:
    """The C condition for a chunk's guards, most of them tested at once.

    A guard such as that of the padding depends on the step only through a tap, which takes few values. The chunk has a
    mask with one bit for each of them, set where the guard fails. The step has a mask that picks its own.
    """
    failing, picking, others = [], [], []
    free_bits = _MASK_BITS
    for guard in guards:
        fixed, moving = _apart(guard.position, step)
        unit = math.gcd(*moving.terms.values()) or 1
        values = range(moving.low, moving.high + 1, unit)
        if not fixed.uses(chunk) or moving.uses(chunk) or len(values) > free_bits:
            others.append(guard)
            continue
        first_bit = _MASK_BITS - free_bits
        free_bits -= len(values)
        picking.append(f"1u << {code.integer((moving - moving.low) // unit + first_bit)}")
        for bit, value in enumerate(values, first_bit):
            failing.append(f"u32(!{code.holds([Guard(fixed + value, guard.size)])}) << {bit}")
    if not picking:
        return code.holds(others)
    fails, picked = (code.define("u32", " | ".join(each)) for each in (failing, picking))
    return code.define("bool", f"({fails} & {picked}) == 0 && {code.holds(others)}")


def _apart(value: Index, step: Index) -> tuple[Index, Index]:
    """`value` as the sum of what stays the same in all steps, and what moves."""
    moving = Index({term: weight for term, weight in value.terms.items() if Index({term: 1}).uses(step)})
    return value - moving, moving
