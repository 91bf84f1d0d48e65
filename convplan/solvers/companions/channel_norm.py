"""The batch, group and instance norms, each in three phases: sum over pixels, combine each group's sums, apply.

With `fused`, a work item takes whole groups through all three. Otherwise each phase is a stage.
"""

from __future__ import annotations

import math
from dataclasses import replace

from convplan.codegen.ir.access import Buffer
from convplan.codegen.ir.index import round_up
from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.maths.postops import POST_OPS
from convplan.layouts.elements import FLOAT64
from convplan.problem.companions.norm import CHANNEL_KINDS
from convplan.solvers.companions.base import CompanionKnobs
from convplan.solvers.companions.groups import Groups
from convplan.solvers.companions.moments import Moments
from convplan.solvers.companions.norm import Formulas, NormSolver
from convplan.solvers.companions.space import CHANNEL, IMAGE, Phase, Point, Region, Space, at_points
from convplan.solvers.companions.sums import Sums
from convplan.solvers.companions.tensors import Tensors, dense_along

_MEANS = ("mean_of_g", "mean_of_product")


class ChannelNorm(NormSolver):
    name = "channel_norm"
    kinds = CHANNEL_KINDS

    @property
    def summed(self) -> list[int]:
        pixels = list(range(CHANNEL + 1, len(self.leader.axes)))
        return [IMAGE, *pixels] if self.descriptor.kind == "batch" else pixels

    @property
    def can_fuse(self) -> bool:
        return self.descriptor.statistics == "input" if self.is_forward else "bwd" in self.problem.passes

    def most_parts(self, fused: bool) -> int:
        return 1 if fused else super().most_parts(fused)

    def block(self, space: Space, knobs: CompanionKnobs) -> list[int]:
        sizes = super().block(space, knobs)
        if knobs.fused:
            step = space.step(CHANNEL)
            sizes[CHANNEL] = round_up(sizes[CHANNEL], math.lcm(self._group_size, step) // step)
        return sizes

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        sums = Sums(space, self.summed, 2, knobs.parts, self.on_gpu)
        groups = Groups(space, self.summed, self._group_size)
        tensors = self.with_statistics(tensors, sums.kept)
        if self.is_forward:
            add_up, combine, apply = self._forward(space, tensors, sums, groups)
        else:
            add_up, combine, apply = self._backward(space, tensors, sums, groups)

        stages = []
        if knobs.fused:
            phases = [add_up, combine and groups.within_item(combine), apply]
            stages.append(space.stage("norm", self.block(space, knobs), *filter(None, phases)))
        else:
            if add_up:
                stages += sums.stages("sums", self.block(space, knobs), add_up)
            if combine:
                stages.append(groups.space.stage("combine", groups.space.block_of(knobs.item_vectors // 16), combine))
            if apply:
                stages.append(space.stage("apply", space.block_of(knobs.item_vectors), apply))
        before, after = self.parameter_gradients(space, tensors, knobs, sums)
        return [*before, *stages, *after]

    @property
    def _group_size(self) -> int:
        return self.descriptor.input_shape[CHANNEL] // self.descriptor.groups if self.descriptor.kind == "group" else 1

    def _forward(self, space: Space, tensors: Tensors, sums: Sums, groups: Groups) -> list[Phase | None]:
        moments = Moments(self.descriptor, tensors, sums, groups)

        def apply(code: Recorder, point: Point) -> None:
            formulas = Formulas(code, tensors, self.descriptor)
            formulas.write_output(point, formulas.saved(point))

        add_up = moments.add_up if self.descriptor.statistics == "input" else None
        return [add_up, at_points(groups.space, moments.combine), at_points(space, apply)]

    def _backward(self, space: Space, tensors: Tensors, sums: Sums, groups: Groups) -> list[Phase | None]:
        has_bwd, has_upd = ("bwd" in self.problem.passes, "upd" in self.problem.passes)
        has_means = has_bwd and self.descriptor.statistics != "running"
        keeper = self._keeper_of_g(tensors) if has_means else None
        kept = space.collapsed(self.summed).sizes
        means = {name: Buffer(name, self.problem.working, "shared", math.prod(kept)) for name in _MEANS}
        views = {name: dense_along(buffer, space.sizes, sums.kept) for name, buffer in means.items()}
        tensors = replace(tensors, views={**tensors.views, **views})

        def add_up(code: Recorder, region: Region) -> None:
            formulas = Formulas(code, tensors, self.descriptor)

            def terms(point: Point) -> list[Recorded]:
                statistics = formulas.saved(point)
                gradients = formulas.gradients(point, statistics)
                if keeper:
                    formulas.write_grad_residual(point, gradients)
                if keeper == "grad_input":
                    tensors.write(code, keeper, point, gradients.of_value, is_final=False)
                return [gradients.of_value, gradients.of_value * formulas.normalised(point, statistics)]

            for run in sums.runs(code, region):
                sums.add_terms(code, run, self.problem.working, terms)

        def combine(code: Recorder, group: Point) -> None:
            cells = [code.cell(code.constant(0, FLOAT64)) for _ in _MEANS]
            for channel in groups.channels(code, group):
                scale = tensors.read(code, "scale", channel).to(FLOAT64)
                for cell, total in zip(cells, sums.totals(code, channel), strict=True):
                    cell.value += scale * total
            share = code.constant(1, FLOAT64) / groups.count(code)
            for channel in groups.channels(code, group):
                for name, cell in zip(_MEANS, cells, strict=True):
                    tensors.write(code, name, channel, cell.value * share)

        def apply(code: Recorder, point: Point) -> None:
            formulas = Formulas(code, tensors, self.descriptor)
            statistics = formulas.saved(point)
            if keeper:
                g = code.reload(tensors.place(keeper, point), self.problem.working)
            else:
                gradients = formulas.gradients(point, statistics)
                formulas.write_grad_residual(point, gradients)
                g = gradients.of_value
            means = [formulas.read(name, point) for name in _MEANS] if has_means else []
            result = formulas.grad_input(point, statistics, g, means)
            tensors.write(code, "grad_input", point, result, is_final=keeper != "grad_input")

        return [
            add_up if has_means or has_upd else None,
            at_points(groups.space, combine) if has_means else None,
            at_points(space, apply) if has_bwd else None,
        ]

    def _keeper_of_g(self, tensors: Tensors) -> str | None:
        """The role that holds g from the first phase to the last, or None if computing g again is cheaper."""
        names = [name for name, *_ in self.descriptor.post_ops]
        binary = [name for name in names if POST_OPS[name].uses_residual]
        if not tensors.is_exact("grad_input"):
            return None
        if binary == names[:1] == ["add"]:  # then g is the residual's gradient
            return "grad_residual"
        return "grad_input" if binary or not all(POST_OPS[name].light for name in names) else None
