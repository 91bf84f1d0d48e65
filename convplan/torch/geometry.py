"""The arguments that the three operators in `ops.py` share, and PyTorch's rules for them. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from convplan.layouts.errors import DescriptorError

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
DEVICES = ("cpu", "cuda")
SCHEMA = (
    "int[] stride, SymInt[] padding, int[] dilation, int groups, bool transposed, SymInt[] output_padding, "
    "str padding_mode, str algorithm='auto', bool may_be_causal=False, str precision='highest', "
    "bool reproducible=False"
)


class ArgumentError(DescriptorError, RuntimeError):
    """A mistake in a call. It is also a RuntimeError, which code that was written for PyTorch catches."""


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]  # low and high for the first axis, then for the next
    dilation: Sequence[int]
    groups: int
    transposed: bool = False
    output_padding: Sequence[int] = (0,)
    padding_mode: str = "zeros"
    algorithm: str = "auto"
    may_be_causal: bool = False  # the input may have been padded on one side before it came here
    precision: str = "highest"
    reproducible: bool = False

    @property
    def pads(self) -> list[tuple[int, int]]:
        """The padding as (low, high) for each axis."""
        return list(zip(self.padding[::2], self.padding[1::2], strict=False))

    def with_options(self, algorithm: str, precision: str, reproducible: bool) -> Geometry:
        """This geometry with a model's options, where it has none of its own."""
        return self._replace(
            algorithm=algorithm if self.algorithm == "auto" else self.algorithm,
            precision=precision if self.precision == "highest" else self.precision,
            reproducible=self.reproducible or reproducible,
        )

    def keywords(self) -> dict[str, Any]:
        """The keywords that give `ConvDescriptor` this geometry."""
        return {
            "stride": self.stride,
            "padding": self.pads,
            "dilation": self.dilation,
            "groups": self.groups,
            "transposed": self.transposed,
            "output_padding": self.output_padding,
            "padding_mode": self.padding_mode,
        }

    def output_shape(self, input: Any, weight: Any, bias: Any) -> list[int]:
        """Return the output's shape, and raise on whatever PyTorch's own convolution would refuse."""
        _check_types(input, weight, bias)

        def mistake(problem: str) -> ArgumentError:
            sizes = f"input of size {list(input.shape)} and weight of size {list(weight.shape)}"
            return ArgumentError(f"given groups={self.groups}, {sizes}, expected {problem}")

        if weight.dim() != input.dim():
            raise mistake("the same number of dimensions in both")
        if self.groups < 1 or weight.shape[0] % self.groups:
            raise mistake("groups to be positive and to divide the weight's dimension 0")
        if self.transposed:
            reads, writes = weight.shape[0], weight.shape[1] * self.groups
        else:
            reads, writes = weight.shape[1] * self.groups, weight.shape[0]
        if input.shape[1] != reads:
            raise mistake(f"input to have {reads} channels, but got {input.shape[1]}")
        if bias is not None and bias.shape != (writes,):
            raise mistake(f"bias of size [{writes}], but got {list(bias.shape)}")
        return [input.shape[0], writes, *self.output_sizes(input.shape[2:], weight.shape[2:])]

    def output_sizes(self, sizes: Sequence[int], kernel: Sequence[int]) -> list[int]:
        self._check_numbers(len(sizes))
        return [self._output_size(axis, size, kernel[axis]) for axis, size in enumerate(sizes)]

    def _check_numbers(self, rank: int) -> None:
        for name, least in (("stride", 1), ("dilation", 1), ("padding", 0), ("output_padding", 0)):
            values = getattr(self, name)
            count = 2 * rank if name == "padding" else rank
            if len(values) != count:
                raise ArgumentError(f"{name} must have {count} entries for {rank} spatial axes, but got {values}")
            if any(value < least for value in values):
                raise ArgumentError(f"{name} must be at least {least}, but got {values}")

    def _output_size(self, axis: int, size: int, taps: int) -> int:
        stride, dilation, extra = self.stride[axis], self.dilation[axis], self.output_padding[axis]
        padding = self.padding[2 * axis] + self.padding[2 * axis + 1]
        reach = dilation * (taps - 1) + 1
        if not self.transposed:
            if size + padding < reach:
                raise ArgumentError(
                    f"kernel size can't be greater than actual input size: along spatial axis {axis} the dilated "
                    f"kernel has {reach} elements and the padded input {size + padding}"
                )
            return (size + padding - reach) // stride + 1
        if extra >= max(stride, dilation):
            raise ArgumentError(
                f"output padding must be smaller than either stride or dilation, but got output_padding={extra}, "
                f"stride={stride} and dilation={dilation}"
            )
        result = (size - 1) * stride + reach - padding + extra
        if result < 1:
            raise ArgumentError(f"output size {result} along spatial axis {axis} is too small; use less padding")
        return result


def on_both_sides(padding: Sequence[int]) -> list[int]:
    """Turn one number for each axis into `Geometry.padding`."""
    return [each for each in padding for _ in range(2)]


def layout_word(channels_last: bool) -> str:
    return "channels_last" if channels_last else "channels_first"


def _check_types(input: Any, weight: Any, bias: Any) -> None:
    if input.dtype not in FLOATS:
        raise ArgumentError(f"input has type {input.dtype}; use one of {FLOATS}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and (tensor.dtype, tensor.device) != (input.dtype, input.device):
            raise ArgumentError(
                f"input type ({input.dtype} on {input.device}) and {name} type ({tensor.dtype} on {tensor.device}) "
                "should be the same"
            )
