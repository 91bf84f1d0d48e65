"""Permutes and reshapes are lazy: they rename axes, and elements move only when a layer needs the new order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from convplan.codegen.ir.sizes import bounds, varies
from convplan.layouts.stored import stored
from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Variable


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
                split = builder.reshape(self._in_order(builder), shape)
                builder.split_from[split] = self
                return Renamed.of(split)
            groups.append(tuple(group))
        return Renamed(self.variable, tuple(groups))._rejoined(builder)

    def realised(self, builder: Builder) -> Variable:
        """A variable with the view's shape and order. This adds the nodes that move the elements."""
        return builder.reshape(self._in_order(builder), self.shape)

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
        """A slice of axis 1, if that axis is the outer part of channels that were split, and else None.

        The channels are sliced before the split, so that queries, keys and values can leave one tensor without a copy.
        """
        source = builder.split_from.get(self.variable)
        runs = source and _matching_runs(Renamed.of(self.variable), source)
        if not (source and runs) or len(self.axes[1]) != 1 or runs.get(self.axes[1][0], ((), ()))[1] != (1,):
            return None
        channels, shape = source.variable.shape[1], list(self.variable.shape)
        if varies(channels):
            return None
        size = channels // self.shape[1]
        shape[self.axes[1][0]] = stop - start
        part = builder.channels(source.variable, start * size, stop * size)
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
