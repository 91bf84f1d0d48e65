"""Softmax: the sweeps over a pixel's channels follow one another, so memory is read once."""

from __future__ import annotations

from functools import partial

from convplan.codegen.program import Stage
from convplan.codegen.recorder import Recorder, Traced
from convplan.codegen.views import View
from convplan.problem.companions.softmax import SoftmaxDescriptor
from convplan.solvers.companions.base import CompanionKnobs, CompanionSolver
from convplan.solvers.companions.over_channels import Pixel, pixel_block, pixels, unrolled_steps
from convplan.solvers.companions.space import CHANNEL, Point, Region, Space
from convplan.solvers.companions.tensors import Tensors, with_joined_pixels


class SoftmaxSolver(CompanionSolver):
    name = "softmax"
    descriptor_type = SoftmaxDescriptor

    def arranged(self, views: dict[str, View]) -> dict[str, View]:
        return with_joined_pixels(views)

    @property
    def instructions(self) -> float:
        return 30 if self.is_forward or self.descriptor.log else 8

    def block(self, space: Space, knobs: CompanionKnobs) -> list[int]:
        return pixel_block(space, knobs.item_vectors)

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        unroll = unrolled_steps(self.instructions)
        # Exponentials that do not stay in registers wait in the output, or else are computed again.
        keeps = space.steps[CHANNEL] > unroll and tensors.is_exact("output") and not self.descriptor.log

        def each_pixel(code: Recorder, region: Region) -> None:
            for some in pixels(code, space, region, self.problem.working, unroll):
                if self.is_forward:
                    self._forward(code, tensors, some, keeps)
                else:
                    self._backward(code, tensors, some)

        return [space.stage("softmax", self.block(space, knobs), each_pixel)]

    def _forward(self, code: Recorder, tensors: Tensors, some: list[Pixel], keeps: bool) -> None:
        def value(point: Point) -> Traced:
            return tensors.read(code, "input", point)

        def exponential(greatest: Traced, point: Point) -> list[Traced]:
            result = (value(point) - greatest).apply("exp")
            if keeps:
                tensors.write(code, "output", point, result, is_final=False)
            return [result]

        maxima = [pixel.greatest(value) for pixel in some]
        sums = [pixel.sums(1, partial(exponential, greatest)) for pixel, greatest in zip(some, maxima, strict=True)]
        for pixel, greatest, (total,) in zip(some, maxima, sums, strict=True):
            for point in pixel.points():
                if self.descriptor.log:
                    result = value(point) - greatest - total.apply("log")
                elif keeps:
                    result = code.reload(tensors.place("output", point), total.element) * (total.like(1) / total)
                else:
                    result = (value(point) - greatest).apply("exp") * (total.like(1) / total)
                tensors.write(code, "output", point, result, is_final=not keeps)

    def _backward(self, code: Recorder, tensors: Tensors, some: list[Pixel]) -> None:
        def operands(point: Point) -> tuple[Traced, Traced]:
            return tensors.read(code, "grad_output", point), tensors.read(code, "output", point)

        def term(point: Point) -> list[Traced]:
            gradient, output = operands(point)
            return [gradient if self.descriptor.log else gradient * output]

        sums = [pixel.sums(1, term) for pixel in some]
        for pixel, (total,) in zip(some, sums, strict=True):
            for point in pixel.points():
                gradient, output = operands(point)
                result = (
                    output.apply("exp").fma(-total, gradient) if self.descriptor.log else (gradient - total) * output
                )
                tensors.write(code, "grad_input", point, result)
