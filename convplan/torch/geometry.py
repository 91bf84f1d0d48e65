"""The arguments that the three operators share, and PyTorch's rules for them. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._prims_common import suggest_memory_format

from convplan.layouts.errors import DescriptorError

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
DEVICES = ("cpu", "cuda")
SCHEMA = (
    "int[] stride, SymInt[] padding, int[] dilation, int groups, bool transposed, SymInt[] output_padding, "
    "str padding_mode"
)


class ArgumentError(DescriptorError, RuntimeError):
    """Code that was written for PyTorch catches RuntimeError."""


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]  # low and high for the first axis, then for the next
    dilation: Sequence[int]
    groups: int
    transposed: bool
    output_padding: Sequence[int]
    padding_mode: str

    def keywords(self) -> dict[str, Any]:
        """For `ConvDescriptor`."""
        return self._asdict() | {"padding": list(zip(self.padding[::2], self.padding[1::2], strict=False))}

    def output_shape(self, input: Any, weight: Any, bias: Any) -> list[int]:
        """Raises on whatever PyTorch's own convolution would refuse."""
        rank, groups = input.dim() - 2, self.groups
        given = f"input of size {list(input.shape)} and weight of size {list(weight.shape)}"
        lists = (self.stride, self.dilation, self.output_padding, self.padding[::2], self.padding[1::2])
        _require(weight.dim() == input.dim(), f"{given} must have the same number of dimensions")
        _require(all(len(each) == rank for each in lists), f"{self} must have entries for {rank} spatial axes")
        _require(input.dtype in FLOATS, f"input has type {input.dtype}; use one of {FLOATS}")
        for name, tensor in (("weight", weight), ("bias", input if bias is None else bias)):
            _require(
                (tensor.dtype, tensor.device) == (input.dtype, input.device),
                f"input type ({input.dtype} on {input.device}) and {name} type ({tensor.dtype} on {tensor.device}) "
                "should be the same",
            )
        for name, least in (("stride", 1), ("dilation", 1), ("padding", 0), ("output_padding", 0)):
            values = getattr(self, name)
            _require(all(value >= least for value in values), f"{name} must be at least {least}, but got {values}")
        _require(
            groups > 0 and weight.shape[0] % groups == 0, f"groups={groups} must divide weight.shape[0]; got {given}"
        )
        sides = weight.shape[0], weight.shape[1] * groups
        reads, writes = sides if self.transposed else sides[::-1]
        _require(
            input.shape[1] == reads,
            f"given groups={groups}, {given}, expected input to have {reads} channels, but got {input.shape[1]}",
        )
        if bias is not None:
            _require(
                bias.shape == (writes,), f"given {given}, expected bias of size [{writes}], but got {list(bias.shape)}"
            )
        sizes = [self._output_size(axis, input.shape[2 + axis], weight.shape[2 + axis]) for axis in range(rank)]
        return [input.shape[0], writes, *sizes]

    def _output_size(self, axis: int, size: int, taps: int) -> int:
        stride, dilation, extra = self.stride[axis], self.dilation[axis], self.output_padding[axis]
        padding, reach = self.padding[2 * axis] + self.padding[2 * axis + 1], dilation * (taps - 1) + 1
        if not self.transposed:
            _require(
                size + padding >= reach,
                f"kernel size can't be greater than actual input size: along spatial axis {axis} the dilated kernel "
                f"has {reach} elements and the padded input {size + padding}",
            )
            return (size + padding - reach) // stride + 1
        _require(
            extra < max(stride, dilation),
            f"output padding must be smaller than either stride or dilation, but got output_padding={extra}, "
            f"stride={stride} and dilation={dilation}",
        )
        result = (size - 1) * stride + reach - padding + extra
        _require(result > 0, f"output size {result} along spatial axis {axis} is too small; use less padding")
        return result


def any_channels_last(*tensors: Any) -> bool:
    """PyTorch makes a convolution's result channels-last if either operand is."""
    return any(suggest_memory_format(tensor) != torch.contiguous_format for tensor in tensors)


def layout_word(channels_last: bool) -> str:
    return "channels_last" if channels_last else "channels_first"


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ArgumentError(problem)
