"""Decides whether a convolution runs on convplan or on PyTorch, and spells out PyTorch's arguments for `ops.conv`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from convplan.torch import ops, private
from convplan.torch.algorithm import checked_algorithm
from convplan.torch.eager import shortcuts
from convplan.torch.geometry import FLOATS, ArgumentError, Geometry, on_both_sides

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Arguments(NamedTuple):
    """As a caller of PyTorch's functions gave them, unchecked."""

    rank: int
    stride: Any
    padding: Any  # with a padding mode, `Geometry.padding`
    dilation: Any
    groups: Any
    algorithm: str
    transposed: bool = False
    output_padding: Any = 0
    padding_mode: str = "zeros"
    may_be_causal: bool = False


def convolve(
    input: Any, weight: Any, bias: Any, arguments: Arguments, on_pytorch: Callable[[], Any], module: Any = None
) -> Any:
    """`on_pytorch` makes the same call without convplan. A `module` is given a shortcut for its next call."""
    checked_algorithm(arguments.algorithm)
    if not (takes(input, weight, bias) and _has_whole_numbers(arguments)):
        return on_pytorch()
    try:
        return _on_convplan(input, weight, bias, arguments, module)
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
    """PyTorch keeps other types and devices, empty tensors, its transforms and whatever traces a model."""
    return (
        _is_plain(input)
        and _is_plain(weight)
        and (bias is None or isinstance(bias, torch.Tensor))
        and input.dtype in FLOATS
        and (input.is_cpu or input.is_cuda)
        and not private.is_transforming()
        and not torch.jit.is_tracing()
        and not torch.compiler.is_exporting()
    )


def are_whole(values: Sequence[Any]) -> bool:
    return all(type(value) is int or isinstance(value, np.integer | torch.SymInt) for value in values)


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not guard_or_false(tensor.numel() == 0)
    )


def _has_whole_numbers(arguments: Arguments) -> bool:
    """PyTorch has rules of its own for tensors, floats and bools in the place of a number."""
    numbers = [arguments.groups, *_listed(arguments.stride), *_listed(arguments.dilation)]
    numbers += _listed(arguments.output_padding)
    if arguments.transposed or not isinstance(arguments.padding, str):
        numbers += _listed(arguments.padding)
    return are_whole(numbers)


def _on_convplan(input: Any, weight: Any, bias: Any, arguments: Arguments, module: Any) -> Any:
    rank = arguments.rank
    if input.dim() not in (rank + 1, rank + 2) or weight.dim() != rank + 2:
        name = f"conv_transpose{rank}d" if arguments.transposed else f"conv{rank}d"
        raise ArgumentError(
            f"{name} expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input and {rank + 2}D weight, "
            f"but got input of size {list(input.shape)} and weight of size {list(weight.shape)}"
        )
    geometry = _geometry(arguments, weight.shape[2:])
    if torch.compiler.is_dynamo_compiling():  # it lets `convolve` catch a refusal from here, but not from the operator
        geometry.output_sizes(input.shape[-rank:], weight.shape[2:])
    run = ops.conv if _needs_dispatcher(input, weight, bias) else ops.run_conv
    if input.dim() == rank + 2:
        result = run(input, weight, bias, *geometry)
        if module is not None and run is ops.run_conv and input.is_cpu:
            shortcuts.remember(module, input, weight, bias, geometry, result)
        return result
    if arguments.padding_mode != "zeros":  # PyTorch pads an unbatched input into a contiguous one
        input = input.reshape(-1).view(input.shape)
    return run(input.unsqueeze(0), weight, bias, *geometry).squeeze(0)


def _geometry(arguments: Arguments, kernel: Sequence[int]) -> Geometry:
    rank = arguments.rank
    stride = _per_axis(arguments.stride, "stride", rank)
    dilation = _per_axis(arguments.dilation, "dilation", rank)
    if arguments.padding_mode != "zeros":
        padding = [_plain(each) for each in arguments.padding]
    elif isinstance(arguments.padding, str):
        padding = _named_padding(arguments.padding, kernel, stride, dilation)
    else:
        padding = on_both_sides(_per_axis(arguments.padding, "padding", rank))
    return Geometry(
        stride,
        padding,
        dilation,
        _plain(arguments.groups),
        arguments.transposed,
        _per_axis(arguments.output_padding, "output_padding", rank),
        arguments.padding_mode,
        arguments.algorithm,
        arguments.may_be_causal and not any(padding),
    )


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
    """Its two trips back into Python cost a small network several percent, and plain inference needs neither."""
    if torch.compiler.is_compiling():
        return True
    if bias is not None and (type(bias) not in _PLAIN or bias.is_neg()):
        return True
    return bool(private.is_observed(input, weight, bias) or input.is_neg() or weight.is_neg())
