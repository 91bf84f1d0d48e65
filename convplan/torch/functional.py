"""Drop-in replacements for the convolutions of `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from convplan.torch import ops
from convplan.torch.geometry import FLOATS, ArgumentError

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def takes(input: Any, weight: Any) -> bool:
    """Whether a call is ours. PyTorch keeps other types and devices, its transforms and whatever traces a model."""
    return (
        type(input) in _PLAIN
        and type(weight) in _PLAIN
        and input.dtype in FLOATS
        and (input.is_cpu or input.is_cuda)
        and input.layout == torch.strided
        and not input.is_nested
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and not torch.jit.is_tracing()
    )


def convolve(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    padding_mode: str = "zeros",
    output_padding: Any = None,
) -> Any:
    """Spell out PyTorch's arguments for `ops.conv`. It is transposed if `output_padding` is given."""
    transposed = output_padding is not None
    if input.dim() not in (rank + 1, rank + 2) or weight.dim() != rank + 2:
        raise ArgumentError(
            f"conv{'_transpose' * transposed}{rank}d expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input "
            f"and {rank + 2}D weight, but got input of size {list(input.shape)} and weight of size {list(weight.shape)}"
        )
    stride, dilation = _per_axis(stride, "stride", rank), _per_axis(dilation, "dilation", rank)
    if not isinstance(padding, str):
        pads = [each for each in _per_axis(padding, "padding", rank) for _ in "lh"]
    elif transposed or padding not in ("same", "valid"):
        raise ArgumentError(f"invalid padding string {padding!r}; give numbers, or 'same' or 'valid' if not transposed")
    elif padding == "same" and max(stride) > 1:
        raise ArgumentError(f"padding='same' is not supported for strided convolutions; got stride={stride}")
    else:
        totals = [
            step * (taps - 1) * (padding == "same") for step, taps in zip(dilation, weight.shape[2:], strict=True)
        ]
        pads = [each for total in totals for each in (total // 2, total - total // 2)]
    extra = _per_axis(output_padding if transposed else 0, "output_padding", rank)
    geometry = stride, pads, dilation, groups, transposed, extra, padding_mode
    run = ops.conv if _needs_dispatcher(input, weight, bias) else ops.run_conv
    if input.dim() == rank + 2:
        return run(input, weight, bias, *geometry)
    return run(input.unsqueeze(0), weight, bias, *geometry).squeeze(0)


def _needs_dispatcher(input: Any, weight: Any, bias: Any) -> bool:
    """Its two trips back into Python cost a small network several percent, and plain inference needs neither."""
    if torch.compiler.is_compiling() or (bias is not None and type(bias) not in _PLAIN):
        return True
    return bool(
        (torch.is_grad_enabled() and torch._C._any_requires_grad(input, weight, bias))
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._autograd._profiler_enabled()
        or input.is_neg()
        or weight.is_neg()
        or (bias is not None and bias.is_neg())
    )


def _per_axis(value: Any, argument: str, rank: int) -> Any:
    values = value if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank):
        raise ArgumentError(f"expected {argument} to be a single integer or a list of {rank}, but got {value}")
    return values if len(values) == rank else values * rank


def _ordinary(rank: int, original: Any) -> Callable[..., Any]:
    def conv(
        input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Any:
        if not takes(input, weight):
            return original(input, weight, bias, stride, padding, dilation, groups)
        return convolve(rank, input, weight, bias, stride, padding, dilation, groups)

    return _named_after(conv, original)


def _transposed(rank: int, original: Any) -> Callable[..., Any]:
    def conv(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        if not takes(input, weight):
            return original(input, weight, bias, stride, padding, output_padding, groups, dilation)
        return convolve(rank, input, weight, bias, stride, padding, dilation, groups, output_padding=output_padding)

    return _named_after(conv, original)


def _named_after(function: Callable[..., Any], original: Any) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = original.__name__
    function.__doc__ = f"`torch.nn.functional.{original.__name__}`, on convplan."
    return function


conv1d, conv2d, conv3d = _ordinary(1, torch.conv1d), _ordinary(2, torch.conv2d), _ordinary(3, torch.conv3d)
conv_transpose1d = _transposed(1, torch.conv_transpose1d)
conv_transpose2d = _transposed(2, torch.conv_transpose2d)
conv_transpose3d = _transposed(3, torch.conv_transpose3d)
