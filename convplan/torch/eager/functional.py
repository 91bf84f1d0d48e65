"""Drop-in replacements for the convolutions of `torch.nn.functional`.

Each function reads its rank from its name: `torch.compile` would take an integer in a closure for a dynamic size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from convplan.torch.eager.calls import convolve
from convplan.torch.geometry import Geometry

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


def _ordinary(name: str) -> Callable[..., Any]:
    theirs = getattr(torch, name)

    def conv(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        algorithm: str = "auto",
        precision: str = "highest",
        reproducible: bool = False,
    ) -> Any:
        given = Geometry(
            stride, padding, dilation, groups, algorithm=algorithm, precision=precision, reproducible=reproducible
        )
        numbers = stride, padding, dilation, groups
        return convolve(int(name[-2]), input, weight, bias, given, lambda: theirs(input, weight, bias, *numbers))

    return _named(conv, name)


def _transposed(name: str) -> Callable[..., Any]:
    theirs = getattr(torch, name)

    def conv_transpose(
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
        precision: str = "highest",
        reproducible: bool = False,
    ) -> Any:
        given = Geometry(
            stride,
            padding,
            dilation,
            groups,
            True,
            output_padding,
            algorithm=algorithm,
            precision=precision,
            reproducible=reproducible,
        )
        numbers = stride, padding, output_padding, groups, dilation
        return convolve(int(name[-2]), input, weight, bias, given, lambda: theirs(input, weight, bias, *numbers))

    return _named(conv_transpose, name)


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`torch.nn.functional.{name}`, on convplan. Its keywords are as for `create_layer`."
    function.__code__ = function.__code__.replace(co_name=name)  # Dynamo caches what it compiles by code object
    return function


conv1d, conv2d, conv3d = map(_ordinary, NAMES[:3])
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, NAMES[3:])
