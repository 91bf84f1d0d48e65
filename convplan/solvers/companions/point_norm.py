"""The layer and RMS norms. The sweeps over a pixel's channels follow one another, so memory is read once."""

from __future__ import annotations

from functools import partial

from convplan.codegen.program import Stage
from convplan.codegen.recorder import Recorder, Traced
from convplan.problem.companions.norm import POINT_KINDS
from convplan.solvers.companions.base import CompanionKnobs
from convplan.solvers.companions.norm import Formulas, NormSolver, Statistics
from convplan.solvers.companions.over_channels import Pixel, pixel_block, pixels, unrolled_steps
from convplan.solvers.companions.space import CHANNEL, Point, Region, Space
from convplan.solvers.companions.sums import RUN, Sums
from convplan.solvers.companions.tensors import Tensors


class PointNorm(NormSolver):
    """Fused, each run of pixels goes into the parameters' sums and then, from the cache, gives its `grad_input`."""

    name = "point_norm"
    kinds = POINT_KINDS

    @property
    def summed(self) -> list[int]:
        """bwd has the knobs for these sums too, as it lends its own to the pass that does both."""
        return [] if self.is_forward else self._statistics_axes

    @property
    def can_fuse(self) -> bool:
        return "bwd" in self.problem.passes

    def block(self, space: Space, knobs: CompanionKnobs) -> list[int]:
        if self.is_forward:
            return pixel_block(space, knobs.item_vectors)
        return space.steps if knobs.fused else super().block(space, knobs)

    def cached_vectors(self, space: Space, knobs: CompanionKnobs) -> int:
        return _run_length(space, knobs) * space.steps[CHANNEL]

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        tensors = self.with_statistics(tensors, self._statistics_axes)
        sums = Sums(space, self._statistics_axes, 2, knobs.parts)

        def each_pixel(code: Recorder, region: Region) -> None:
            record = self._forward if self.is_forward else self._backward
            for some in pixels(code, space, region, self.problem.working, unrolled_steps(self.instructions)):
                record(Formulas(code, tensors, self.descriptor), some)

        def add_up(code: Recorder, region: Region) -> None:
            terms = partial(_parameter_terms, Formulas(code, tensors, self.descriptor))
            for run in sums.runs(code, region, _run_length(space, knobs)):
                sums.add_terms(code, run, self.problem.working, terms)
                if knobs.fused:
                    each_pixel(code, run)

        stages = []
        is_summing = "upd" in self.problem.passes
        if is_summing:
            stages.append(space.stage("sums", self.block(space, knobs), add_up, parts=[sums.part]))
        if self.problem.passes != ("upd",) and not (is_summing and knobs.fused):
            stages.append(space.stage("pixels", pixel_block(space, knobs.item_vectors), each_pixel))
        before, after = self.parameter_gradients(space, tensors, knobs, sums)
        return [*before, *stages, *after]

    @property
    def _statistics_axes(self) -> list[int]:
        return [axis for axis in range(len(self.leader.axes)) if axis != CHANNEL]

    def _forward(self, formulas: Formulas, some: list[Pixel]) -> None:
        means = [self._mean(formulas, pixel) for pixel in some]
        found = [self._statistics(formulas, pixel, mean) for pixel, mean in zip(some, means, strict=True)]
        for pixel, statistics in zip(some, found, strict=True):
            formulas.save(pixel.place, statistics)
            for point in pixel.points():
                formulas.write_output(point, statistics)

    def _mean(self, formulas: Formulas, pixel: Pixel) -> Traced:
        if self.descriptor.kind == "rms":
            return formulas.code.constant(0, self.problem.working)
        (total,) = pixel.sums(1, lambda point: [formulas.read("input", point)])
        return total * self._share

    def _statistics(self, formulas: Formulas, pixel: Pixel, mean: Traced) -> Statistics:
        def powers(point: Point) -> list[Traced]:
            distance = formulas.read("input", point) - mean
            return [distance, distance * distance]

        rest_of_mean, mean_square = (total * self._share for total in pixel.sums(2, powers))
        if self.descriptor.kind == "rms":
            rest_of_mean = mean.like(0)
        variance = rest_of_mean.fma(-rest_of_mean, mean_square).apply("relu")
        return Statistics(mean, rest_of_mean, (variance + self.descriptor.epsilon).apply("rsqrt"))

    def _backward(self, formulas: Formulas, some: list[Pixel]) -> None:
        def terms(point: Point) -> list[Traced]:
            g, product = _parameter_terms(formulas, point)
            return [g * formulas.read("scale", point), product * formulas.read("scale", point)]

        sums = [pixel.sums(2, terms) for pixel in some]
        for pixel, totals in zip(some, sums, strict=True):
            of_g, of_product = (total * self._share for total in totals)
            if self.descriptor.kind == "rms":  # which subtracts no mean
                of_g = of_g.like(0)
            statistics = formulas.saved(pixel.place)
            for point in pixel.points():
                gradients = formulas.gradients(point, statistics)
                result = formulas.grad_input(point, statistics, gradients.of_value, [of_g, of_product])
                formulas.tensors.write(formulas.code, "grad_input", point, result)
                formulas.write_grad_residual(point, gradients)

    @property
    def _share(self) -> float:
        return 1 / self.descriptor.input_shape[CHANNEL]


def _run_length(space: Space, knobs: CompanionKnobs) -> int:
    """Fused, a run of all channels is about as large as any other work item."""
    return min(max(knobs.item_vectors // space.steps[CHANNEL], RUN // 4), RUN) if knobs.fused else RUN


def _parameter_terms(formulas: Formulas, point: Point) -> list[Traced]:
    statistics = formulas.saved(point)
    g = formulas.gradients(point, statistics).of_value
    return [g, g * formulas.normalised(point, statistics)]
