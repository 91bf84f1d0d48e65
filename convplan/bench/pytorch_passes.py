"""PyTorch's own three passes of a convolution, to time beside ours."""

from __future__ import annotations

from typing import Any

import torch

from convplan.problem.conv_descriptor import ConvDescriptor


def can_express(desc: ConvDescriptor) -> bool:
    """Whether PyTorch's convolution takes this geometry without a separate step that pads."""
    padding, output_padding = _paddings(desc)
    if not padding:
        return desc.groups == 1 and not desc.transposed
    if len(padding) > 3 or min(padding + output_padding) < 0:
        return False
    if not desc.transposed:
        return not any(output_padding)
    return all(extra < stride for extra, stride in zip(output_padding, desc.stride, strict=True))


class PyTorchPasses:
    """Random tensors for a descriptor, channels-last where PyTorch has that format, and a method for each pass."""

    def __init__(self, desc: ConvDescriptor, device: str, channels_last: bool = True) -> None:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
        memory_format = formats.get(len(desc.input_shape), torch.contiguous_format)

        def random(shape: tuple[int, ...]) -> Any:
            values = torch.randn(shape, dtype=getattr(torch, desc.dtype), device=device)
            return values.contiguous(memory_format=memory_format)

        self.input = random(desc.input_shape)
        self.filter = random(desc.filter_shape)
        self.grad_output = random(desc.output_shape)
        padding, output_padding = _paddings(desc)
        self._geometry = desc.stride, padding, desc.dilation, desc.transposed, output_padding, desc.groups

    def fwd(self) -> Any:
        return torch.convolution(self.input, self.filter, None, *self._geometry)

    def bwd(self) -> Any:
        return self._backward([True, False, False])[0]

    def upd(self) -> Any:
        return self._backward([False, True, False])[1]

    def _backward(self, wanted: list[bool]) -> Any:
        """The gradients of the input, the filter and the bias, as far as they are `wanted`."""
        backward = torch.ops.aten.convolution_backward
        return backward(self.grad_output, self.input, self.filter, None, *self._geometry, wanted)


class PyTorchProducts(PyTorchPasses):
    """The passes of a fully connected layer, as matrix products."""

    def fwd(self) -> Any:
        return self.input @ self.filter.T

    def bwd(self) -> Any:
        return self.grad_output @ self.filter

    def upd(self) -> Any:
        return self.grad_output.T @ self.input


def _paddings(desc: ConvDescriptor) -> tuple[list[int], list[int]]:
    """PyTorch pads both sides alike, which a transposed layer can make up for with its output padding."""
    padding = [low for low, _ in desc.padding]
    output_padding = [extra + low - high for extra, (low, high) in zip(desc.output_padding, desc.padding, strict=True)]
    return padding, output_padding
