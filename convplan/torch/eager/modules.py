"""Drop-in subclasses of PyTorch's convolution modules.

On every call they read the same parameters and attributes as PyTorch's `forward`.
"""

# mypy: allow-subclassing-any
from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from convplan.layouts.errors import UnsupportedError
from convplan.torch.algorithm import checked_algorithm, checked_flag, checked_precision
from convplan.torch.eager import shortcuts
from convplan.torch.eager.calls import are_whole, convolve, takes
from convplan.torch.geometry import Geometry

_PADDING_MODES = ("reflect", "replicate", "circular")


@functools.cache
def allow_quantisation() -> None:
    """Runs when one of our modules is made, converted or loaded, so a bare import leaves PyTorch's tables alone."""
    from convplan.torch.eager import quantisation  # which imports this file

    quantisation.register()


class _ConvModule(nn.Module):
    # The defaults, also for a module that was pickled without them.
    algorithm, precision, reproducible = "auto", "highest", False
    _spatial_axes: int
    _may_pad_before = False  # whether a subclass's own code runs before the convolution

    def __init__(self, algorithm: str, precision: str, reproducible: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.algorithm, self.precision = checked_algorithm(algorithm), checked_precision(precision)
        self.reproducible = checked_flag(reproducible)
        allow_quantisation()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        allow_quantisation()

    def _get_name(self) -> str:
        return f"convplan.{type(self).__name__}"

    def __prepare_scriptable__(self) -> None:
        raise UnsupportedError("TorchScript cannot compile convplan's modules; call convplan.torch.revert(model) first")


class _Ordinary(_ConvModule):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
        precision: str = "highest",
        reproducible: bool = False,
    ) -> None:
        numbers = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(algorithm, precision, reproducible, *numbers, bias, padding_mode, device, dtype)

    def _conv_forward(self, input: Any, weight: Any, bias: Any) -> Any:
        if not is_compiling() and (result := shortcuts.take(self, input, weight, bias)) is not None:
            return result
        theirs = super()._conv_forward
        if not takes(input, weight, bias):
            return theirs(input, weight, bias)
        padded = input
        mode = self.padding_mode
        may_be_causal = self._may_pad_before
        if mode == "zeros":
            padding = self.padding
        elif mode in _PADDING_MODES and self._widens_every_axis():
            padding = _first_axis_first(self._reversed_padding_repeated_twice)
        else:  # the attributes were edited into a padding that only `F.pad` has
            padded = nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=mode)
            padding = 0
            mode = "zeros"
            may_be_causal = True
        numbers = self.stride, padding, self.dilation, self.groups
        given = Geometry(
            *numbers,
            padding_mode=mode,
            algorithm=self.algorithm,
            may_be_causal=may_be_causal,
            precision=self.precision,
            reproducible=self.reproducible,
        )
        return convolve(self._spatial_axes, padded, weight, bias, given, lambda: theirs(input, weight, bias), self)

    def _widens_every_axis(self) -> bool:
        pads = self._reversed_padding_repeated_twice
        if not isinstance(pads, tuple | list) or len(pads) != 2 * self._spatial_axes:
            return False
        return are_whole(pads) and min(pads) >= 0


class _Transposed(_ConvModule):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
        precision: str = "highest",
        reproducible: bool = False,
    ) -> None:
        numbers = in_channels, out_channels, kernel_size, stride, padding, output_padding, groups
        super().__init__(algorithm, precision, reproducible, *numbers, bias, dilation, padding_mode, device, dtype)

    def forward(self, input: Any, output_size: list[int] | None = None) -> Any:
        if self.padding_mode != "zeros" or not isinstance(self.padding, tuple):
            return super().forward(input, output_size)  # which refuses them
        weight, bias, rank = self.weight, self.bias, self._spatial_axes
        is_usual = output_size is None and not is_compiling()
        if is_usual and (result := shortcuts.take(self, input, weight, bias)) is not None:
            return result
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        given = Geometry(
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            True,
            extra,
            "zeros",
            self.algorithm,
            precision=self.precision,
            reproducible=self.reproducible,
        )
        theirs = getattr(nn.functional, f"conv_transpose{rank}d")
        numbers = self.stride, self.padding, extra, self.groups, self.dilation
        owner = self if is_usual else None
        return convolve(rank, input, weight, bias, given, lambda: theirs(input, weight, bias, *numbers), owner)


def _first_axis_first(pads: Sequence[int]) -> list[int]:
    """Reorder pads from `F.pad`'s order, which has low and high for the last axis first."""
    padding: list[int] = []
    for place in reversed(range(0, len(pads), 2)):
        padding += pads[place : place + 2]
    return padding


class Conv1d(_Ordinary, nn.Conv1d):
    """`torch.nn.Conv1d`, on convplan."""

    _spatial_axes = 1


class Conv2d(_Ordinary, nn.Conv2d):
    """`torch.nn.Conv2d`, on convplan."""

    _spatial_axes = 2


class Conv3d(_Ordinary, nn.Conv3d):
    """`torch.nn.Conv3d`, on convplan."""

    _spatial_axes = 3


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, on convplan."""

    _spatial_axes = 1


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, on convplan."""

    _spatial_axes = 2


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, on convplan."""

    _spatial_axes = 3


REPLACEMENTS: dict[type, type] = {
    nn.Conv1d: Conv1d,
    nn.Conv2d: Conv2d,
    nn.Conv3d: Conv3d,
    nn.ConvTranspose1d: ConvTranspose1d,
    nn.ConvTranspose2d: ConvTranspose2d,
    nn.ConvTranspose3d: ConvTranspose3d,
}
for _ours in REPLACEMENTS.values():
    _ours.__module__ = "convplan.torch"  # pickles name the public place
