"""Resizing, as a weighted sum along each axis in turn. bwd gathers too, so no two work items write the same place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.sizes import bounds
from convplan.problem.companions.resize import ExactResize, ResizeDescriptor, TabledResize
from convplan.solvers.companions.base import CompanionKnobs, CompanionSolver
from convplan.solvers.companions.resize_axis import ExactAxis, GivenAxis, ResizeAxis
from convplan.solvers.companions.space import Point, Space, at_points
from convplan.solvers.companions.sums import chain_element
from convplan.solvers.companions.tensors import Tensors


class ResizeSolver(CompanionSolver):
    name = "resize"
    descriptor_type = ResizeDescriptor
    lane_choices = ("channels",)  # so that all lanes share their weights

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        desc, working = self.descriptor, self.problem.working
        source, result = ("input", "output") if self.is_forward else ("grad_output", "grad_input")
        is_copy = self.is_forward and desc.kind == "nearest" and not tensors.is_quantised
        every_axis: list[Any] = [
            ExactAxis(desc, axis) if isinstance(desc, ExactResize) else ResizeAxis(desc, axis, working, self.is_forward)
            for axis in range(len(desc.output_size))
        ]
        if isinstance(desc, TabledResize):
            every_axis[desc.axis] = GivenAxis(desc, self.problem.views, working)
        adding = chain_element(working, max(bounds(axis.most_terms)[1] for axis in every_axis))

        def weighted_sum(code: Recorder, axes: Sequence[ResizeAxis], point: Point, chosen: Point) -> Recorded:
            """The weighted sum along `axes`. `chosen` has the source's indices along the axes before them."""
            if not axes and is_copy:
                return code.load(tensors.place(source, chosen, inside=True), tensors.element(source))
            if not axes:
                return tensors.read_again(code, source, chosen, inside=True)
            terms = axes[0].terms(code, point[len(chosen)])
            if self.is_forward and axes[0].is_nearest:
                ((position, _),) = terms
                return weighted_sum(code, axes[1:], point, [*chosen, position])
            total = code.cell(code.constant(-0.0 if self.is_forward else 0, adding))
            for position, weight in terms:
                value = weighted_sum(code, axes[1:], point, [*chosen, position]).to(adding)
                total.value = value.fma(weight.to(adding), total.value) if weight else total.value + value
            return total.value

        def each_point(code: Recorder, point: Point) -> None:
            tensors.write(code, result, point, weighted_sum(code, every_axis, point, point[:2]))

        tables = [axis.table_stage(knobs.item_vectors) for axis in every_axis if axis.has_table]
        return [*tables, space.stage("resize", self.block(space, knobs), at_points(space, each_point))]
