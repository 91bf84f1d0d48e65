"""One-shot convolutions: arrays in, an array of the same library out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convplan.layouts.checks import flag
from convplan.layouts.errors import DescriptorError
from convplan.oneshot.arguments import compute

__all__ = ["conv", "conv_grad_filter", "conv_grad_input", "conv_transpose"]


def conv(x: Any, w: Any, bias: Any = None, **keywords: Any) -> Any:
    """Convolve `x` (N, C, *spatial) with `w` (K, C/groups, *kernel). Keywords are those of `ConvDescriptor`."""
    values = {"input": x, "filter": w}
    if bias is not None:
        values["bias"] = bias
    return compute("fwd", values, keywords)


def conv_transpose(x: Any, w: Any, bias: Any = None, **keywords: Any) -> Any:
    """The transposed convolution of `x` (N, C, *spatial) with `w` (C, K/groups, *kernel)."""
    if not flag(keywords.setdefault("transposed", True), "transposed"):
        raise DescriptorError("conv_transpose was given transposed=False; call conv instead")
    return conv(x, w, bias, **keywords)


def conv_grad_input(input_shape: Sequence[int], w: Any, grad_output: Any, **keywords: Any) -> Any:
    """The gradient of `conv` with respect to its input."""
    return compute("bwd", {"grad_output": grad_output, "filter": w}, keywords, input_shape)


def conv_grad_filter(x: Any, filter_shape: Sequence[int], grad_output: Any, **keywords: Any) -> Any:
    """The gradient of `conv` with respect to its filter."""
    return compute("upd", {"input": x, "grad_output": grad_output}, keywords, filter_shape)
