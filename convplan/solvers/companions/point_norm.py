"""The layer and RMS norms. Their sweeps over a patch of pixels follow one another, so memory is read once."""

from __future__ import annotations

from functools import partial

from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.problem.companions.norm import POINT_KINDS
from convplan.solvers.companions.base import CompanionKnobs
from convplan.solvers.companions.norm import Formulas, NormSolver, Statistics
from convplan.solvers.companions.over_channels import ChannelRun, Patch, Terms, Values, patch_block, patches
from convplan.solvers.companions.space import CHANNEL, Point, Region, Space
from convplan.solvers.companions.sums import RUN, Sums
from convplan.solvers.companions.tensors import Tensors


class PointNorm(NormSolver):
    """With `fused`, each run of pixels gives its `grad_input`, and joins the parameters' sums while still in cache."""

    name = "point_norm"
    kinds = POINT_KINDS

    @property
    def sum_knobs(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("lanes",) if self.is_forward else ("lanes", "parts", "fused", "item_vectors")

    @property
    def summed(self) -> list[int]:
        """The axes of the parameters' sums. bwd has them too, because "bwdupd" runs with bwd's knobs."""
        return [] if self.is_forward else self._statistics_axes

    @property
    def can_fuse(self) -> bool:
        return "bwd" in self.problem.passes

    def block(self, space: Space, knobs: CompanionKnobs) -> list[int]:
        if self.is_forward:
            return patch_block(space, knobs.item_vectors)
        return space.steps if knobs.fused else super().block(space, knobs)

    def cached_vectors(self, space: Space, knobs: CompanionKnobs) -> int:
        return _run_length(space, knobs) * space.steps[CHANNEL]

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        tensors = self.with_statistics(tensors, self._statistics_axes)
        sums = Sums(space, self._statistics_axes, 2, knobs.parts, self.on_gpu)

        def each_patch(code: Recorder, region: Region) -> None:
            first = Formulas(code, tensors, self.descriptor)
            again = Formulas(code, tensors, self.descriptor, is_cached=True)
            for patch in patches(code, space, region, self.problem.working, self.has_private_scratch):
                (self._forward if self.is_forward else self._backward)(first, again, patch)

        def add_up(code: Recorder, region: Region) -> None:
            formulas = Formulas(code, tensors, self.descriptor, is_cached=knobs.fused)
            for run in sums.runs(code, region, _run_length(space, knobs)):
                if knobs.fused:
                    each_patch(code, run)
                sums.add_terms(code, run, self.problem.working, partial(_parameter_terms, formulas))

        stages = []
        is_summing = "upd" in self.problem.passes
        if is_summing:
            stages += sums.stages("sums", self.block(space, knobs), add_up)
        if self.problem.passes != ("upd",) and not (is_summing and knobs.fused):
            stages.append(space.stage("pixels", patch_block(space, knobs.item_vectors), each_patch))
        before, after = self.parameter_gradients(space, tensors, knobs, sums)
        return [*before, *stages, *after]

    @property
    def _statistics_axes(self) -> list[int]:
        return [axis for axis in range(len(self.leader.axes)) if axis != CHANNEL]

    def _forward(self, first: Formulas, again: Formulas, patch: Patch) -> None:
        """Record fwd for one patch. `first` serves the sweep that reads from memory, and `again` the later ones."""
        is_rms = self.descriptor.kind == "rms"

        def values(channels: ChannelRun) -> Terms:
            for point in channels.points:
                value = first.read("input", point)
                yield point, [value * value if is_rms else value]

        def powers(channels: ChannelRun) -> Terms:
            (mean,) = means(channels.place)
            for point in channels.points:
                distance = again.read("input", point) - mean
                yield point, [distance, distance * distance]

        def statistics(place: Point, totals: Values) -> Values:
            if is_rms:
                (variance,) = self._means(place, totals)
                mean = rest_of_mean = variance.like(0)
            else:
                (mean,) = means(place)
                rest_of_mean, mean_square = self._means(place, totals)
                variance = rest_of_mean.fma(-rest_of_mean, mean_square).apply("relu")
            found = Statistics(mean, rest_of_mean, (variance + self.descriptor.epsilon).apply("rsqrt"))
            again.save(place, found)
            return found

        if is_rms:
            kept = patch.combined(1, values, statistics)
        else:
            means = patch.combined(1, values, self._means)
            kept = patch.combined(2, powers, statistics)
        for channels in patch.runs():
            found = Statistics(*kept(channels.place))
            for point in channels.points:
                again.write_output(point, found)

    def _backward(self, first: Formulas, again: Formulas, patch: Patch) -> None:
        is_rms = self.descriptor.kind == "rms"  # an RMS norm subtracts no mean

        def terms(channels: ChannelRun) -> Terms:
            for point in channels.points:
                statistics = first.saved(point)
                scaled = first.gradients(point, statistics).of_value * first.read("scale", point)
                product = scaled * first.normalised(point, statistics)
                yield point, [product] if is_rms else [scaled, product]

        kept = patch.combined(1 if is_rms else 2, terms, self._means)
        for channels in patch.runs():
            means = kept(channels.place)
            means = [means[0].like(0), *means] if is_rms else means
            statistics = again.saved(channels.place)
            for point in channels.points:
                gradients = again.gradients(point, statistics)
                result = again.grad_input(point, statistics, gradients.of_value, means)
                again.tensors.write(again.code, "grad_input", point, result)
                again.write_grad_residual(point, gradients)

    def _means(self, _: Point, totals: Values) -> Values:
        return [total * (1 / self.descriptor.input_shape[CHANNEL]) for total in totals]


def _run_length(space: Space, knobs: CompanionKnobs) -> int:
    """The pixels in a run. With `fused`, a run of all channels is about as large as any other work item."""
    return min(max(knobs.item_vectors // space.steps[CHANNEL], RUN // 2), RUN) if knobs.fused else RUN


def _parameter_terms(formulas: Formulas, point: Point) -> list[Recorded]:
    statistics = formulas.saved(point)
    g = formulas.gradients(point, statistics).of_value
    return [g, g * formulas.normalised(point, statistics)]
