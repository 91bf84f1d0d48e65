"""What all five norms do at one element, once the statistics are known.

    z = (x - mean) / deviation        y = post_ops(z * scale + bias)

With g the gradient of `z * scale + bias`, and means taken over the elements that share their statistics:

    grad_input = (scale * g - mean(scale * g) - z * mean(scale * g * z)) / deviation
    grad_scale = sum(g * z)           grad_bias = sum(g)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from convplan.codegen.ir.access import Access, Buffer, Store
from convplan.codegen.ir.index import Index
from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.layouts.elements import FLOAT64
from convplan.problem.companions.norm import NormDescriptor
from convplan.solvers.companions import post_ops
from convplan.solvers.companions.base import CompanionKnobs, CompanionSolver
from convplan.solvers.companions.space import CHANNEL, IMAGE, Point, Space, at_points
from convplan.solvers.companions.sums import Sums
from convplan.solvers.companions.tensors import Tensors, dense_along

_PER_CHANNEL = ("scale", "bias", "grad_scale", "grad_bias", "running_mean", "running_variance")


class Statistics(NamedTuple):
    """A norm's saved statistics. The mean is a sum of two floats, so a large mean does not swamp a small deviation."""

    mean: Recorded
    rest_of_mean: Recorded
    inverse_deviation: Recorded


class NormSolver(CompanionSolver):
    descriptor_type = NormDescriptor
    descriptor: NormDescriptor
    kinds: Collection[str]
    joins_pixels = True

    @classmethod
    def serves(cls, problem: object, target: object) -> bool:
        descriptor = getattr(problem, "descriptor", None)
        return isinstance(descriptor, NormDescriptor) and descriptor.kind in cls.kinds

    def with_statistics(self, tensors: Tensors, axes: Collection[int]) -> Tensors:
        """`tensors` plus the per-channel roles and the saved statistics, which differ along `axes`."""
        given = self.problem.views
        sizes = [axis.size for axis in self.leader.axes]
        views = {role: dense_along(given[role].buffer, sizes, [CHANNEL]) for role in _PER_CHANNEL if role in given}
        saved = given["saved_stats"]
        for plane, name in enumerate(Statistics._fields):
            views[name] = dense_along(saved.buffer, sizes, axes, start=plane * saved.axes[0].stride)
        return replace(tensors, views={**tensors.views, **views})

    def parameter_gradients(
        self, space: Space, tensors: Tensors, knobs: CompanionKnobs, sums: Sums
    ) -> tuple[list[Stage], list[Stage]]:
        """The stages to put before and after those that sum g and g * z. They total the sums over images and rounds."""
        if "upd" not in self.problem.passes:
            return [], []
        channels = replace(space, lane_axis=CHANNEL, width=space.width if space.lane_axis == CHANNEL else 1)
        channels = channels.collapsed([IMAGE, *space.pixel_axes])
        room = channels.steps[CHANNEL] * channels.width
        buffer = Buffer("parameter_sums", FLOAT64, "shared", 2 * room)

        def slots(point: Point) -> list[Access]:
            return [Access(buffer, point[CHANNEL] + which * room) for which in range(2)]

        def clear(code: Recorder, point: Point) -> None:
            for slot in slots(point):
                code.write(Store(slot), code.constant(0, FLOAT64))

        def add_round(code: Recorder, point: Point) -> None:
            cells = [code.cell(code.reload(slot, FLOAT64)) for slot in slots(point)]
            for image in code.loop(sums.images):
                for cell, total in zip(cells, sums.totals(code, [image, *point[CHANNEL:]]), strict=True):
                    cell.value += total
            for slot, cell in zip(slots(point), cells, strict=True):
                code.write(Store(slot), cell.value)

        def finish(code: Recorder, point: Point) -> None:
            for role, slot in zip(("grad_bias", "grad_scale"), slots(point), strict=True):
                tensors.write(code, role, point, code.load(slot, FLOAT64))

        sizes = channels.block_of(knobs.item_vectors)
        return [channels.stage("clear", sizes, at_points(channels, clear), when="start")], [
            channels.stage("add_round", sizes, at_points(channels, add_round)),
            channels.stage("parameters", sizes, at_points(channels, finish), when="end"),
        ]


class Formulas:
    """Records the formulas above in one routine."""

    def __init__(self, code: Recorder, tensors: Tensors, descriptor: NormDescriptor, is_cached: bool = False) -> None:
        """`is_cached` says that the operands have just been read, so none is prefetched."""
        self._read = tensors.read_again if is_cached else tensors.read
        self.code = code
        self.tensors = tensors
        self._post_ops = descriptor.post_ops

    def read(self, role: str, point: Point) -> Recorded:
        return self._read(self.code, role, point)

    def saved(self, point: Point) -> Statistics:
        return Statistics(*(self.read(name, point) for name in Statistics._fields))

    def save(self, point: Sequence[Index], statistics: Statistics) -> None:
        for name, value in statistics._asdict().items():
            self.tensors.write(self.code, name, point, value)

    def normalised(self, point: Point, statistics: Statistics) -> Recorded:
        mean, rest_of_mean, inverse_deviation = statistics
        return (self.read("input", point) - mean).fma(inverse_deviation, -rest_of_mean * inverse_deviation)

    def write_output(self, point: Point, statistics: Statistics) -> None:
        result = post_ops.forward(self._post_ops, *self._post_op_operands(point, statistics))
        self.tensors.write(self.code, "output", point, result)

    def gradients(self, point: Point, statistics: Statistics) -> post_ops.PostOpGradients:
        """The gradient g of the formulas above, and the residual's gradient."""
        gradient = self.read("grad_output", point)
        return post_ops.backward(self._post_ops, *self._post_op_operands(point, statistics), gradient)

    def write_grad_residual(self, point: Point, gradients: post_ops.PostOpGradients) -> None:
        if gradients.of_residual and "grad_residual" in self.tensors:
            self.tensors.write(self.code, "grad_residual", point, gradients.of_residual)

    def grad_input(self, point: Point, statistics: Statistics, g: Recorded, means: Sequence[Recorded]) -> Recorded:
        """The input's gradient. `means` are of `scale * g` and `scale * g * z`, and empty for running statistics."""
        scale = self.read("scale", point)
        if not means:
            return g * (scale * statistics.inverse_deviation)
        of_g, of_product = means
        centred = g.fma(scale, -of_g)
        return self.normalised(point, statistics).fma(-of_product, centred) * statistics.inverse_deviation

    def _post_op_operands(self, point: Point, statistics: Statistics) -> tuple[Recorded, Recorded | None]:
        value = self.normalised(point, statistics).fma(self.read("scale", point), self.read("bias", point))
        return value, self.read("residual", point) if "residual" in self.tensors else None
