"""Decides whether a convolution runs on convplan or on PyTorch, and spells out PyTorch's arguments for `ops.conv`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from convplan.torch import devices, explanation, ops, private
from convplan.torch.algorithm import checked_algorithm, checked_flag, checked_precision
from convplan.torch.eager import shortcuts
from convplan.torch.geometry import FLOATS, ArgumentError, Geometry, on_both_sides

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def convolve(
    rank: int, input: Any, weight: Any, bias: Any, given: Geometry, on_pytorch: Callable[[], Any], module: Any = None
) -> Any:
    """Run a convolution with `rank` spatial axes. `given` has the arguments as PyTorch takes them, still unchecked.

    `on_pytorch` makes the same call without convplan. A `module` is given a shortcut for its next call.
    """
    checked_algorithm(given.algorithm)
    checked_precision(given.precision)
    checked_flag(given.reproducible)
    if not (takes(input, weight, bias) and _has_whole_numbers(given)):
        return on_pytorch()
    try:
        return _on_convplan(rank, input, weight, bias, given, module)
    except ArgumentError as error:
        refusal = error
    # PyTorch has the last word: it accepts a few odd calls that we lack, and some of its errors have special types.
    try:
        return on_pytorch()
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
    raise refusal


def takes(input: Any, weight: Any, bias: Any) -> bool:
    """Whether convplan takes a call. PyTorch keeps other types and devices, empty tensors, transforms and tracing."""
    return (
        _is_plain(input)
        and _is_plain(weight)
        and (bias is None or isinstance(bias, torch.Tensor))
        and input.dtype in FLOATS
        and (input.is_cpu or _takes_device(input.device))
        and not private.is_transforming()
        and not torch.jit.is_tracing()
        and not torch.compiler.is_exporting()
    )


def are_whole(values: Sequence[Any]) -> bool:
    return all(type(value) is int or isinstance(value, np.integer | torch.SymInt) for value in values)


def _takes_device(device: Any) -> bool:
    objection = devices.objection(device)
    if objection and not torch.compiler.is_compiling():
        explanation.note_objection(objection)
    return not objection


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not guard_or_false(tensor.numel() == 0)
    )


def _has_whole_numbers(given: Geometry) -> bool:
    """PyTorch has rules of its own for tensors, floats and bools in the place of a number."""
    numbers = [given.groups, *_listed(given.stride), *_listed(given.dilation)]
    numbers += _listed(given.output_padding)
    if given.transposed or not isinstance(given.padding, str):
        numbers += _listed(given.padding)
    return are_whole(numbers)


def _on_convplan(rank: int, input: Any, weight: Any, bias: Any, given: Geometry, module: Any) -> Any:
    if input.dim() not in (rank + 1, rank + 2) or weight.dim() != rank + 2:
        name = f"conv_transpose{rank}d" if given.transposed else f"conv{rank}d"
        raise ArgumentError(
            f"{name} expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input and {rank + 2}D weight, "
            f"but got input of size {list(input.shape)} and weight of size {list(weight.shape)}"
        )
    geometry = _spelt_out(given, weight.shape[2:])
    if torch.compiler.is_dynamo_compiling():  # Dynamo lets `convolve` catch an error from here, not from the operator
        geometry.output_sizes(input.shape[-rank:], weight.shape[2:])
    run = ops.conv if _needs_dispatcher(input, weight, bias) else ops.run_conv
    if input.dim() == rank + 2:
        result = run(input, weight, bias, *geometry)
        if module is not None and run is ops.run_conv and input.is_cpu:
            shortcuts.remember(module, input, weight, bias, geometry, result)
        return result
    if given.padding_mode != "zeros":  # PyTorch pads an unbatched input into a contiguous one
        input = input.reshape(-1).view(input.shape)
    return run(input.unsqueeze(0), weight, bias, *geometry).squeeze(0)


def _spelt_out(given: Geometry, kernel: Sequence[int]) -> Geometry:
    """Return the geometry with plain numbers for each axis. Under a padding mode, `padding` has them already."""
    rank = len(kernel)
    stride = _per_axis(given.stride, "stride", rank)
    dilation = _per_axis(given.dilation, "dilation", rank)
    if given.padding_mode != "zeros":
        padding = [_plain(each) for each in given.padding]
    elif isinstance(given.padding, str):
        padding = _named_padding(given.padding, kernel, stride, dilation)
    else:
        padding = on_both_sides(_per_axis(given.padding, "padding", rank))
    extra = _per_axis(given.output_padding, "output_padding", rank)
    numbers = stride, padding, dilation, _plain(given.groups), given.transposed, extra
    may_be_causal = given.may_be_causal and not any(padding)
    return Geometry(*numbers, given.padding_mode, given.algorithm, may_be_causal, given.precision, given.reproducible)


def _named_padding(word: str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> list[int]:
    if word not in ("same", "valid"):
        raise ArgumentError(f"invalid padding string {word!r}; give numbers, 'same' or 'valid'")
    if word == "same" and max(stride) > 1:
        raise ArgumentError(f"padding='same' is not supported for strided convolutions; got stride={stride}")
    padding = []
    for taps, step in zip(kernel, dilation, strict=True):
        total = step * (taps - 1) if word == "same" else 0
        padding += [total // 2, total - total // 2]
    return padding


def _per_axis(value: Any, argument: str, rank: int) -> list[int]:
    values = [_plain(each) for each in _listed(value)]
    if len(values) not in (1, rank):
        raise ArgumentError(f"expected {argument} to be a single integer or a list of {rank}, but got {value}")
    return values if len(values) == rank else values * rank


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else (value,)


def _plain(number: Any) -> Any:
    """NumPy's integers become Python's. A symbolic one stays as it is."""
    return operator.index(number) if isinstance(number, np.integer) else number


def _needs_dispatcher(input: Any, weight: Any, bias: Any) -> bool:
    """Plain inference skips the dispatcher, whose two trips back into Python cost a small network several percent."""
    if torch.compiler.is_compiling():
        return True
    if bias is not None and (type(bias) not in _PLAIN or bias.is_neg()):
        return True
    return bool(private.is_observed(input, weight, bias) or input.is_neg() or weight.is_neg())
