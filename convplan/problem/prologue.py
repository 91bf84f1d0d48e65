"""What a convolution does to its input as it reads it: a scale, a bias and activations.

Only a network makes such layers, out of a norm or an elementwise layer and the convolution after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from convplan.codegen.ir.access import Access, Buffer, Guard, Step
from convplan.codegen.ir.index import Index, index
from convplan.codegen.ir.program import FIRST_IMAGE
from convplan.codegen.maths.postops import POST_OPS
from convplan.layouts.elements import ELEMENTS, Element
from convplan.layouts.stored import stored
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import PostOps
from convplan.problem.roles import PLAIN, Role

_POST_OPS = {"input_scale": "mul", "input_bias": "add"}


@stored("ConvDescriptor prologue")
class Prologue(NamedTuple):
    operands: tuple[str, ...]  # roles, in the order in which they apply
    shape: tuple[int, int]  # of each operand: one row of channels, or one for each image
    activations: PostOps  # they turn zero into zero, which keeps the padding as it is

    def roles(self, dtype: str) -> dict[str, Role]:
        return dict.fromkeys(self.operands, Role(self.shape, ELEMENTS[dtype], PLAIN, read_by=("fwd",)))

    def in_words(self) -> str:
        names = [role.removeprefix("input_") for role in self.operands] + [name for name, *_ in self.activations]
        return ", ".join(names)

    def steps(self, element: Element, image: Index, channel: Index, guards: Sequence[Guard]) -> tuple[Step, ...]:
        """The prologue for one element of the input. Padding, where `guards` fail, stays zero."""
        rows, channels = self.shape
        offset = channel + ((FIRST_IMAGE + image) * channels if rows != 1 else index(0))
        exists = Guard(channel, channels)
        steps = [
            Step(_POST_OPS[role], Access(Buffer(role, element), offset).guarded(*guards, exists))
            for role in self.operands
        ]
        return (*steps, *(Step(name, numbers=tuple(numbers)) for name, *numbers in self.activations))


@stored("ConvDescriptor with prologue")
@dataclass(frozen=True, init=False, repr=False)
class ConvWithPrologue(ConvDescriptor):
    prologue: Prologue | None = None

    def __init__(self, *, prologue: Prologue, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._set(prologue=prologue)


def prologue_of(desc: object) -> Prologue | None:
    return desc.prologue if isinstance(desc, ConvWithPrologue) else None


def keeps_zero(post_op: Sequence[Any]) -> bool:
    """Whether a post-op maps zero to zero, and is cheap enough to repeat where Winograd tiles overlap."""
    name, *numbers = post_op
    return name in ("relu", "leaky_relu") or (POST_OPS[name].is_clamp and numbers[0] <= 0 <= numbers[1])
