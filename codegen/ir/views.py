"""Buffers seen as tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from convplan.codegen.ir.access import CACHE_LINE, Access, Buffer, Home, Range
from convplan.codegen.ir.index import Index, Int, assign, blocked_offset, ceil_div, index
from convplan.codegen.ir.program import IMAGES
from convplan.codegen.ir.sizes import size_of, typical
from convplan.layouts.elements import Element
from convplan.layouts.layout import Placement, merged
from convplan.layouts.memo import cached_property


@dataclass(frozen=True)
class View:
    """A buffer with the placement of each logical axis, so that elements can be named by their indices."""

    buffer: Buffer
    axes: tuple[Placement, ...]
    first_image: Index = field(default=index(0))  # added to the first index
    zero_point: Buffer | None = None  # one for the tensor, or one for each output channel
    start: int = 0  # where in the buffer it begins

    @property
    def element(self) -> Element:
        return self.buffer.element

    @cached_property
    def elements(self) -> int:
        """The number of elements, at the typical sizes if they vary."""
        return typical(math.prod(axis.size for axis in self.axes))

    @property
    def bytes(self) -> int:
        return self.elements * self.element.size

    @property
    def is_channels_first(self) -> bool:
        """Whether an activation's channels each have a plane of their own."""
        return self.axes[1].block == 1 and typical(self.axes[1].stride) > 1

    def at(self, *indices: Int) -> Access:
        positions = (self.first_image + indices[0], *indices[1:])
        offset = index(self.start)
        for axis, position in zip(self.axes, positions, strict=True):
            factors = merged(axis.factors) or axis.factors[-1:]  # merging leaves nothing of an axis of one element
            (_, stride), *blocks = factors
            offset += blocked_offset(index(position) + axis.halo, stride, blocks)
        return Access(self.buffer, offset)

    def joined(self, axis: int) -> View | None:
        """This view with `axis` and the next merged into one, or None if they are not contiguous in memory."""
        outer, inner = self.axes[axis : axis + 2]
        if outer.halo or inner.halo or not (outer.size == 1 or outer.continues(inner)):
            return None
        both = Placement.plain(outer.size * inner.size, inner.stride)
        return replace(self, axes=(*self.axes[:axis], both, *self.axes[axis + 2 :]))

    def zero_point_at(self, channel: Int = 0) -> Access | None:
        return Access(self.zero_point, index(channel)) if self.zero_point else None

    def capacity(self, axis: int) -> int:
        """The size of a channel axis with the unused lanes of its last block."""
        return math.prod(extent for extent, _ in self.axes[axis].factors)


def packed(name: str, element: Element, home: Home, spans: Sequence[Range], *staggered: Range) -> Access:
    """A new scratch buffer with one element for each point of `spans`, the last one innermost.

    The stride of each of `staggered` is an odd number of cache lines, so that its points fall in different cache sets.
    """
    line = CACHE_LINE // element.size
    offset = index(0)
    size = 1  # the elements of the spans so far, and so the stride of the next
    for span in reversed(spans):
        if span in staggered and span.count.high > 1:
            size = (ceil_div(size, line) // 2 * 2 + 1) * line
        offset = span.local * size + offset
        size *= _room(span, home)
    return Access(Buffer(name, element, home, size), offset)


def _room(span: Range, home: Home) -> int:
    """The slots for `span`. A shared buffer grows with run-time sizes; a private one is faster with fixed strides."""
    count = span.count.given(IMAGES, IMAGES.high)
    if home == "shared" and count.terms and not count.variables:
        return size_of(count)
    return max(span.count.high, 1)


def in_order_of(access: Access, spans: Sequence[Range]) -> list[Range]:
    """The loop order that walks through the memory of `access` most nearly in sequence."""
    return sorted(spans, key=lambda span: stride_along(access, span), reverse=True)


def stride_along(access: Access, span: Range) -> float:
    """How far the first step of `span` moves `access`. A range of one point counts as infinitely far."""
    if span.count.high <= 1:
        return math.inf
    origin = {name: index(name.low) for name in access.offset.variables}
    first = access.offset.substitute(origin)
    second = access.offset.substitute(origin | assign([(span.variable, 1)]))
    return abs(typical(second - first))


def period(access: Access, span: Range) -> int:
    """The constant offset by which one step of `span` moves `access`, or else two or four steps. Zero if none does."""
    for steps in (1, 2, 4):
        moved = access.offset.given(span.variable, span.variable + steps) - access.offset
        if not moved.terms:
            return moved.constant
    return 0
