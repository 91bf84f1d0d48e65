"""The two sides of a copy: how the elements of one logical shape lie in each of two stretches of memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from convplan.codegen.ir.sizes import typical
from convplan.layouts.elements import Element
from convplan.layouts.layout import Placement, merged

if TYPE_CHECKING:
    from convplan.memory.rescaling import Rescaling


class Side(NamedTuple):
    element: Element
    axes: tuple[Placement, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([axis.size for axis in self.axes])

    @property
    def origin(self) -> int:
        """The bytes of halo before the first element."""
        return sum(axis.halo * axis.stride for axis in self.axes) * self.element.size


class Copy(NamedTuple):
    """Everything about a copy except its two addresses."""

    source: Side
    destination: Side
    rescaling: Rescaling | None
    threads: int | None  # the most threads that a copy on the host may use; None for all


class CopyAxis(NamedTuple):
    read: Placement
    write: Placement
    has_factors: bool = False  # each of its indices has a scale and an offset of its own


def simplified(source: Side, destination: Side, is_by_channel: bool = False) -> list[CopyAxis]:
    """Drop axes of one element, order the rest as the destination does, and merge those contiguous on both sides."""
    axes = []
    for i, (read, write) in enumerate(zip(source.axes, destination.axes, strict=True)):
        axes += [CopyAxis(read, write, True)] if is_by_channel and i == 1 else _without_common_blocks(read, write)
    kept = [axis for axis in axes if axis.read.size != 1 or axis.write.block > 1]
    joined: list[CopyAxis] = []
    for axis in sorted(kept, key=lambda axis: -typical(axis.write.stride)):
        if joined and _continues(joined[-1], axis):
            size = joined[-1].read.size * axis.read.size
            joined[-1] = CopyAxis(Placement.plain(size, axis.read.stride), Placement.plain(size, axis.write.stride))
        else:
            joined.append(axis)
    return joined or [CopyAxis(Placement.plain(1, 1), Placement.plain(1, 1))]


def _continues(outer: CopyAxis, inner: CopyAxis) -> bool:
    is_contiguous = outer.read.continues(inner.read) and outer.write.continues(inner.write)
    return is_contiguous and not (outer.has_factors or inner.has_factors)


def _without_common_blocks(read: Placement, write: Placement) -> list[CopyAxis]:
    """Full blocks that both sides store alike become plain axes, which can merge with their neighbours."""
    if read.block == write.block == 1 or not isinstance(read.size, int) or read.size % max(read.block, write.block):
        return [CopyAxis(read, write)]
    reads, writes = merged(read.factors), merged(write.factors)
    if not reads or [extent for extent, _ in reads] != [extent for extent, _ in writes] or reads[-1] != writes[-1]:
        return [CopyAxis(read, write)]
    return [CopyAxis(Placement.plain(*a), Placement.plain(*b)) for a, b in zip(reads, writes, strict=True)]
