"""Permutes and reshapes are lazy: they rename axes, and elements move only when a layer needs the new order."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from convplan.codegen.ir.sizes import bounds, varies
from convplan.layouts.layout import CHANNEL_BLOCK, MAX_RANK
from convplan.layouts.stored import stored
from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Variable

_MOST_RUNS = 16  # of channels that one slice joins. Each is a copy of its own


@stored("Graph renamed")
class Renamed(NamedTuple):
    """A view of a variable with permuted or merged axes."""

    variable: Variable
    # For each axis that is seen: the variable's axes that it runs through, outermost first. None of them has size 1.
    axes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, variable: Variable) -> Renamed:
        return cls(variable, tuple((axis,) if size != 1 else () for axis, size in enumerate(variable.shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.variable.shape[axis] for axis in group) for group in self.axes)

    @property
    def order(self) -> list[int]:
        """The variable's axes, in the order in which the view visits them."""
        return [axis for group in self.axes for axis in group]

    @property
    def keeps_order(self) -> bool:
        return self.order == sorted(self.order)

    def permuted(self, order: Sequence[int]) -> Renamed:
        return Renamed(self.variable, tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: tuple[int, ...], builder: Builder) -> Renamed:
        waiting, groups = self.order[::-1], []
        for size in shape:
            group: list[int] = []
            found = 1
            while waiting and bounds(found)[1] < bounds(size)[1]:
                group.append(waiting.pop())
                found *= self.variable.shape[group[-1]]
            if found != size:  # an axis would have to be split
                if finer := self._with_pixels_split(shape, builder):
                    return finer.reshaped(shape, builder)
                split = builder.reshape(self._in_order(builder), shape)
                builder.split_from[split] = self
                return Renamed.of(split)
            groups.append(tuple(group))
        return Renamed(self.variable, tuple(groups))._rejoined(builder)

    def realised(self, builder: Builder) -> Variable:
        """A variable with the view's shape and order. This adds the nodes that move the elements."""
        return builder.reshape(self._with_axes_joined(builder)._in_order(builder), self.shape)

    def carried_to(self, result: Variable) -> Renamed:
        """The same view of another variable, which has this one's pixels."""
        return Renamed(result, tuple(tuple(axis for axis in group if result.shape[axis] != 1) for group in self.axes))

    def aligned(self, operand: Renamed, builder: Builder) -> Variable:
        """Undo this view on an operand that is broadcast against it, so that it lines up with the variable.

        If an (N, C, H, W) variable is seen as (N * H * W, C), an operand of shape (1, C) becomes (1, C, 1, 1).
        """
        sizes = [1] * len(self.variable.shape)
        for group, size in zip(self.axes, operand.shape, strict=True):
            for axis in group if size != 1 else ():
                sizes[axis] = self.variable.shape[axis]
        order = self.order
        apart = operand.reshaped(tuple(sizes[axis] for axis in order), builder)
        in_our_order = apart.permuted(sorted(range(len(order)), key=order.__getitem__))
        return in_our_order.reshaped(tuple(sizes), builder).realised(builder)

    def heads(self, start: int, stop: int, builder: Builder) -> Renamed | None:
        """A slice of axis 1, if that axis is a part of channels that were split, and else None.

        The channels are sliced before the split, so that queries, keys and values can leave one tensor without a copy.
        If each head has all three, their runs of channels are joined.
        """
        source = builder.split_from.get(self.variable)
        runs = source and _matching_runs(Renamed.of(self.variable), source)
        if not (source and runs) or len(self.axes[1]) != 1 or varies(*source.variable.shape[1:2]):
            return None
        (axis,), shape = self.axes[1], list(self.variable.shape)
        parts = next((ours for ours, theirs in runs.values() if theirs == (1,)), ())
        if axis not in parts:
            return None
        size = math.prod(shape[each] for each in parts[parts.index(axis) + 1 :])
        firsts = range(0, source.variable.shape[1], shape[axis] * size)
        has_whole_blocks = not any(each * size % CHANNEL_BLOCK for each in (start, stop, shape[axis]))
        if len(firsts) > 1 and not (has_whole_blocks and len(firsts) <= _MOST_RUNS):
            return None
        shape[axis] = stop - start
        part = builder.concat([builder.channels(source.variable, at + start * size, at + stop * size) for at in firsts])
        split = source.carried_to(part).reshaped(tuple(shape), builder)
        return Renamed(split.variable, tuple(sum((split.axes[axis] for axis in group), ()) for group in self.axes))

    def _rejoined(self, builder: Builder) -> Renamed:
        """The same view of the variable that this one was split from, if it joins every split axis again.

        So splitting the channels into heads and joining them moves nothing.
        """
        source = builder.split_from.get(self.variable)
        runs = source and _matching_runs(Renamed.of(self.variable), source)
        if not (source and runs):
            return self
        groups = []
        for group in self.axes:
            found: tuple[int, ...] = ()
            while group:
                ours, theirs = runs.get(group[0], ((), ()))
                if not ours or group[: len(ours)] != ours:
                    return self
                found, group = found + theirs, group[len(ours) :]
            groups.append(found)
        return Renamed(source.variable, tuple(groups))

    def _with_pixels_split(self, shape: tuple[int, ...], builder: Builder) -> Renamed | None:
        """The same view of a variable whose spatial axes are cut where `shape` cuts them. That reshape is free."""
        old = self.variable.shape
        if self.keeps_order or varies(*shape, *old):
            return None
        cuts = set(itertools.accumulate(shape, operator.mul))
        parts, before = {axis: [size] for axis, size in enumerate(old)}, 1
        for axis in self.order:
            edges = [before, *sorted(cut for cut in cuts if before < cut < before * old[axis]), before * old[axis]]
            if any(end % start for start, end in itertools.pairwise(edges)) or (axis < 2 < len(edges)):
                return None
            parts[axis], before = [end // start for start, end in itertools.pairwise(edges)], edges[-1]
        finer = tuple(size for each in parts.values() for size in each)
        if len(finer) > 2 + MAX_RANK:
            return None
        firsts = list(itertools.accumulate(map(len, parts.values()), initial=0))
        axes = [tuple(each for axis in group for each in range(firsts[axis], firsts[axis + 1])) for group in self.axes]
        return Renamed(builder.reshape(self.variable, finer), tuple(axes))

    def _with_axes_joined(self, builder: Builder) -> Renamed:
        """The same view of a variable that has the view's own axes, if that reshape is free.

        A plain permute then gives the result. It can be a view, or write straight to where the result is wanted.
        """
        shape, runs = self.variable.shape, sorted(filter(None, self.axes))
        ones = [1] * (len(self.axes) - len(runs))
        sizes = [math.prod(shape[axis] for axis in run) for run in runs]
        joined = (*ones, *sizes) if len(shape) == 2 else (*ones[: shape[0] == 1], *sizes, *ones[shape[0] == 1 :])
        is_free = (len(shape) == 2 or joined[:2] == shape[:2]) and sum(runs, ()) == tuple(sorted(self.order))
        if self.keeps_order or not is_free:
            return self
        places = [axis for axis, size in enumerate(joined) if size != 1]
        axes = tuple(group and (places[runs.index(group)],) for group in self.axes)
        return Renamed(builder.reshape(self.variable, joined), axes)

    def _in_order(self, builder: Builder) -> Variable:
        if self.keeps_order:
            return self.variable
        # Axes of size 1 fill the empty places, so that no reshape need follow a plain permute.
        spare = [axis for axis, size in enumerate(self.variable.shape) if size == 1]
        order: list[int] = []
        for group in self.axes:
            order += group or ([spare.pop(0)] if spare else [])
        return builder.permute(self.variable, (*order, *spare))


def _matching_runs(first: Renamed, second: Renamed) -> dict[int, tuple[tuple[int, ...], ...]] | None:
    """The shortest runs of two views' axes that hold the same elements, by the first one's first axis."""
    views, waiting, found = (first, second), [first.order, second.order], {}
    while waiting[0]:
        runs: list[tuple[int, ...]] = [(), ()]
        sizes = [1, 1]
        while not runs[0] or sizes[0] != sizes[1]:
            side = int(bounds(sizes[1])[1] < bounds(sizes[0])[1])
            if not waiting[side]:
                return None
            runs[side] += (waiting[side].pop(0),)
            sizes[side] *= views[side].variable.shape[runs[side][-1]]
        found[runs[0][0]] = tuple(runs)
    return found
