"""ATen's operators as nodes of a `Graph`. Each function takes its operator's arguments, with values for tensors."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from convplan.codegen.ir.sizes import is_sure, larger, smaller, varies
from convplan.layouts.errors import UnsupportedError
from convplan.network.building.graph import Graph, Value
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.companions.norm import NormDescriptor
from convplan.problem.companions.pool import PoolDescriptor
from convplan.problem.companions.resize import ResizeDescriptor
from convplan.problem.companions.softmax import SoftmaxDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.torch import ops, private
from convplan.torch.algorithm import resolve
from convplan.torch.compile.symbolic import is_number
from convplan.torch.geometry import Geometry

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])
internal = private.INTERNAL_OPERATORS

# Each returns a value or, as its operator does, a list. None stands for a result that convplan does not make.
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


class Site:
    """One node of PyTorch's graph, while it is added to ours."""

    def __init__(self, graph: Graph, node: Any) -> None:
        self.graph, self.node = graph, node
        traced = node.meta["val"]
        self.result = traced[0] if isinstance(traced, tuple | list) else traced  # a tensor without memory

    def translate(self, value_of: Callable[[Any], Any]) -> Any:
        def operand(node: Any) -> Any:
            return node.meta["val"] if is_number(node) else value_of(node)

        arguments, keywords = torch.fx.map_arg((self.node.args, self.node.kwargs), operand)
        return TRANSLATIONS[self.node.target](self, *arguments, **keywords)

    def add(self, desc: Any, **operands: Any) -> Value:
        return self.graph.add(desc, name=self.node.name, **operands)

    def each(self, x: Value, *post_ops: Any, **keywords: Any) -> Value:
        return self.add(ElementwiseDescriptor(x.shape, post_ops, dtype=x.dtype, **keywords), input=x)

    def swapped(self, x: Value, first: int, second: int) -> Value:
        order = list(range(len(x.shape)))
        order[first], order[second] = order[second], order[first]
        return self.graph.permute(x, order)

    def vector(self, given: Value | None, default: float, x: Value) -> Any:
        """An operand of a norm of `x`."""
        if given is None:
            return np.full(x.shape[1], default)
        if given.dtype == _working(x):
            return given
        row = self.each(self.graph.reshape(given, (1, *given.shape)), output_dtype=_working(x))
        return self.graph.reshape(row, given.shape)


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _translates(*targets: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(targets, function))
        return function

    return register


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"convplan has it only {what}")


def _working(x: Value) -> str:
    return "float64" if x.dtype == "float64" else "float32"


# Convolutions and products


@_translates(ops.conv)
def _convolution(site: Site, x: Value, w: Value, bias: Value | None, *arguments: Any) -> Value:
    geometry = Geometry(*arguments)
    return _product(site, x, w, bias, resolve(geometry, w.shape[2:]), **geometry.keywords())


@_translates(aten.mm.default)
def _matrix_product(site: Site, x: Value, w: Value) -> Value:
    return _product(site, x, site.swapped(w, 0, 1), None)


@_translates(aten.addmm.default)
def _linear(site: Site, bias: Value, x: Value, w: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    _require(beta == alpha == 1 and bias.shape == w.shape[1:], "as a linear layer")
    return _product(site, x, site.swapped(w, 0, 1), bias)


def _product(site: Site, x: Value, w: Value, bias: Value | None, algorithm: str = "auto", **keywords: Any) -> Value:
    operands = {"input": x, "filter": w}
    if bias:
        operands["bias"] = bias
        keywords |= {"bias": True, "bias_dtype": bias.dtype}
    return site.add(ConvDescriptor(x.shape, w.shape, dtype=x.dtype, **keywords), algorithm=algorithm, **operands)


# Norms


@_translates(private.BATCH_NORM_IN_EVALUATION)
def _evaluated_batch_norm(site: Site, x: Value, w: Any, bias: Any, mean: Any, variance: Any, _: Any, eps: float) -> Any:
    running = {"running_mean": site.vector(mean, 0, x), "running_variance": site.vector(variance, 1, x)}
    return _norm(site, x, w, bias, running, statistics="running", epsilon=eps)


@_translates(aten.native_batch_norm.default)
def _batch_norm(
    site: Site, x: Value, w: Any, bias: Any, mean: Any, variance: Any, training: bool, *numbers: Any
) -> Any:
    if not training:
        return _evaluated_batch_norm(site, x, w, bias, mean, variance, *numbers)
    momentum, eps = numbers
    if mean is None and variance is None:
        return _norm(site, x, w, bias, {}, epsilon=eps)
    buffers = site.node.args[3:5]
    is_own = all(each is not None and each.op == "placeholder" and len(each.users) == 1 for each in buffers)
    _require(is_own and all(each.meta["val"].is_contiguous() for each in buffers), "with running statistics of its own")
    return _norm(site, x, w, bias, {"running_mean": mean, "running_variance": variance}, epsilon=eps, momentum=momentum)


@_translates(private.BATCH_NORM_WITHOUT_RUNNING_STATISTICS)
def _plain_batch_norm(site: Site, x: Value, w: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    return _norm(site, x, w, bias, {}, epsilon=eps)


@_translates(aten.native_group_norm.default)
def _group_norm(site: Site, x: Value, w: Any, bias: Any, *numbers: Any) -> Any:
    images, channels, _, groups, eps = numbers
    _require(x.shape[:2] == (images, channels), "on (N, C, ...)")
    return _norm(site, x, w, bias, {}, kind="group", groups=groups, epsilon=eps)


@_translates(aten.native_layer_norm.default)
def _layer_norm(site: Site, x: Value, shape: Sequence[int], w: Any, bias: Any, eps: float) -> Any:
    _require(len(shape) == 1 and len(x.shape) > 1, "over one axis of several")
    last = len(x.shape) - 1
    y, *others = _norm(site, site.graph.permute(x, [0, last, *range(1, last)]), w, bias, {}, kind="layer", epsilon=eps)
    return [site.graph.permute(y, [0, *range(2, last + 1), 1]), *others]


def _norm(site: Site, x: Value, w: Any, bias: Any, running: dict[str, Any], **keywords: Any) -> list[Any]:
    desc = NormDescriptor(x.shape, dtype=x.dtype, **keywords)
    return [site.add(desc, input=x, scale=site.vector(w, 1, x), bias=site.vector(bias, 0, x), **running), None, None]


@_translates(internal["softmax"], internal["log_softmax"])
def _softmax(site: Site, x: Value, axis: int, widens: bool) -> Value:
    _require(axis % len(x.shape) == 1 and not widens, "along axis 1")
    return site.add(SoftmaxDescriptor(x.shape, log=site.node.target is not internal["softmax"], dtype=x.dtype), input=x)


# Pooling and resizing


def _max_pool(
    rank: int,
    site: Site,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> list[Any]:
    return [_pool(rank, site, x, kernel, stride, padding, dilation=_per_axis(dilation), ceil_mode=ceil), None]


def _average_pool(
    rank: int,
    site: Site,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    _require(divisor is None, "without divisor_override")
    return _pool(rank, site, x, kernel, stride, padding, kind="average", ceil_mode=ceil, count_padding=count_padding)


def _adaptive_pool(rank: int, site: Site, x: Value, size: Sequence[int]) -> Value:
    windows = [divmod(old, new) for old, new in zip(x.shape[-rank:], size, strict=True)]
    _require(not any(rest for _, rest in windows), "where the output's size divides the input's")
    return _average_pool(rank, site, x, [taps for taps, _ in windows])


def _pool(rank: int, site: Site, x: Value, kernel: Any, stride: Any, padding: Any, **keywords: Any) -> Value:
    _require(len(x.shape) == rank + 2, "on a batch")
    keywords |= {"kernel": _per_axis(kernel), "stride": _per_axis(stride or None), "padding": _per_axis(padding)}
    return site.add(PoolDescriptor(x.shape, dtype=x.dtype, **keywords), input=x)


def _per_axis(given: Any) -> Any:
    """PyTorch lets a list of one number stand for all axes."""
    return given[0] if isinstance(given, list | tuple) and len(given) == 1 else given


@_translates(aten.mean.dim)
def _mean(site: Site, x: Value, axes: Any, keeps_axes: bool = False, dtype: Any = None) -> Value:
    axes = {axis % len(x.shape) for axis in axes or range(len(x.shape))}
    _require(dtype is None and (min(axes) > 1 or axes == {1}), "over pixels or over channels")
    if axes == {1}:
        _require(x.dtype == _working(x) and not varies(x.shape[1]), "over fixed channels of float32 or float64")
        shares = site.graph.constant(np.full((1, x.shape[1], *[1] * (len(x.shape) - 2)), 1 / x.shape[1]), x.dtype)
        return _reshape(site, _product(site, x, shares, None))
    kernel = [size if axis in axes else 1 for axis, size in enumerate(x.shape)][2:]
    return _reshape(site, _average_pool(len(kernel), site, x, kernel))


def _nearest(site: Site, x: Value, size: Sequence[int], *scales: float | None) -> Value:
    return _resize(site, x, size, scales, kind="nearest")


def _interpolate(site: Site, x: Value, size: Sequence[int], align_corners: bool, *scales: float | None) -> Value:
    return _resize(site, x, size, () if align_corners else scales, kind="linear", align_corners=align_corners)


def _resize(site: Site, x: Value, size: Sequence[int], scales: Sequence[float | None], **keywords: Any) -> Value:
    """PyTorch samples by the factor that it was given, and convplan by the ratio of the sizes."""
    axes = zip(x.shape[2:], size, scales, strict=False)
    _require(all(_is_scaled(*axis) for axis in axes), "where scale_factor gives whole sizes")
    return site.add(ResizeDescriptor(x.shape, size, dtype=x.dtype, **keywords), input=x)


def _is_scaled(old: int, new: int, scale: float | None) -> bool:
    if scale and varies(old):
        above, below = float(scale).as_integer_ratio()
        return old * above == new * below
    return not scale or old * scale == new


for _rank in (2, 3):
    TRANSLATIONS[getattr(aten, f"max_pool{_rank}d_with_indices").default] = functools.partial(_max_pool, _rank)
    TRANSLATIONS[getattr(aten, f"avg_pool{_rank}d").default] = functools.partial(_average_pool, _rank)
    TRANSLATIONS[internal[f"adaptive_avg_pool{_rank}d"]] = functools.partial(_adaptive_pool, _rank)
for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    TRANSLATIONS[getattr(aten, f"upsample_nearest{_rank}d").default] = _nearest
    TRANSLATIONS[getattr(aten, f"upsample_{_linear_name}{_rank}d").default] = _interpolate


# Elementwise operators


def _activation(name: str, site: Site, x: Value) -> Value:
    return site.each(x, name)


for _name in (
    "relu",
    "silu",
    "sigmoid",
    "tanh",
    "hardsigmoid",
    "hardswish",
    "abs",
    "neg",
    "exp",
    "log",
    "sin",
    "cos",
    "sqrt",
    "rsqrt",
):
    TRANSLATIONS[getattr(aten, _name).default] = functools.partial(_activation, _name)


@_translates(aten.hardtanh.default)
def _hardtanh(site: Site, x: Value, low: float = -1, high: float = 1) -> Value:
    return site.each(x, ("hardtanh", low, high))


@_translates(aten.leaky_relu.default)
def _leaky_relu(site: Site, x: Value, slope: float = 0.01) -> Value:
    return site.each(x, ("leaky_relu", slope))


@_translates(aten.elu.default)
def _elu(site: Site, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    _require(scale == input_scale == 1, "without scales")
    return site.each(x, ("elu", alpha))


@_translates(aten.gelu.default)
def _gelu(site: Site, x: Value, approximate: str = "none") -> Value:
    return site.each(x, "gelu_tanh" if approximate == "tanh" else "gelu_coarse")


@_translates(aten.pow.Tensor_Scalar)
def _power(site: Site, x: Value, exponent: Any) -> Value:
    _require(exponent == 2, "for squares")
    return site.each(x, "square")


@_translates(aten.rsub.Scalar)
def _subtracted_from(site: Site, x: Value, number: Any, alpha: Any = 1) -> Value:
    return _binary("add", site, site.each(x, "neg"), number, alpha)


def _binary(name: str, site: Site, first: Any, second: Any, alpha: Any = 1) -> Value:
    """One operand must have the result's shape, and the other is broadcast."""
    shape, dtype = tuple(site.result.shape), dtype_of(site.result)
    _require(alpha == 1, "without alpha")
    _require(all(each.dtype == dtype for each in (first, second) if isinstance(each, Value)), "within one type")
    if name in ("add", "mul") and getattr(first, "shape", None) != shape:
        first, second = second, first
    _require(getattr(first, "shape", None) == shape, "where the first operand has the result's shape")
    if not isinstance(second, Value):
        second = site.graph.constant([float(second)], _working(first))
    second = site.graph.reshape(second, (1,) * (len(shape) - len(second.shape)) + second.shape)
    desc = ElementwiseDescriptor(shape, [name], residual_shape=second.shape, residual_dtype=second.dtype, dtype=dtype)
    return site.add(desc, input=first, residual=second)


BINARY_OPERATORS = {
    **{getattr(aten, name).Tensor: name for name in ("add", "sub", "mul", "div")},
    aten.maximum.default: "max",
    aten.minimum.default: "min",
    internal["prelu"]: "prelu",
}
for _target, _name in BINARY_OPERATORS.items():
    TRANSLATIONS[_target] = functools.partial(_binary, _name)


@_translates(internal["to_copy"])
def _cast(site: Site, x: Value, **keywords: Any) -> Value:
    return x if x.dtype == dtype_of(site.result) else site.each(x, output_dtype=dtype_of(site.result))


# Rearrangements


@_translates(operator.getitem)
def _item(site: Site, results: Sequence[Value], place: int) -> Value:
    return results[place]


@_translates(aten.clone.default, aten.alias.default, aten.view.default, internal["unsafe_view"], aten.unsqueeze.default)
@_translates(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.expand.default, aten.select.int)
def _reshape(site: Site, x: Value, *arguments: Any, **keywords: Any) -> Value:
    _require(site.result.numel() == math.prod(x.shape), "where it keeps every element once")
    return site.graph.reshape(x, site.result.shape)


@_translates(aten.as_strided.default)
def _restride(site: Site, x: Value, *arguments: Any) -> Value:
    old, new = site.node.args[0].meta["val"], site.result
    strides = zip(x.shape, old.stride(), new.stride(), strict=False)
    is_same = all(size == 1 or before == after for size, before, after in strides)
    _require(is_same and (old.shape, old.storage_offset()) == (new.shape, new.storage_offset()), "where nothing moves")
    return x


@_translates(aten.permute.default)
def _permute(site: Site, x: Value, order: Sequence[int]) -> Value:
    return site.graph.permute(x, [axis % len(order) for axis in order])


@_translates(aten.transpose.int, aten.t.default)
def _transpose(site: Site, x: Value, first: int = 0, second: int = -1) -> Value:
    return site.swapped(x, first, second)


@_translates(aten.pixel_shuffle.default)
def _pixel_shuffle(site: Site, x: Value, factor: int) -> Value:
    _require(len(x.shape) == 4, "on a batch of images")
    apart = site.graph.reshape(x, (*site.result.shape[:2], factor, factor, *x.shape[2:]))
    return site.graph.reshape(site.graph.permute(apart, (0, 1, 4, 2, 5, 3)), site.result.shape)


@_translates(aten.cat.default)
def _concatenate(site: Site, values: Sequence[Value], axis: int = 0) -> Value:
    _require(axis % site.result.dim() == 1, "along axis 1")
    return site.graph.concat(values, name=site.node.name)


@_translates(aten.split.Tensor, aten.split_with_sizes.default)
def _split(site: Site, x: Value, sizes: Any, axis: int = 0) -> list[Value]:
    _require(axis % len(x.shape) == 1, "along axis 1")
    stops = np.cumsum([part.shape[1] for part in site.node.meta["val"]]).tolist()
    return [site.graph.channels(x, start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


@_translates(aten.slice.Tensor)
def _slice(site: Site, x: Value, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Value:
    if site.result.shape == x.shape:
        return x
    axis %= len(x.shape)
    _require(axis > 0 and step == 1, "without a step, along channels or pixels")
    start, length = start or 0, x.shape[axis]
    start = smaller(larger(start + length, 0) if start < 0 else start, length)
    stop = start + site.result.shape[axis]
    if axis == 1:
        return site.graph.channels(x, start, stop)
    padding = [(-start, stop - size) if each == axis else 0 for each, size in enumerate(x.shape)]
    return site.graph.pad(x, padding[2:], name=site.node.name)


def _pad(mode: str, site: Site, x: Value, pads: Sequence[int], fill: Any = 0) -> Value:
    """PyTorch lists the last axis first."""
    pairs = list(zip(pads[::2], pads[1::2], strict=True))[::-1]
    padding = [(0, 0)] * (len(x.shape) - len(pairs)) + pairs
    _require(fill == 0 and padding[:2] == [(0, 0)] * 2, "with zeros, around the pixels")
    _require(mode == "zeros" or all(is_sure(each >= 0) for each in pads), "where it crops nothing")
    return site.graph.pad(x, padding[2:], mode=mode, name=site.node.name)


TRANSLATIONS[aten.constant_pad_nd.default] = functools.partial(_pad, "zeros")
for _rank in (1, 2, 3):
    TRANSLATIONS[getattr(aten, f"reflection_pad{_rank}d").default] = functools.partial(_pad, "reflect")
    TRANSLATIONS[getattr(aten, f"replication_pad{_rank}d").default] = functools.partial(_pad, "replicate")

# Those whose arguments may be sizes that change. To the others such a number would be an operand.
_FUNCTIONS_OF_SIZES = (
    _convolution,
    _group_norm,
    _adaptive_pool,
    _average_pool,
    _nearest,
    _interpolate,
    _reshape,
    _restride,
    _slice,
    _pad,
)
TAKING_SIZES = {
    target
    for target, each in TRANSLATIONS.items()
    if (each.func if isinstance(each, functools.partial) else each) in _FUNCTIONS_OF_SIZES
}
