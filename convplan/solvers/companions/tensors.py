"""Reads and writes a pass's tensors by role, whatever their layouts, types and quantisation."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from convplan.codegen.ir.access import Access, Buffer, Guard, Store, doubtful
from convplan.codegen.ir.index import index
from convplan.codegen.ir.program import FIRST_IMAGE
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.views import View
from convplan.layouts.elements import Element
from convplan.layouts.layout import Placement
from convplan.problem.companions.base import CompanionPass
from convplan.problem.companions.formula import OPERAND_ROLES
from convplan.solvers.companions.space import CHANNEL, Point

ACTIVATIONS = ("input", "output", "residual", "winners", "grad_input", "grad_output", "grad_residual", *OPERAND_ROLES)
_STREAMED = ("output", "grad_input")
_AHEAD_BYTES = 2048


@dataclass(frozen=True)
class Tensors:
    problem: CompanionPass
    views: Mapping[str, View]  # all with the same axes: images, channels, and at least one of pixels
    prefetches: bool
    streams: bool  # whether the result bypasses the caches

    def __contains__(self, role: str) -> bool:
        return role in self.problem.views

    def place(self, role: str, point: Point, inside: bool = False) -> Access:
        """The access to an element of a role. `inside` promises that the point's pixel exists."""
        view = self.views[role]
        axes = [CHANNEL] if inside else range(CHANNEL, len(point))
        limits = {axis: view.capacity(axis) if axis == CHANNEL else view.axes[axis].size for axis in axes}
        return view.at(*point).guarded(*(Guard(point[a], size) for a, size in limits.items() if view.axes[a].stride))

    def fetch_ahead(self, code: Recorder, role: str, point: Point) -> None:
        """Prefetch ahead of `point`. The hardware alone stops at each page, and looks too little ahead of a store."""
        if self.prefetches and role in ACTIVATIONS:
            place = self.views[role].at(*point)
            code.prefetch(place._replace(offset=place.offset + _AHEAD_BYTES // place.buffer.element.size))

    def read(self, code: Recorder, role: str, point: Point) -> Recorded:
        """`read_again` with a prefetch, for a tensor that is walked through in order."""
        self.fetch_ahead(code, role, point)
        return self.read_again(code, role, point)

    def read_again(self, code: Recorder, role: str, point: Point, inside: bool = False) -> Recorded:
        """The dequantised value, which is zero outside the tensor. Nothing is prefetched."""
        place = self.place(role, point, inside)
        value = code.load(place, self.problem.working)
        if zero_point := self._single(code, f"{role}_zero_point"):
            value = (value - zero_point).where(place.guards)
        if scale := self._single(code, f"{role}_scale"):
            value *= scale
        return value

    def write(self, code: Recorder, role: str, point: Point, value: Recorded, is_final: bool = True) -> None:
        """Quantise and store a value. One that is not `is_final` is read again soon, so it stays in cache."""
        if scale := self._single(code, f"{role}_scale"):
            value /= scale
        if zero_point := self._single(code, f"{role}_zero_point"):
            value = value.apply("round") + zero_point
        place, channels = self.place(role, point), self.views[role].axes[CHANNEL]
        exists = Guard(point[CHANNEL], channels.size)
        live = doubtful([exists]) if channels.stride and exists not in place.guards else ()  # zeros in unused lanes
        streams = self.streams and is_final and role in _STREAMED
        if not streams:
            self.fetch_ahead(code, role, point)
        code.write(Store(place, live=live, streams=streams), value)

    def element(self, role: str) -> Element:
        return self.problem.views[role].element

    def is_exact(self, role: str) -> bool:
        """Whether this role's tensor can hold an intermediate value without rounding it."""
        return self.element(role) == self.problem.working

    @property
    def is_quantised(self) -> bool:
        return any(role.endswith(("input_scale", "output_scale", "_zero_point")) for role in self.problem.views)

    def _single(self, code: Recorder, role: str) -> Recorded | None:
        if role not in self:
            return None
        return code.load(Access(self.problem.views[role].buffer, index(0)), self.problem.working)


def activations(problem: CompanionPass) -> dict[str, View]:
    """The views of a pass's activations, starting at the round's first image. Each has at least one spatial axis."""
    found = {}
    for role, view in problem.views.items():
        if role in ACTIVATIONS:
            axes = view.axes if len(view.axes) > 2 else (*view.axes, Placement.plain(1, 1))
            found[role] = View(view.buffer, axes, FIRST_IMAGE)
    return found


def broadcast(view: View, sizes: Sequence[int]) -> View:
    """`view` with its axes of one element stretched to `sizes`."""
    pairs = list(zip(view.axes, sizes, strict=True))
    axes = tuple(axis if axis.size == size else Placement.plain(size, 0) for axis, size in pairs)
    return replace(view, axes=axes, start=sum(axis.halo * axis.stride for axis, size in pairs if axis.size != size))


def dense_along(buffer: Buffer, sizes: Sequence[int], axes: Collection[int], start: int = 0) -> View:
    """A dense array, `start` elements into `buffer`, that has only `axes`. It is broadcast along the others."""
    placements: list[Placement] = []
    stride = 1
    for axis in reversed(range(len(sizes))):
        placements.insert(0, Placement.plain(sizes[axis], stride if axis in axes else 0))
        stride *= sizes[axis] if axis in axes else 1
    first_image = FIRST_IMAGE if buffer.home == "bound" else index(0)  # scratch holds only this round's
    return View(buffer, tuple(placements), first_image, start=start)


def with_joined_pixels(views: Mapping[str, View]) -> dict[str, View]:
    """`views` with neighbouring spatial axes merged, wherever all their layouts allow it."""
    views = dict(views)
    rank = len(next(iter(views.values())).axes)
    for axis in reversed(range(CHANNEL + 1, rank - 1)):
        joined = {role: found for role, view in views.items() if (found := view.joined(axis))}
        if len(joined) == len(views):
            views = joined
    return views
