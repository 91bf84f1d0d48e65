"""Softmax: the sweeps over a pixel's channels follow one another, so memory is read once."""

from __future__ import annotations

from convplan.codegen.program import Stage
from convplan.codegen.recorder import Recorder, Traced
from convplan.codegen.views import View
from convplan.problem.companions.softmax import SoftmaxDescriptor
from convplan.solvers.companions.base import CompanionKnobs, CompanionSolver
from convplan.solvers.companions.over_channels import UNROLLED, Pixel, pixel_block, pixels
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
        # Exponentials that do not stay in registers wait in the output, or else are computed again.
        keeps = space.steps[CHANNEL] > UNROLLED and tensors.is_exact("output") and not self.descriptor.log

        def each_pixel(code: Recorder, region: Region) -> None:
            for pixel in pixels(code, space, region, self.problem.working):
                if self.is_forward:
                    self._forward(code, tensors, pixel, keeps)
                else:
                    self._backward(code, tensors, pixel)

        return [space.stage("softmax", self.block(space, knobs), each_pixel)]

    def _forward(self, code: Recorder, tensors: Tensors, pixel: Pixel, keeps: bool) -> None:
        greatest = pixel.greatest(lambda point: [tensors.read(code, "input", point)])

        def shifted(point: Point) -> Traced:
            return tensors.read(code, "input", point) - greatest

        def exponential(point: Point) -> list[Traced]:
            value = shifted(point).apply("exp")
            if keeps:
                tensors.write(code, "output", point, value, is_final=False)
            return [value]

        (total,) = pixel.sums(1, exponential)
        for point in pixel.points():
            if self.descriptor.log:
                tensors.write(code, "output", point, shifted(point) - total.apply("log"))
                continue
            value = code.reload(tensors.place("output", point), total.element) if keeps else shifted(point).apply("exp")
            tensors.write(code, "output", point, value * (total.like(1) / total), is_final=not keeps)

    def _backward(self, code: Recorder, tensors: Tensors, pixel: Pixel) -> None:
        def output(point: Point) -> Traced:
            return tensors.read(code, "output", point)

        def gradient(point: Point) -> Traced:
            return tensors.read(code, "grad_output", point)

        if self.descriptor.log:
            (total,) = pixel.sums(1, lambda point: [gradient(point)])
            for point in pixel.points():
                tensors.write(code, "grad_input", point, output(point).apply("exp").fma(-total, gradient(point)))
        else:
            (total,) = pixel.sums(1, lambda point: [gradient(point) * output(point)])
            for point in pixel.points():
                tensors.write(code, "grad_input", point, (gradient(point) - total) * output(point))
