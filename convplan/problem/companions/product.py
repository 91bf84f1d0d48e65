"""The matrix product of two activations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convplan.codegen.targets import Target
from convplan.layouts.elements import ELEMENTS
from convplan.layouts.errors import DescriptorError
from convplan.layouts.layout import ACTIVATION, Layout
from convplan.layouts.stored import stored
from convplan.problem.companions.base import Companion, CompanionDescriptor
from convplan.problem.descriptor import checked_layout, checked_shape, require_small
from convplan.problem.operation import extents_in_words
from convplan.problem.passes import PASSES
from convplan.problem.roles import PLAIN, Role


@stored("ProductDescriptor")
@dataclass(frozen=True, init=False, repr=False)
class ProductDescriptor(CompanionDescriptor):
    """`input @ other`, over the last two axes. The axes before those are broadcast."""

    other_shape: tuple[int, ...]
    other_layout: Layout | str

    def __init__(
        self,
        input_shape: Sequence[int],
        other_shape: Sequence[int],
        *,
        dtype: Any = "float32",
        output_dtype: Any = None,
        input_layout: Layout | str = "auto",
        other_layout: Layout | str = "auto",
        output_layout: Layout | str = "auto",
        input_halo: int | Sequence[int] = 0,
        output_halo: int | Sequence[int] = 0,
    ) -> None:
        first = checked_shape(input_shape, "input_shape", least_first=1, channels_may_vary=True)
        second = checked_shape(other_shape, "other_shape", least_first=1, channels_may_vary=True)
        stacks_fit = all(a == b or 1 in (a, b) for a, b in zip(first[:-2], second[:-2], strict=False))
        if len(first) != len(second) or first[-1] != second[-2] or not stacks_fit:
            raise DescriptorError(
                f"input_shape={first} cannot be multiplied by other_shape={second}; give (*stack, rows, terms) and "
                "(*stack, terms, columns), where each size of the stack is the same in both, or 1 in either"
            )
        require_small("other_shape", second)
        self._set(input_shape=first, other_shape=second)
        self._set(other_layout=checked_layout(other_layout, "other_layout", second, ACTIVATION))
        self._set_tensors(dtype, output_dtype, input_layout, output_layout, input_halo, output_halo)

    @property
    def output_shape(self) -> tuple[int, ...]:
        stack = (b if a == 1 else a for a, b in zip(self.input_shape[:-2], self.other_shape[:-2], strict=True))
        return (*stack, self.input_shape[-2], self.other_shape[-1])

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output_shape) * self.input_shape[-1]


class Product(Companion):
    descriptor: ProductDescriptor
    name = "product"
    main_roles = layout_roles = ("input", "other", "output")
    joins_gradients = False
    prefers_planes = True
    batch = 1  # the first axis may be broadcast, so it is an axis like any other
    passes = PASSES  # bwd gives the gradient of `input`, and upd that of `other`

    def new_roles(self, target: Target) -> dict[str, Role]:
        desc = self.descriptor
        read, written = ELEMENTS[desc.dtype], ELEMENTS[desc.output_dtype]
        x = _or_plain(desc.input_layout, desc.input_halo)
        y = _or_plain(desc.output_layout, desc.output_halo)
        other = _or_plain(desc.other_layout, ())
        return {
            "input": Role(desc.input_shape, read, x, read_by=("fwd", "upd")),
            "other": Role(desc.other_shape, read, other, read_by=("fwd", "bwd")),
            "output": Role(desc.output_shape, written, y, written_by=("fwd",)),
            "grad_output": Role(desc.output_shape, read, y, read_by=("bwd", "upd")),
            "grad_input": Role(desc.input_shape, written, x, written_by=("bwd",)),
            "grad_other": Role(desc.other_shape, written, other, written_by=("upd",)),
        }

    def in_words(self) -> str:
        shapes = self.descriptor.input_shape, self.descriptor.other_shape
        return "product of " + " and ".join(map(extents_in_words, shapes))


def _or_plain(given: Layout | str, halo: tuple[int, ...]) -> Layout:
    if isinstance(given, Layout):
        return given
    return Layout(PLAIN.tag, halo) if any(halo) else PLAIN
