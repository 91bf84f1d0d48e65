"""Copies between any two arrangements of one logical shape, converting the type on the way.

Sizes and outer strides are run-time parameters, so a kernel serves every tensor with the same blocks and axis order.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
from typing import NamedTuple

from convplan.codegen.cpu.kernel import Call, Kernel
from convplan.codegen.cpu.pool import Job, default_threads
from convplan.codegen.index import Index, ceil_div, index, minimum, product, ravel, unravel, variable
from convplan.codegen.program import ITEM, Access, Buffer, Guard, Map, Program, Range, Stage, Store, whole
from convplan.codegen.target import host_target
from convplan.layouts.elements import Element
from convplan.layouts.layout import MAX_EXTENT, Placement

_ITEM_BYTES = 96 << 10
_THREAD_BYTES = 128 << 10
_LONGEST_RUN = 2**16


class Side(NamedTuple):
    element: Element
    axes: tuple[Placement, ...]


class _Form(NamedTuple):
    """What the code must know of one axis on one side."""

    blocks: tuple[tuple[int, int], ...]  # the inner (extent, stride) factors
    stride: int | None  # of the outermost factor, if that is the tensor's innermost outer axis


def copy(source: Side, source_address: int, destination: Side, destination_address: int) -> None:
    """Also writes zeros to the destination's unused lanes. Halos are not touched."""
    if all(axis.size for axis in source.axes):
        call, job, lock, origins = _prepared(source, destination)
        with lock:
            call.point({"source": source_address + origins[0], "destination": destination_address + origins[1]})
            job.run()


def _origin(side: Side) -> int:
    return sum(axis.halo * axis.factors[0][1] for axis in side.axes) * side.element.size


@functools.lru_cache(maxsize=256)
def _prepared(source: Side, destination: Side) -> tuple[Call, Job, threading.Lock, tuple[int, int]]:
    axes = _simplified(list(zip(source.axes, destination.axes, strict=True)))
    forms = tuple(tuple(_form(axis, [pair[side] for pair in axes]) for side, axis in enumerate(pair)) for pair in axes)
    counts = [
        ceil_div(to.block * to.factors[0][0] if to.factors[1:] else to.size, math.prod(_digits(*form)))
        for (_, to), form in zip(axes, forms, strict=True)
    ]
    inside = math.prod(math.prod(_digits(*form)) for form in forms) * max(source.element.size, destination.element.size)
    # A work item runs far along the innermost axis of both sides, then grows in the destination's order.
    chunks, nearest = [1] * len(axes), min(range(len(axes)), key=lambda i: abs(axes[i][0].factors[0][1]) or math.inf)
    if not forms[nearest][0].blocks and not forms[nearest][1].blocks:
        chunks[nearest] = min(counts[nearest], 64)
    for i in reversed(range(len(axes))):
        room = _ITEM_BYTES * chunks[i] // (inside * math.prod(chunks))
        chunks[i] = counts[i] if room >= counts[i] else max(chunks[i], room - room % 16 if room > 16 else room)
        chunks[i] = min(chunks[i], _LONGEST_RUN)
    parameters = []
    for (start, to), count, chunk in zip(axes, counts, chunks, strict=True):
        parameters += [to.size, count, chunk, ceil_div(count, chunk), start.factors[0][1], to.factors[0][1]]
    call = Call(_kernel(source.element, destination.element, forms), parameters)
    threads = max(1, min(default_threads(), inside * math.prod(counts) // _THREAD_BYTES))
    return call, Job(call.steps(1), threads), threading.Lock(), (_origin(source), _origin(destination))


def _simplified(axes: list[tuple[Placement, Placement]]) -> list[tuple[Placement, Placement]]:
    """Drop axes of one element, order the rest as the destination does, and join neighbours that both sides keep together."""
    single = Placement(1, 0, ((1, 1),))
    kept = [(a, b) for a, b in axes if a.size > 1 or b.block > 1] or [(single, single)]
    joined: list[tuple[Placement, Placement]] = []
    for pair in sorted(kept, key=lambda pair: -pair[1].factors[0][1]):
        neighbours = list(zip(joined[-1], pair, strict=True)) if joined else []
        if neighbours and all(
            a.block == b.block == 1 and a.factors[0][1] == b.size * b.factors[0][1] for a, b in neighbours
        ):
            size = joined.pop()[0].size * pair[0].size
            pair = (
                Placement(size, 0, ((size, pair[0].factors[0][1]),)),
                Placement(size, 0, ((size, pair[1].factors[0][1]),)),
            )
        joined.append(pair)
    return joined


def _form(axis: Placement, side: list[Placement]) -> _Form:
    stride = axis.factors[0][1]
    innermost = stride == math.prod(other.block for other in side)
    return _Form(tuple(factor for factor in axis.factors[1:] if factor[0] > 1), stride if innermost else None)


def _digits(source: _Form, destination: _Form) -> list[int]:
    """The inner loops of an axis, outermost first: the destination's blocks, cut further where the source's fit them."""
    cuts = {1}
    for form in (destination, source):
        for cut in itertools.accumulate((extent for extent, _ in reversed(form.blocks)), int.__mul__):
            if all(cut % other == 0 or other % cut == 0 for other in cuts):
                cuts.add(cut)
    return [larger // smaller for larger, smaller in itertools.pairwise(sorted(cuts, reverse=True))]


@functools.lru_cache(maxsize=128)
def _kernel(source: Element, destination: Element, forms: tuple[tuple[_Form, ...], ...]) -> Kernel:
    parameters: list[list[Index]] = []
    for i in range(len(forms)):
        extents = [variable(f"{name} {i}", most, 1) for name, most in
                   (("size", MAX_EXTENT**2), ("count", MAX_EXTENT**2), ("chunk", _LONGEST_RUN), ("chunks", MAX_EXTENT))]  # fmt: skip
        parameters.append([*extents, *(variable(f"stride {i} {side}", 2**62, -(2**61)) for side in (0, 1))])
    places = unravel(ITEM, [chunks for _, _, _, chunks, *_ in parameters])
    spans: list[tuple[float, Range]] = []  # each with its stride in the destination
    offsets, reads, writes = [index(0), index(0)], [], []
    for i, (pair, (size, count, chunk, _, *strides)) in enumerate(zip(forms, parameters, strict=True)):
        outer = Range(
            variable(f"outer {i}", MAX_EXTENT**2), minimum(chunk, count - places[i] * chunk), places[i] * chunk
        )
        inner = [whole(f"inner {i} {j}", extent) for j, extent in enumerate(_digits(*pair))]
        position = ravel([span.variable for span in (outer, *inner)], [1, *(span.count for span in inner)])
        for side, form in enumerate(pair):
            rest = position
            for extent, stride in reversed(form.blocks):
                rest, digit = divmod(rest, extent)
                offsets[side] += digit * stride
            offsets[side] += rest * (strides[side] if form.stride is None else form.stride)
        for loop in (outer, *inner):  # a stride known only at run time is larger than any block's
            in_block = loop is not outer and offsets[1].stride(loop.variable)
            spans.append((in_block or math.inf, loop))
        source_block, block = (math.prod(extent for extent, _ in form.blocks) for form in pair)
        digits = math.prod(_digits(*pair))
        if block > 1 or source_block < digits:  # else unused lanes are read, and never written
            reads.append(Guard(position, size))
        if block < digits:
            writes.append(Guard(position, (size + (block - 1)) // block * block))
    ranges = [span for _, span in sorted(spans, key=lambda entry: -entry[0])]
    read = Access(Buffer("source", source), offsets[0], tuple(reads))
    write = Store(Access(Buffer("destination", destination), offsets[1], tuple(writes)))
    stage = Stage("copy", product(chunks for _, _, _, chunks, *_ in parameters), [Map(ranges, read, write, source)])
    return Kernel(Program([stage], parameters=[name for names in parameters for name in names]), host_target())
