"""Drop-in replacements for the convolutions of `torch.nn.functional`.

Each is written out: `torch.compile` would take a rank that is kept in a closure for a dynamic size.
"""

from __future__ import annotations

from typing import Any

import torch

from convplan.torch.eager.calls import Arguments, convolve


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    algorithm: str = "auto",
) -> Any:
    """`torch.nn.functional.conv1d`, on convplan. `algorithm` is as for `create_layer`."""
    return _ordinary(torch.conv1d, 1, algorithm, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    algorithm: str = "auto",
) -> Any:
    """`torch.nn.functional.conv2d`, on convplan. `algorithm` is as for `create_layer`."""
    return _ordinary(torch.conv2d, 2, algorithm, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    algorithm: str = "auto",
) -> Any:
    """`torch.nn.functional.conv3d`, on convplan. `algorithm` is as for `create_layer`."""
    return _ordinary(torch.conv3d, 3, algorithm, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    algorithm: str = "auto",
) -> Any:
    """`torch.nn.functional.conv_transpose1d`, on convplan. `algorithm` is as for `create_layer`."""
    numbers = stride, padding, output_padding, groups, dilation
    return _transposed(torch.conv_transpose1d, 1, algorithm, input, weight, bias, *numbers)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    algorithm: str = "auto",
) -> Any:
    """`torch.nn.functional.conv_transpose2d`, on convplan. `algorithm` is as for `create_layer`."""
    numbers = stride, padding, output_padding, groups, dilation
    return _transposed(torch.conv_transpose2d, 2, algorithm, input, weight, bias, *numbers)


def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    algorithm: str = "auto",
) -> Any:
    """`torch.nn.functional.conv_transpose3d`, on convplan. `algorithm` is as for `create_layer`."""
    numbers = stride, padding, output_padding, groups, dilation
    return _transposed(torch.conv_transpose3d, 3, algorithm, input, weight, bias, *numbers)


def _ordinary(theirs: Any, rank: int, algorithm: str, input: Any, weight: Any, bias: Any, *numbers: Any) -> Any:
    stride, padding, dilation, groups = numbers
    arguments = Arguments(rank, stride, padding, dilation, groups, algorithm)
    return convolve(input, weight, bias, arguments, lambda: theirs(input, weight, bias, *numbers))


def _transposed(theirs: Any, rank: int, algorithm: str, input: Any, weight: Any, bias: Any, *numbers: Any) -> Any:
    stride, padding, extra, groups, dilation = numbers
    arguments = Arguments(rank, stride, padding, dilation, groups, algorithm, transposed=True, output_padding=extra)
    return convolve(input, weight, bias, arguments, lambda: theirs(input, weight, bias, *numbers))
