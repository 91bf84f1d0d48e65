"""The three tensors of a contraction, addressed alike for every pass.

Three groups of indices meet: a *pixel* (an image and a point on each axis), an *own* channel, and a *window* (a tap on
each axis, and a channel of the source). The source has a pixel and a window, the filter an own channel and a window,
and the dense tensor a pixel and an own channel. A pass sums over the group that its result lacks.
"""

from __future__ import annotations

from collections.abc import Sequence

from convplan.codegen.ir.access import Access, Guard, whole
from convplan.codegen.ir.index import Index, round_up
from convplan.codegen.ir.views import View
from convplan.codegen.targets.gpu import lanes_for
from convplan.layouts.layout import default_block
from convplan.problem.contraction import Contraction
from convplan.solvers.common.walks import Walk, fields_of
from convplan.solvers.common.windows import padded_position


class GpuOperands:
    """The accesses of a pass. In bwd, a point stands for one pixel of every stride phase, each with its own taps."""

    def __init__(self, problem: Contraction) -> None:
        self.problem = problem
        self.backward = problem.is_backward
        self.updates = problem.result == "filter"
        self.source = problem.source
        self.dense = problem.wide if self.backward else problem.narrow
        self.source_channels = self.source.axes[1].size // problem.groups
        self.own_channels = self.dense.axes[1].size // problem.groups
        self.walks = [Walk(axis, self.backward) for axis in problem.axes]
        self.points = [walk.points for walk in self.walks]
        self.phases = [whole(f"phase {i}", len(walk.pieces(False))) for i, walk in enumerate(self.walks)]
        axes = zip(self.walks, self.phases, strict=True)
        pieces = [fields_of(walk.pieces(False), phase.variable) for walk, phase in axes]
        *_, self._first_taps, self.taps, self._shifts = zip(*pieces, strict=True)

    @property
    def padded_source_channels(self) -> int:
        """The source's channels, rounded up so that no vector spans two taps."""
        return round_up(self.source_channels, default_block(self.source_channels, lanes_for(self.source.element)))

    def source_at(
        self, image: Index, points: Sequence[Index], group: Index, channel: Index, taps: Sequence[Index]
    ) -> Access:
        guards = self.in_source(points, taps)
        access = self.source.at(image, group * self.source_channels + channel, *(guard.position for guard in guards))
        return access.guarded(*guards, self._stored(self.source, 1, channel, self.source_channels))

    def in_source(self, points: Sequence[Index], taps: Sequence[Index]) -> list[Guard]:
        """A guard for each axis that fails where these taps read zero padding."""
        guards = []
        for walk, point, shift, tap in zip(self.walks, points, self._shifts, taps, strict=True):
            position = point * walk.step + shift + tap * walk.shift_step
            position = padded_position(position, walk.source_size, self.problem.padding_mode)
            guards.append(Guard(position, walk.source_size))
        return guards

    def pitch(self, columns: int) -> int:
        """The number of places that one tap takes in a matrix's window, for tiles of this many columns.

        Where padding must be skipped, a tile keeps to one tap, so that it can leave out that tap's dense pixels.
        """
        channels = self.padded_source_channels
        return round_up(channels, columns) if self.problem.must_skip_any_padding else channels

    def dense_at(self, image: Index, points: Sequence[Index], group: Index, own: Index) -> Access:
        positions, guards = [], []
        for walk, point, phase in zip(self.walks, points, self.phases, strict=True):
            positions.append(point * walk.out_step + phase.variable)
            guards.append(Guard(positions[-1], walk.out_size))
        access = self.dense.at(image, group * self.own_channels + own, *positions)
        return access.guarded(*guards, self._stored(self.dense, 1, own, self.own_channels))

    def filter_at(self, group: Index, own: Index, channel: Index, taps: Sequence[Index]) -> Access:
        if self.backward:
            narrow, narrow_channels = channel, self.source_channels
            wide, wide_channels = own, self.own_channels
        else:
            narrow, narrow_channels = own, self.own_channels
            wide, wide_channels = channel, self.source_channels
        positions = []
        for walk, first, tap in zip(self.walks, self._first_taps, taps, strict=True):
            positions.append(first + tap * walk.tap_step)
        view = self.problem.filter
        access = view.at(group * narrow_channels + narrow, wide, *positions)
        return access.guarded(
            self._stored(view, 0, narrow, narrow_channels), self._stored(view, 1, wide, wide_channels)
        )

    @staticmethod
    def _stored(view: View, axis: int, channel: Index, channels: int) -> Guard:
        """The guard for a channel. It may run into unused lanes, which hold zeros, unless there is a zero point."""
        is_whole = view.axes[axis].size == channels and not view.zero_point
        return Guard(channel, view.capacity(axis) if is_whole else channels)
