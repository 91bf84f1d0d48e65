"""The operators in `torch.ops.convplan`.

A convolution and its two gradients are each linear in both operands, so the derivatives of each are the other two.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from convplan.layouts.errors import BindError, DescriptorError
from convplan.oneshot.arguments import make_request
from convplan.oneshot.libraries import library_of, memory_order
from convplan.oneshot.request import REQUESTS, Request
from convplan.torch.geometry import DEVICES, SCHEMA, ArgumentError, Geometry, any_channels_last, layout_word

TENSORS: Any = library_of(torch.Tensor)

_library = torch.library.Library("convplan", "DEF")


def _define(name: str, arguments: str) -> Any:
    _library.define(f"{name}({arguments}, {SCHEMA}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    return getattr(torch.ops.convplan, name).default


conv = _define("conv", "Tensor input, Tensor weight, Tensor? bias")
# The two gradients are told the shape and the memory format of their result.
conv_grad_input = _define("conv_grad_input", "Tensor grad_output, Tensor weight, SymInt[] shape, bool channels_last")
conv_grad_weight = _define("conv_grad_weight", "Tensor input, Tensor grad_output, SymInt[] shape, bool channels_last")


def gradients(dy: Any, x: Any, w: Any, geometry: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, Any, Any]:
    """Those of input, weight and bias that are wanted."""
    return (
        conv_grad_input(dy, w, x.shape, any_channels_last(x, w), *geometry) if wanted[0] else None,
        conv_grad_weight(x, dy, w.shape, any_channels_last(w), *geometry) if wanted[1] else None,
        dy.sum([0, *range(2, dy.dim())]) if wanted[2] else None,
    )


def run_conv(x: Any, w: Any, bias: Any, *geometry: Any) -> Any:
    """`conv`, without the dispatcher."""
    arrays = {"input": x, "filter": w} if bias is None else {"input": x, "filter": w, "bias": bias}
    return _run("fwd", arrays, geometry)


def _run_grad_input(dy: Any, w: Any, shape: Sequence[int], channels_last: bool, *geometry: Any) -> Any:
    return _run("bwd", {"grad_output": dy, "filter": w}, geometry, shape, channels_last)


def _run_grad_weight(x: Any, dy: Any, shape: Sequence[int], channels_last: bool, *geometry: Any) -> Any:
    return _run("upd", {"input": x, "grad_output": dy}, geometry, shape, channels_last)


def _run(pass_name: str, arrays: dict[str, Any], geometry: Sequence[Any], *result: Any) -> Any:
    key = (
        pass_name,
        repr((geometry, result)),
        TENSORS.settings(next(iter(arrays.values()))),
        *map(TENSORS.form, arrays.values()),
    )
    request = REQUESTS.get(key) or REQUESTS.put(key, _request(pass_name, arrays, Geometry(*geometry), *result))
    return request.run(arrays)


def _request(
    pass_name: str, arrays: dict[str, Any], geometry: Geometry, shape: Any = None, channels_last: bool = False
) -> Request:
    if pass_name == "fwd":
        geometry.output_shape(arrays["input"], arrays["filter"], arrays.get("bias"))
        channels_last = any_channels_last(arrays["input"], arrays["filter"])
    layout = {"fwd": "output_layout", "bwd": "input_layout", "upd": "filter_layout"}[pass_name]
    try:
        return make_request(
            TENSORS, pass_name, arrays, geometry.keywords() | {layout: layout_word(channels_last)}, shape
        )
    except (DescriptorError, BindError) as error:
        raise ArgumentError(str(error)) from None


def _fake_conv(x: Any, w: Any, bias: Any, *geometry: Any) -> Any:
    return _fake_result(x, w, Geometry(*geometry).output_shape(x, w, bias), any_channels_last(x, w))


def _fake_result(first: Any, second: Any, shape: Sequence[int], channels_last: bool, *geometry: Any) -> Any:
    return torch.empty_permuted(shape, memory_order(len(shape), channels_last), dtype=first.dtype, device=first.device)


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = inputs[-len(Geometry._fields) :]


def _derive_conv(ctx: Any, dy: Any) -> tuple[Any, ...]:
    x, w = ctx.saved_tensors
    return *gradients(dy, x, w, ctx.geometry, ctx.needs_input_grad), *[None] * len(ctx.geometry)


def _derive_grad_input(ctx: Any, x: Any) -> tuple[Any, ...]:
    (dy, w), wanted = ctx.saved_tensors, ctx.needs_input_grad
    dw = gradients(dy, x, w, ctx.geometry, (False, wanted[1], False))[1]
    return conv(x, w, None, *ctx.geometry) if wanted[0] else None, dw, *[None] * (len(wanted) - 2)


def _derive_grad_weight(ctx: Any, w: Any) -> tuple[Any, ...]:
    (x, dy), wanted = ctx.saved_tensors, ctx.needs_input_grad
    dx = gradients(dy, x, w, ctx.geometry, (wanted[0], False, False))[0]
    return dx, conv(x, w, None, *ctx.geometry) if wanted[1] else None, *[None] * (len(wanted) - 2)


def _autocast(device: str) -> Callable[..., Any]:
    """`torch.library.register_autocast` would fix the type, which is for the caller's context to choose."""

    def run(*arguments: Any) -> Any:
        dtype = torch.get_autocast_dtype(device)
        tensors = [
            each.to(dtype) if each is not None and each.is_floating_point() and each.dtype != torch.float64 else each
            for each in arguments[:3]
        ]
        with torch.autocast(device, enabled=False):
            return conv(*tensors, *arguments[3:])

    return run


def _flop_formula(order: str) -> Callable[..., int]:
    """`order` spells the two operands and the result of an operator: x for input, w for weight, y for output."""

    def count(*arguments: Any, out_shape: Sequence[int]) -> int:
        shapes = dict(zip(order, (*arguments[:2], out_shape), strict=True))
        narrow = shapes["x" if Geometry(*arguments[-len(Geometry._fields) :]).transposed else "y"]
        return 2 * math.prod([narrow[0], *narrow[2:], *shapes["w"]])

    return count


for _op, _real, _fake, _derive, _order in (
    (conv, run_conv, _fake_conv, _derive_conv, "xwy"),
    (conv_grad_input, _run_grad_input, _fake_result, _derive_grad_input, "ywx"),
    (conv_grad_weight, _run_grad_weight, _fake_result, _derive_grad_weight, "xyw"),
):
    register_flop_formula(_op.overloadpacket)(_flop_formula(_order))
    for _device in DEVICES:
        _library.impl(_op, _real, _device.upper())
    torch.library.register_fake(_op, _fake, lib=_library)
    torch.library.register_autograd(_op, _derive, setup_context=_remember, lib=_library)
for _device in DEVICES:
    _library.impl(conv, _autocast(_device), f"Autocast{_device.upper()}")
