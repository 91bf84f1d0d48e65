"""Post-ops on each element. The gradient of a broadcast residual is summed on the same pass over the data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from convplan.codegen.ir.index import index, ravel
from convplan.codegen.ir.program import FIRST_IMAGE, Stage, When
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.views import View
from convplan.layouts.elements import FLOAT32, FLOAT64, INT32
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.companions.formula import NUMBER, OPERAND_ROLES, RANDOM, FormulaDescriptor
from convplan.solvers.companions import post_ops
from convplan.solvers.companions.base import CompanionKnobs, CompanionSolver
from convplan.solvers.companions.space import IMAGE, Point, Region, Space, at_points, fixed
from convplan.solvers.companions.sums import Sums
from convplan.solvers.companions.tensors import Tensors, broadcast, with_joined_pixels


class ElementwiseSolver(CompanionSolver):
    name = "elementwise"
    descriptor_type = ElementwiseDescriptor, FormulaDescriptor

    def arranged(self, views: dict[str, View]) -> dict[str, View]:
        sizes = [axis.size for axis in views["input"].axes]
        return with_joined_pixels({role: broadcast(view, sizes) for role, view in views.items()})

    @property
    def summed(self) -> list[int]:
        if "grad_residual" not in self.views:
            return []
        return [axis for axis, placement in enumerate(self.views["grad_residual"].axes) if placement.stride == 0]

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        if self.summed:
            return self._with_summed_residual(space, tensors, knobs)

        def each_point(code: Recorder, point: Point) -> None:
            if isinstance(self.descriptor, FormulaDescriptor):
                tensors.write(code, "output", point, _evaluated(code, tensors, point, self.descriptor))
            elif self.is_forward:
                result = post_ops.forward(self.descriptor.post_ops, *_operands(code, tensors, point))
                tensors.write(code, "output", point, result)
            else:
                for gradient in self._backward(code, tensors, point):
                    tensors.write(code, "grad_residual", point, gradient)

        return [space.stage("elementwise", self.block(space, knobs), at_points(space, each_point))]

    def _with_summed_residual(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        sizes, kept = self.block(space, knobs), space.collapsed(self.summed)
        is_one_stage = knobs.parts == 1 and self.has_private_scratch
        sums = Sums(space, self.summed, 1, knobs.parts, self.on_gpu, sizes if is_one_stage else None)

        def add_up(code: Recorder, region: Region) -> None:
            for run in sums.runs(code, region):
                sums.add_terms(code, run, self.problem.working, partial(self._backward, code, tensors))

        def finish(code: Recorder, region: Region) -> None:
            for point in kept.points(code, fixed(region, dict.fromkeys(self.summed, index(0)))):
                (total,) = sums.totals(code, point)
                tensors.write(code, "grad_residual", point, total)

        when: When = "end" if IMAGE in self.summed else "round"  # an empty batch has no round, but its sums are zero
        if is_one_stage:
            return [space.stage("gradients", sizes, add_up, finish, when=when)]
        return [
            *sums.stages("gradients", sizes, add_up, when),
            kept.stage("grad_residual", kept.block_of(knobs.item_vectors), finish, when=when),
        ]

    def _backward(self, code: Recorder, tensors: Tensors, point: Point) -> list[Recorded]:
        """Write the input's gradient, and return the residual's if there is one."""
        gradient = tensors.read(code, "grad_output", point)
        of_input, of_residual = post_ops.backward(self.descriptor.post_ops, *_operands(code, tensors, point), gradient)
        tensors.write(code, "grad_input", point, of_input)
        return [of_residual] if of_residual else []


def _operands(code: Recorder, tensors: Tensors, point: Point) -> tuple[Recorded, Recorded | None]:
    residual = tensors.read(code, "residual", point) if "residual" in tensors else None
    return tensors.read(code, "input", point), residual


def _evaluated(code: Recorder, tensors: Tensors, point: Point, formula: FormulaDescriptor) -> Recorded:
    values = [tensors.read(code, role, point) for role in ("input", *OPERAND_ROLES) if role in tensors]
    for name, numbers, places in formula.terms:
        operands = [values[place] for place in places]
        if name == NUMBER:
            values.append(values[0].like(*numbers))
        elif name == RANDOM:
            values.append(_random(code, tensors, point, numbers))
        else:
            values.append(operands[0].apply(name, *operands[1:], numbers=numbers))
    return values[-1]


def _random(code: Recorder, tensors: Tensors, point: Point, keys: Sequence[float]) -> Recorded:
    """A hash of the keys and the element's logical index, so that it is the same in any layout and on any thread."""
    bits = code.load(tensors.place(OPERAND_ROLES[0], point), FLOAT64).to(INT32)
    for key in keys:
        bits = bits.apply("hashed with", int(key))
    image, *others = point
    within_image = ravel(others, [axis.size for axis in tensors.views["input"].axes[1:]])
    for position in (FIRST_IMAGE + image, within_image):
        bits = bits.apply("hashed with", code.position(position, INT32))
    return code.compute("as fraction", [bits], FLOAT32).to(tensors.problem.working)
