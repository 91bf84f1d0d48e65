"""The operators in `torch.ops.convplan`.

A convolution and its two gradients are each linear in both operands, so the derivatives of each are the other two.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from convplan.layouts.errors import BindError, DescriptorError
from convplan.memory.strides import memory_order
from convplan.oneshot import cache
from convplan.oneshot.arguments import check_call
from convplan.oneshot.checked_call import CheckedCall
from convplan.oneshot.libraries import library_of
from convplan.torch import private
from convplan.torch.algorithm import checked_algorithm, resolve
from convplan.torch.formats import result_formats
from convplan.torch.geometry import DEVICES, SCHEMA, ArgumentError, Geometry, layout_word

TENSORS: Any = library_of(torch.Tensor)
_RESULT_LAYOUTS = {"fwd": "output_layout", "bwd": "input_layout", "upd": "filter_layout"}

_library = torch.library.Library("convplan", "DEF")


def _define(name: str, arguments: str) -> Any:
    _library.define(f"{name}({arguments}, {SCHEMA}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    return getattr(torch.ops.convplan, name).default


conv = _define("conv", "Tensor input, Tensor weight, Tensor? bias")
# The two gradients are told the shape and the memory format of their result.
conv_grad_input = _define("conv_grad_input", "Tensor grad_output, Tensor weight, SymInt[] shape, bool channels_last")
conv_grad_weight = _define("conv_grad_weight", "Tensor input, Tensor grad_output, SymInt[] shape, bool channels_last")
GEOMETRY_STARTS = {conv: 3, conv_grad_input: 4, conv_grad_weight: 4}  # where the `Geometry` arguments begin


def gradients(dy: Any, x: Any, w: Any, geometry: Geometry, wanted: Sequence[bool]) -> tuple[Any, Any, Any]:
    """Return the gradients of the input, weight and bias, with None for any that is not `wanted`."""
    last = result_formats(x, w, dy.shape, geometry)
    return (
        conv_grad_input(dy, w, x.shape, last.grad_input, *geometry) if wanted[0] else None,
        conv_grad_weight(x, dy, w.shape, last.grad_weight, *geometry) if wanted[1] else None,
        dy.sum([0, *range(2, dy.dim())]) if wanted[2] else None,
    )


def run_conv(x: Any, w: Any, bias: Any, *geometry: Any) -> Any:
    """Run `conv` directly, without PyTorch's dispatcher."""
    return _run("fwd", _forward_arrays(x, w, bias), Geometry(*geometry))


def settled_layers(x: Any, w: Any, bias: Any, geometry: Geometry) -> cache.Layers | None:
    """The layers that `run_conv` will keep using for tensors like these, if it has settled on some."""
    return _call_for("fwd", _forward_arrays(x, w, bias), geometry).settled_layers()


def _forward_arrays(x: Any, w: Any, bias: Any) -> dict[str, Any]:
    return {"input": x, "filter": w} if bias is None else {"input": x, "filter": w, "bias": bias}


def _run_grad_input(dy: Any, w: Any, shape: Sequence[int], channels_last: bool, *geometry: Any) -> Any:
    return _run("bwd", {"grad_output": dy, "filter": w}, Geometry(*geometry), shape, channels_last)


def _run_grad_weight(x: Any, dy: Any, shape: Sequence[int], channels_last: bool, *geometry: Any) -> Any:
    return _run("upd", {"input": x, "grad_output": dy}, Geometry(*geometry), shape, channels_last)


def _run(pass_name: str, arrays: dict[str, Any], geometry: Geometry, *result: Any) -> Any:
    return _call_for(pass_name, arrays, geometry, *result).run(arrays)


def _call_for(pass_name: str, arrays: dict[str, Any], geometry: Geometry, *result: Any) -> CheckedCall:
    key = (
        pass_name,
        repr((*geometry, result)),
        TENSORS.settings(next(iter(arrays.values()))),
        private.backend_switches(),
        *map(TENSORS.form, arrays.values()),
    )
    slot = cache.call_slot(key)
    if slot.value is None:
        slot.value = _checked_call(pass_name, arrays, geometry, *result)
    call: CheckedCall = slot.value
    return call


def _checked_call(
    pass_name: str, arrays: dict[str, Any], geometry: Geometry, shape: Any = None, channels_last: bool = False
) -> CheckedCall:
    if pass_name == "fwd":
        channels_last = _output_form(arrays["input"], arrays["filter"], arrays.get("bias"), geometry)[1]
    keywords = geometry.keywords() | {_RESULT_LAYOUTS[pass_name]: layout_word(channels_last)}
    keywords |= {"precision": geometry.precision, "reproducible": geometry.reproducible}

    def checked(algorithm: str) -> CheckedCall:
        return check_call(TENSORS, pass_name, arrays, keywords | {"algorithm": algorithm}, shape)

    try:
        call = checked(checked_algorithm(geometry.algorithm))
        algorithm = resolve(geometry, call.desc.filter_shape[2:])
        return call if algorithm == geometry.algorithm else checked(algorithm)
    except (DescriptorError, BindError) as error:
        raise ArgumentError(str(error)) from None


def _output_form(x: Any, w: Any, bias: Any, geometry: Geometry) -> tuple[list[int], bool]:
    """The output's shape, and whether it is channels-last."""
    shape = geometry.output_shape(x, w, bias)
    return shape, result_formats(x, w, shape, geometry).output


def fake_conv(x: Any, w: Any, bias: Any, *geometry: Any) -> Any:
    return _fake_result(x, w, *_output_form(x, w, bias, Geometry(*geometry)))


def _fake_result(first: Any, second: Any, shape: Sequence[int], channels_last: bool, *geometry: Any) -> Any:
    return torch.empty_permuted(shape, memory_order(len(shape), channels_last), dtype=first.dtype, device=first.device)


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.set_materialize_grads(False)  # as with PyTorch's own operators, no gradient in gives none out
    ctx.geometry = Geometry(*inputs[-len(Geometry._fields) :])  # PyTorch has filled in the defaults


def _derive_conv(ctx: Any, dy: Any) -> tuple[Any, ...]:
    x, w = ctx.saved_tensors
    return gradients(dy, x, w, ctx.geometry, ctx.needs_input_grad)


def _derive_grad_input(ctx: Any, x: Any) -> tuple[Any, ...]:
    dy, w = ctx.saved_tensors
    wants_dy, wants_w = ctx.needs_input_grad[:2]
    _, for_w, _ = gradients(dy, x, w, ctx.geometry, (False, wants_w, False))
    for_dy = conv(x, w, None, *ctx.geometry) if wants_dy else None
    return for_dy, for_w


def _derive_grad_weight(ctx: Any, w: Any) -> tuple[Any, ...]:
    x, dy = ctx.saved_tensors
    wants_x, wants_dy = ctx.needs_input_grad[:2]
    for_x, _, _ = gradients(dy, x, w, ctx.geometry, (wants_x, False, False))
    for_dy = conv(x, w, None, *ctx.geometry) if wants_dy else None
    return for_x, for_dy


def _backward(derive: Callable[..., Any], ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """`derive` gives the gradients of an operator's tensors, which come first. Its other arguments get None."""
    first = () if gradient is None else derive(ctx, gradient)
    return first + tuple(None for _ in ctx.needs_input_grad[len(first) :])


def _autocast(device: str) -> Callable[..., Any]:
    """The autocast rule. `torch.library.register_autocast` would fix the type, which the caller's context chooses."""

    def cast(tensor: Any) -> Any:
        if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
            return tensor
        return tensor.to(torch.get_autocast_dtype(device))

    def run(x: Any, w: Any, bias: Any, *geometry: Any) -> Any:
        x, w, bias = cast(x), cast(w), cast(bias)
        with torch.autocast(device, enabled=False):
            return conv(x, w, bias, *geometry)

    return run


def _flop_formula(operator: Any, order: str) -> Callable[..., int]:
    """`order` spells the two operands and the result of `operator`: x for input, w for weight, y for output."""

    def count(*arguments: Any, out_shape: Sequence[int]) -> int:
        shapes = dict(zip(order, (*arguments[:2], out_shape), strict=True))
        narrow = shapes["x" if Geometry(*arguments[GEOMETRY_STARTS[operator] :]).transposed else "y"]
        return 2 * math.prod([narrow[0], *narrow[2:], *shapes["w"]])

    return count


for _op, _real, _fake, _derive, _order in (
    (conv, run_conv, fake_conv, _derive_conv, "xwy"),
    (conv_grad_input, _run_grad_input, _fake_result, _derive_grad_input, "ywx"),
    (conv_grad_weight, _run_grad_weight, _fake_result, _derive_grad_weight, "xyw"),
):
    register_flop_formula(_op.overloadpacket)(_flop_formula(_op, _order))
    for _device in DEVICES:
        _library.impl(_op, _real, _device.upper())
    torch.library.register_fake(_op, _fake, lib=_library)
    torch.library.register_autograd(_op, partial(_backward, _derive), setup_context=_remember, lib=_library)
for _device in DEVICES:
    _library.impl(conv, _autocast(_device), f"Autocast{_device.upper()}")
