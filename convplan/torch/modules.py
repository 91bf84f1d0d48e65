"""Drop-in subclasses of PyTorch's convolution modules. They hold no state of their own, and so no stale weights."""

# mypy: allow-subclassing-any
from __future__ import annotations

from typing import Any

from torch import nn

from convplan.layouts.errors import UnsupportedError
from convplan.torch.functional import convolve, takes


class _Module:
    def _get_name(self) -> str:
        return f"convplan.{type(self).__name__}"

    def __prepare_scriptable__(self) -> None:
        raise UnsupportedError("TorchScript cannot compile convplan's modules; script the model without converting it")


class _Ordinary(_Module, nn.modules.conv._ConvNd):
    def _conv_forward(self, input: Any, weight: Any, bias: Any) -> Any:
        if not takes(input, weight):
            return super()._conv_forward(input, weight, bias)
        geometry = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return convolve(len(self.kernel_size), input, weight, bias, *geometry)


class _Transposed(_Module, nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Any, output_size: list[int] | None = None) -> Any:
        weight, rank = self.weight, len(self.kernel_size)
        if self.padding_mode != "zeros" or not takes(input, weight):
            return super().forward(input, output_size)
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        return convolve(
            rank, input, weight, self.bias, self.stride, self.padding, self.dilation, self.groups, "zeros", extra
        )


class Conv1d(_Ordinary, nn.Conv1d):
    """`torch.nn.Conv1d`, on convplan."""


class Conv2d(_Ordinary, nn.Conv2d):
    """`torch.nn.Conv2d`, on convplan."""


class Conv3d(_Ordinary, nn.Conv3d):
    """`torch.nn.Conv3d`, on convplan."""


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, on convplan."""


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, on convplan."""


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, on convplan."""


REPLACEMENTS = {
    getattr(nn, ours.__name__): ours
    for ours in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}
for _ours in REPLACEMENTS.values():
    _ours.__module__ = "convplan.torch"  # pickles name the public place
