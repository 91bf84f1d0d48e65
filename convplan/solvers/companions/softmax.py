"""Softmax: a sweep for each pixel's greatest value, one for the sum of its exponentials, and one to divide."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.problem.companions.softmax import SoftmaxDescriptor
from convplan.solvers.companions.base import CompanionKnobs, CompanionSolver
from convplan.solvers.companions.over_channels import ChannelRun, Patch, Terms, Values, patch_block, patches
from convplan.solvers.companions.space import Point, Region, Space
from convplan.solvers.companions.tensors import Tensors


class SoftmaxSolver(CompanionSolver):
    name = "softmax"
    descriptor_type = SoftmaxDescriptor
    joins_pixels = True

    @property
    def instructions(self) -> float:
        return 30 if self.is_forward or self.descriptor.log else 8

    def block(self, space: Space, knobs: CompanionKnobs) -> list[int]:
        return patch_block(space, knobs.item_vectors)

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        def each_patch(code: Recorder, region: Region) -> None:
            for patch in patches(code, space, region, self.problem.working, self.has_private_scratch):
                (self._forward if self.is_forward else self._backward)(code, tensors, patch)

        return [space.stage("softmax", self.block(space, knobs), each_patch)]

    def _forward(self, code: Recorder, tensors: Tensors, patch: Patch) -> None:
        is_log = self.descriptor.log
        keeps = tensors.is_exact("output") and not is_log  # the exponentials are kept in the output between sweeps

        def values(run: ChannelRun) -> Terms:
            for point in run.points:
                yield point, [tensors.read(code, "input", point)]

        def shifted(run: ChannelRun) -> Iterator[tuple[Point, Recorded]]:
            (greatest,) = maxima(run.place)
            for point in run.points:
                yield point, tensors.read_again(code, "input", point) - greatest

        def exponentials(run: ChannelRun) -> Terms:
            for point, value in shifted(run):
                result = value.apply("decay")
                if keeps:
                    tensors.write(code, "output", point, result, is_final=False)
                if is_log:  # the ones of the greatest values are counted apart, or they would swallow a small sum
                    ones = (value < 0).select(value.like(0), value.like(1))
                    yield point, [result - ones, ones]
                else:
                    yield point, [result]

        def log_or_inverse(_: Point, totals: Values) -> Values:
            if not is_log:
                return [totals[0].like(1) / totals[0]]
            excess = totals[0] + (totals[1] - 1)
            total = excess + 1
            return [total.apply("log") + (excess - (total - 1)) / total]

        maxima = patch.combined(1, values, operation="greater")  # this may miss a NaN, but the sum does not
        norms = patch.combined(1 + is_log, exponentials, log_or_inverse)
        for run in patch.runs():
            (norm,) = norms(run.place)
            if keeps:
                for point in run.points:
                    kept = code.reload(tensors.place("output", point), norm.element)
                    replace(tensors, prefetches=False).write(code, "output", point, kept * norm, is_final=False)
            else:
                for point, value in shifted(run):
                    tensors.write(code, "output", point, value - norm if is_log else value.apply("decay") * norm)

    def _backward(self, code: Recorder, tensors: Tensors, patch: Patch) -> None:
        is_log = self.descriptor.log

        def terms(run: ChannelRun) -> Terms:
            for point in run.points:
                gradient, output = (tensors.read(code, role, point) for role in ("grad_output", "output"))
                yield point, [gradient if is_log else gradient * output]

        sums = patch.combined(1, terms)
        for run in patch.runs():
            (total,) = sums(run.place)
            for point in run.points:
                gradient, output = (tensors.read_again(code, role, point) for role in ("grad_output", "output"))
                result = output.apply("exp").fma(-total, gradient) if is_log else (gradient - total) * output
                tensors.write(code, "grad_input", point, result)
