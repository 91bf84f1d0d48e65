"""The two sides of a copy: how the elements of one logical shape lie in each of two stretches of memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from convplan.codegen.ir.sizes import typical
from convplan.layouts.elements import Element
from convplan.layouts.layout import Placement
from convplan.memory.quantisation import Quantisation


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
    quantisation: Quantisation | None
    threads: int | None  # the most threads that a copy on the host may use; None for all


def simplified(source: Sequence[Placement], destination: Sequence[Placement]) -> list[tuple[Placement, Placement]]:
    """Drop axes of one element, order the rest as the destination does, and merge those contiguous on both sides."""
    kept = [(read, write) for read, write in zip(source, destination, strict=True) if read.size != 1 or write.block > 1]
    joined: list[tuple[Placement, Placement]] = []
    for read, write in sorted(kept, key=lambda pair: -typical(pair[1].stride)):
        if joined and joined[-1][0].continues(read) and joined[-1][1].continues(write):
            size = joined[-1][0].size * read.size
            joined[-1] = Placement.plain(size, read.stride), Placement.plain(size, write.stride)
        else:
            joined.append((read, write))
    return joined or [(Placement.plain(1, 1), Placement.plain(1, 1))]
