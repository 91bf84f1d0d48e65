"""Elementwise arithmetic on many broadcast tensors, in one pass. Only a network has such a layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from convplan.codegen.targets import Target
from convplan.layouts.elements import ELEMENTS
from convplan.layouts.layout import Layout
from convplan.layouts.stored import stored
from convplan.problem.companions.base import Companion, CompanionDescriptor
from convplan.problem.descriptor import PostOps
from convplan.problem.operation import AxisWindow
from convplan.problem.roles import Role, activation_layout

OPERAND_ROLES = tuple(f"operand{number}" for number in range(1, 32))  # besides the input
NUMBER = "number"  # the term that is its one number
RANDOM = "random"  # the term that is uniform from 0 to below 1. Its numbers and the first other tensor are its keys


@stored("Graph formula term")
class Term(NamedTuple):
    """One post-op. Its `operands` count through the input, the other tensors, and then the earlier terms."""

    name: str
    numbers: tuple[float, ...] = ()
    operands: tuple[int, ...] = ()


@stored("Graph formula operand")
class Operand(NamedTuple):
    shape: tuple[int, ...]  # each size is the input's or 1
    dtype: str
    layout: Layout | str = "auto"


@stored("Graph formula")
@dataclass(frozen=True, repr=False)
class FormulaDescriptor(CompanionDescriptor):
    operands: tuple[Operand, ...]
    terms: tuple[Term, ...]  # the last is the result

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        dtype: str,
        output_dtype: str,
        operands: tuple[Operand, ...],
        terms: tuple[Term, ...],
    ) -> FormulaDescriptor:
        no_halo = (0,) * (len(shape) - 2)
        return cls(shape, dtype, output_dtype, "auto", "auto", no_halo, no_halo, operands, terms)

    @property
    def post_ops(self) -> PostOps:
        return tuple((term.name, *term.numbers) for term in self.terms if term.name not in (NUMBER, RANDOM))


class Formula(Companion):
    descriptor: FormulaDescriptor
    name = "formula"
    is_elementwise = True
    why_fewer_passes = "a formula is for inference"

    @property
    def passes(self) -> tuple[str, ...]:
        return ("fwd",)

    @property
    def operands(self) -> dict[str, Operand]:
        return dict(zip(OPERAND_ROLES, self.descriptor.operands, strict=False))

    @property
    def layout_roles(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("input", "output", *self.operands)

    @property
    def post_ops(self) -> PostOps:
        return self.descriptor.post_ops

    def new_roles(self, target: Target) -> dict[str, Role]:
        found = self.usual_roles(target, may_replace=["input", *self.operands])
        for role, (shape, dtype, given) in self.operands.items():
            layout = activation_layout(given, shape, self.descriptor.input_halo, ELEMENTS[dtype], target)
            found[role] = Role(shape, ELEMENTS[dtype], layout, read_by=("fwd",))
        return found

    @property
    def pixel_roles(self) -> tuple[str, ...]:
        return ("input", *self.operands)

    def on_part(
        self, axis: int, shapes: Mapping[str, tuple[int, ...]], padding: tuple[int, int], **layouts: Layout
    ) -> Any:
        operands = tuple(each._replace(shape=shapes[role]) for role, each in self.operands.items())
        return replace(self.descriptor, input_shape=shapes["input"], operands=operands)

    def on_row(self, shapes: Mapping[str, tuple[int, ...]]) -> Any:
        return replace(self.on_part(1, shapes, (0, 0)), input_halo=(), output_halo=())

    def window(self, axis: int) -> AxisWindow | None:
        """A random number depends on where its element lies in the whole."""
        return None if any(term.name == RANDOM for term in self.descriptor.terms) else AxisWindow()

    def changed(self, **changes: Any) -> Any:
        operands = [
            each._replace(layout=changes.pop(f"{role}_layout", each.layout)) for role, each in self.operands.items()
        ]
        return replace(self.descriptor, operands=tuple(operands), **changes)
