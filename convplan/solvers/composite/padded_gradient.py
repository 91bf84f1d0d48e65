"""Reduces an input gradient under a padding mode to one with no padding.

A child plan computes the gradient of the padded input. Each pixel of the border is a copy of a real one, so

    input_gradient[x] = sum over the positions p that hold a copy of x of padded_gradient[p]
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from convplan.codegen.ir.access import Guard, Range, whole
from convplan.codegen.ir.index import Index, clamp, lookup, maximum, minimum, variable
from convplan.codegen.ir.program import Program, Stage, each_item
from convplan.codegen.ir.sizes import larger, typical
from convplan.codegen.ir.statements import Map
from convplan.codegen.ir.views import View, in_order_of
from convplan.codegen.targets import Target
from convplan.layouts.errors import UnsupportedError
from convplan.problem.contraction import Axis, Contraction
from convplan.problem.epilogue import Epilogue
from convplan.solvers.common.blocking import images_per_round
from convplan.solvers.composite.base import Composite
from convplan.solvers.composite.blocked import band_loops, blocked_view

_ROUND_BYTES = 4 << 20  # bytes of padded gradients in one round
_MOST_PADDED = 2**24  # the most elements of an image that is nearly all padding
_BAND = 16  # rows of one work item


class PaddedGradient(Composite):
    problem: Contraction

    @classmethod
    def serves(cls, problem: object, target: Target) -> bool:
        if not isinstance(problem, Contraction) or problem.batch == 0:
            return False
        # A padding that varies would move the stride's phases from run to run.
        has_moving_phases = any(axis.has_varying_pad for axis in problem.axes)
        return problem.is_backward and (problem.padding_mode != "zeros" or has_moving_phases)

    @classmethod
    def child_problem(cls, problem: Contraction) -> Contraction:
        return _for_padded_input(problem)

    def lower(self, knobs: Any) -> Program:
        padded = self.child_problem(self.problem).wide  # the child may have restated its own problem
        program = self.child.lower(knobs).around(after=[_add_borders(self.problem, padded)])
        return self.problem.epilogue.around(program.in_rounds_of(padded.axes[0].size))


def _for_padded_input(problem: Contraction) -> Contraction:
    """The child problem: the gradient of the padded input, a few images at a time. Its borders copy real pixels."""
    shape = (problem.wide.axes[1].size, *(axis.extent for axis in problem.axes))
    real_elements = problem.wide.elements + problem.narrow.elements
    elements, batch = typical(math.prod(shape)), typical(problem.batch)
    if elements > max(_MOST_PADDED, 64 * real_elements // batch):
        raise UnsupportedError(
            f"bwd with padding_mode={problem.padding_mode!r} holds one padded image, and {shape} is far larger than "
            "the tensors; use less padding, or passes=('fwd', 'upd')"
        )
    images = min(batch, images_per_round(math.prod(shape) * problem.total.size, _ROUND_BYTES))
    axes = tuple(axis._replace(wide=axis.extent, pad=0, has_varying_pad=False) for axis in problem.axes)
    wide = blocked_view("padded_gradient", problem.total, (images, *shape), images)
    return replace(problem, wide=wide, batch=images, axes=axes, padding_mode="zeros", epilogue=Epilogue(problem.total))


def _add_borders(problem: Contraction, padded: View) -> Stage:
    """The stage that sums each pixel's gradient over its copies in `padded`."""
    items, spans, (image, channel, *pixel) = band_loops(problem.wide, _BAND)
    exists = Guard(channel, problem.wide.axes[1].size)
    copies, positions, guards = [], [], []
    for i, axis in enumerate(problem.axes):
        span, position = _copies(f"copy {i}", axis, pixel[i], problem.padding_mode)
        copies.append(span)
        positions.append(position)
        guards.append(Guard(position, axis.extent))
    source = padded.at(image, channel, *positions).guarded(*guards)
    to = problem.wide.at(image, channel, *pixel).guarded(exists)
    total = Map(in_order_of(to, spans), source, problem.epilogue.store(to, exists), problem.total, copies)
    return each_item("add_borders", items, [total])


def _copies(name: str, axis: Axis, pixel: Index, mode: str) -> tuple[Range, Index]:
    """A loop over the copies of `pixel` along the padded axis, and the position of each.

    An index has no conditionals, so each condition here is an index that is 1 if it holds and 0 if not.
    """
    size = axis.wide
    own = pixel + axis.pad
    if mode == "zeros":
        return whole(name, 1), own
    if mode == "circular":  # the copies lie `size` apart
        span = whole(name, (axis.extent - 1 - own % size) // size + 1)
        return span, own % size + span.variable * size
    if mode == "replicate":  # the first pixel also fills the low border, and the last one the high border
        is_not_first = minimum(pixel, 1)
        is_last = maximum(pixel + 2 - size, 0)
        start = maximum(own * is_not_first, 0)
        stop = minimum(own + 1 + is_last * (axis.extent + larger(axis.pad, -axis.pad)), axis.extent)
        span = Range(variable(name, axis.extent), stop - start, start)
        return span, span.variable
    # Reflect: copy 0 is the mirror image in the low border, 1 the pixel itself, and 2 the image in the high border.
    has_low = clamp(minimum(pixel, axis.pad - pixel + 1), 0, 1)
    has_high = clamp(minimum(size - 1 - pixel, axis.extent - axis.pad - 2 * (size - 1) + pixel), 0, 1)
    span = Range(variable(name, 3), has_low + has_high + 1, 1 - has_low)
    origin = lookup((0, 0, 2 * size - 2), span.variable)
    direction = lookup((-1, 1, -1), span.variable)
    return span, origin + direction * pixel + axis.pad
