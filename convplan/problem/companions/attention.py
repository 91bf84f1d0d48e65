"""Scaled dot-product attention, for inference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convplan.codegen.targets import Target
from convplan.layouts.checks import flag, is_number, one_of, whole_number
from convplan.layouts.elements import ELEMENTS
from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.layout import ACTIVATION, Layout
from convplan.layouts.stored import stored
from convplan.problem.companions.base import Companion, CompanionDescriptor
from convplan.problem.descriptor import checked_layout, checked_shape, require_small
from convplan.problem.operation import extents_in_words
from convplan.problem.roles import PLAIN, Role, activation_layout

MAX_HEAD = 4096  # channels


@stored("AttentionDescriptor")
@dataclass(frozen=True, init=False, repr=False)
class AttentionDescriptor(CompanionDescriptor):
    """`softmax(scale * query . key + mask) . value`, for each head. The input holds the queries.

    Queries, keys and values are (batch, channels, length), and each head has a run of the channels.
    """

    key_shape: tuple[int, ...]
    value_shape: tuple[int, ...]
    heads: int
    scale: float
    mask_shape: tuple[int, ...] | None
    mask_replaces: bool  # whether a mask's numbers, other than zero, take the scores' places
    causal: bool
    all_masked: str  # what a query gives if all its keys are masked
    nan_to_zero: bool  # whether weights that are NaN become zero
    key_layout: Layout | str
    value_layout: Layout | str

    def __init__(
        self,
        input_shape: Sequence[int],
        key_shape: Sequence[int] | None = None,
        value_shape: Sequence[int] | None = None,
        *,
        heads: int = 1,
        scale: float | None = None,
        mask_shape: Sequence[int] | None = None,
        mask_replaces: bool = False,
        causal: bool = False,
        all_masked: str = "zero",
        nan_to_zero: bool = False,
        dtype: Any = "float32",
        output_dtype: Any = None,
        input_layout: Layout | str = "auto",
        key_layout: Layout | str = "auto",
        value_layout: Layout | str = "auto",
        output_layout: Layout | str = "auto",
        input_halo: int | Sequence[int] = 0,
        output_halo: int | Sequence[int] = 0,
    ) -> None:
        self._set(input_shape=_checked_sequence(input_shape, "input_shape"))
        self._set(key_shape=_checked_sequence(input_shape if key_shape is None else key_shape, "key_shape"))
        self._set(value_shape=_checked_sequence(self.key_shape if value_shape is None else value_shape, "value_shape"))
        self._set(heads=whole_number(heads, "heads", 1), causal=flag(causal, "causal"))
        self._set(
            all_masked=one_of(all_masked, "all_masked", ("zero", "nan")), nan_to_zero=flag(nan_to_zero, "nan_to_zero")
        )
        self._check_heads()
        if scale is not None and not (is_number(scale) and math.isfinite(scale)):
            raise DescriptorError(f"scale={shown(scale)} is not a finite number; give one, or leave it out")
        self._set(scale=self.head_size**-0.5 if scale is None else float(scale) + 0.0)
        self._set(mask_shape=None if mask_shape is None else self._checked_mask(mask_shape))
        self._set(mask_replaces=flag(mask_replaces, "mask_replaces"))
        if mask_replaces and mask_shape is None:
            raise DescriptorError("mask_replaces=True is about a mask; give mask_shape too")
        self._set(key_layout=checked_layout(key_layout, "key_layout", self.key_shape, ACTIVATION))
        self._set(value_layout=checked_layout(value_layout, "value_layout", self.value_shape, ACTIVATION))
        self._set_tensors(dtype, output_dtype, input_layout, output_layout, input_halo, output_halo)

    @property
    def head_size(self) -> int:
        """The channels of one head's queries, and of its keys."""
        return self.input_shape[1] // self.heads

    @property
    def key_heads(self) -> int:
        """The heads of the keys and values. If they are fewer than `heads`, neighbouring heads share one."""
        return self.key_shape[1] // self.head_size

    @property
    def value_size(self) -> int:
        return self.value_shape[1] // self.key_heads

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.input_shape[0], self.heads * self.value_size, self.input_shape[2]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self._scores_shape) * (self.head_size + self.value_size)

    @property
    def _scores_shape(self) -> tuple[int, ...]:
        return self.input_shape[0], self.heads, self.input_shape[2], self.key_shape[2]

    def _implied(self) -> dict[str, Any]:
        shapes = {"key_shape": self.input_shape, "value_shape": self.key_shape}
        return super()._implied() | shapes | {"scale": self.head_size**-0.5}

    def _arguments(self) -> dict[str, Any]:
        found = super()._arguments()
        if "value_shape" in found:  # it is given by position, so the key's must come before it
            return {"input_shape": self.input_shape, "key_shape": self.key_shape} | found
        return found

    def _check_heads(self) -> None:
        (batch, queries, _), (key_batch, keys, length), values = self.input_shape, self.key_shape, self.value_shape
        shapes = f"input_shape={self.input_shape}, key_shape={self.key_shape} and value_shape={values}"
        if (key_batch, values[0], values[2]) != (batch, batch, length):
            raise DescriptorError(f"{shapes} do not fit; give all one batch, and the keys and values one length")
        if queries % self.heads or keys % self.head_size or self.heads % self.key_heads or values[1] % self.key_heads:
            raise DescriptorError(
                f"{shapes} cannot be cut into heads={self.heads}; a head's keys have as many channels as its queries, "
                "and the number of the keys' heads must divide both heads and the values' channels"
            )
        if max(self.head_size, self.value_size) > MAX_HEAD:
            raise DescriptorError(f"{shapes} have heads of more than {MAX_HEAD} channels; use more heads")

    def _checked_mask(self, given: Any) -> tuple[int, ...]:
        shape = checked_shape(given, "mask_shape", least_first=1)
        if len(shape) != 4 or any(size not in (1, full) for size, full in zip(shape, self._scores_shape, strict=True)):
            raise DescriptorError(
                f"mask_shape={shape} does not fit the scores, which are {self._scores_shape}; give (batch, heads, "
                "queries, keys), with 1 for an axis that is broadcast"
            )
        require_small("mask_shape", shape)
        return shape


def _checked_sequence(given: Any, argument: str) -> tuple[int, ...]:
    shape = checked_shape(given, argument, least_first=1)
    if len(shape) != 3:
        raise DescriptorError(
            f"{argument}={shape} must be (batch, channels, length); reshape an image's pixels to one axis"
        )
    require_small(argument, shape)
    return shape


class Attention(Companion):
    descriptor: AttentionDescriptor
    name = "attention"
    main_roles = layout_roles = ("input", "key", "value", "output")
    why_fewer_passes = "attention has a forward pass only; to train it, use two products and a softmax"
    batch = 1  # the mask may be broadcast, so the first axis is an axis like any other
    passes = ("fwd",)

    @property
    def has_float32_products(self) -> bool:
        return self.descriptor.dtype == "float32"

    def standard(self, pass_name: str, constant_filter: bool) -> Any:
        shapes = {name: shape for name, shape in vars(self.descriptor).items() if name.endswith("_shape") and shape}
        return self.changed(**{name: (1, *shape[1:]) for name, shape in shapes.items()})

    def new_roles(self, target: Target) -> dict[str, Role]:
        desc, read = self.descriptor, ELEMENTS[self.descriptor.dtype]
        found = {name: role for name, role in self.usual_roles(target).items() if role.is_used_by("fwd")}
        for name in ("key", "value"):
            shape = getattr(desc, f"{name}_shape")
            layout = activation_layout(getattr(desc, f"{name}_layout"), shape, (0,), read, target)
            found[name] = Role(shape, read, layout, read_by=("fwd",))
        if desc.mask_shape:
            found["mask"] = Role(desc.mask_shape, read, PLAIN, read_by=("fwd",))
        return found

    def in_words(self) -> str:
        desc = self.descriptor
        kind = "causal attention" if desc.causal else "masked attention" if desc.mask_shape else "attention"
        return f"{kind} {desc.heads}x{desc.head_size} to {extents_in_words(desc.key_shape[2:])} keys"
