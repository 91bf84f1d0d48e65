"""ATen's operators: each function takes an operator's arguments, with `Value`s for tensors, and calls `frontend`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from convplan.codegen.ir.sizes import is_sure, smaller, varies
from convplan.frontend import elementwise, logic, moves, norms, pools, products
from convplan.frontend.attention import attention
from convplan.frontend.operands import Truth, require
from convplan.frontend.site import Site
from convplan.network.building.graph import Graph, Value
from convplan.problem.companions.resize import ResizeDescriptor
from convplan.torch import ops, private
from convplan.torch.algorithm import resolve
from convplan.torch.compile.booleans import LOGIC, SELECTIONS, number_like
from convplan.torch.compile.symbolic import is_number
from convplan.torch.geometry import Geometry

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])
internal = private.INTERNAL_OPERATORS

# In training these fall back: one has no backward pass, and PyTorch gives the other a gradient at zero.
FOR_INFERENCE = (private.FLASH_ATTENTION, aten.linalg_vector_norm.default)
# Each function returns a value, or a list if its operator does. None stands for a result that convplan does not make.
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}
# The operators whose arguments may be sizes that change. Any other would need such a number as a run-time operand.
TAKING_SIZES: set[Any] = set()


class AtenSite(Site):
    """Translates one node of PyTorch's graph."""

    def __init__(self, graph: Graph, node: Any) -> None:
        super().__init__(graph)
        self.op, traced = node, node.meta["val"]
        self.precision = node.meta.get("precision")
        self.result = traced[0] if isinstance(traced, tuple | list) else traced  # a fake tensor, without memory

    def translate(self, value_of: Callable[[Any], Any]) -> Any:
        def operand(node: Any) -> Any:
            if node.target is aten.scalar_tensor.default and self.op.target in SELECTIONS and not node.all_input_nodes:
                return number_like(dtype_of(node.meta["val"]), node.args[0])
            return node.meta["val"] if is_number(node) else value_of(node)

        arguments, keywords = torch.fx.map_arg((self.op.args, self.op.kwargs), operand)
        translation, first = TRANSLATIONS[self.op.target], arguments[0]
        if isinstance(first, Truth) and (private.is_view(self.op.target) or self.op.target is aten.clone.default):
            moved = translation(self, first.numbers, *arguments[1:], **keywords)
            return list(map(Truth, moved)) if isinstance(moved, list) else Truth(moved)
        takes_booleans = self.op.target in _TAKING_BOOLEANS
        require(takes_booleans or all(each.meta["val"].dtype != torch.bool for each in self._tensors), "on floats")
        return translation(self, *arguments, **keywords)

    @property
    def _tensors(self) -> list[Any]:
        return [each for each in self.op.all_input_nodes if hasattr(each.meta["val"], "dtype")]


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def stored_type(tensor: Any) -> str:
    """The type in which a network reads a tensor."""
    return "uint8" if tensor.dtype == torch.bool else dtype_of(tensor)


def as_operand(value: Value, tensor: Any) -> Any:
    """What operators take for a value of the `stored_type` of this tensor."""
    return Truth(value) if tensor.dtype == torch.bool else value


def _translates(*targets: Any, takes_sizes: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(targets, function))
        TAKING_SIZES.update(targets if takes_sizes else ())
        return function

    return register


# The operators that need no more than a name

_POST_OPS = "abs cos erf exp hardsigmoid hardswish log neg relu round rsqrt sigmoid silu sin sqrt tanh"
TRANSLATIONS |= {getattr(aten, name).default: elementwise.unary(name) for name in _POST_OPS.split()}
TRANSLATIONS |= {
    aten.bmm.default: products.batched_product,
    aten.cat.default: moves.concat,
    aten.celu.default: elementwise.celu,
    aten.gelu.default: elementwise.gelu,
    aten.hardtanh.default: lambda site, x, low=-1, high=1: site.elementwise(x, ("hardtanh", low, high)),
    aten.leaky_relu.default: lambda site, x, slope=0.01: site.elementwise(x, ("leaky_relu", slope)),
    aten.mish.default: elementwise.mish,
    aten.permute.default: lambda site, x, order: site.permuted(x, [axis % len(order) for axis in order]),
    aten.pow.Tensor_Scalar: elementwise.power,
    aten.reciprocal.default: elementwise.reciprocal,
    aten.rsub.Scalar: lambda site, x, number, alpha=1: _binary("sub", site, number, x, alpha),
    aten.softplus.default: elementwise.softplus,
    operator.getitem: lambda site, results, place: results[place],
}


# Elementwise operators


@_translates(aten.clamp.default, aten.clamp_min.default)
def _clamp(site: Site, x: Value, low: float | None = None, high: float | None = None) -> Value:
    # From 2.14 on, PyTorch's clamp passes no gradient at its bounds, like hardtanh.
    return elementwise.clamp(site, x, low, high, post_op="hardtanh" if torch.__version__ >= "2.14.dev0" else "clamp")


@_translates(aten.elu.default)
def _elu(site: Site, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    require(input_scale == 1, "without an input scale")
    return elementwise.elu(site, x, alpha, scale)


def _binary(name: str, site: AtenSite, first: Any, second: Any, alpha: Any = 1) -> Value:
    require(alpha == 1, "without alpha")
    first, second = (_converted(site, each) if isinstance(each, Truth) else each for each in (first, second))
    return site.binary(name, first, second)


@_translates(internal["to_copy"])
def _converted(site: AtenSite, x: Any, **keywords: Any) -> Any:
    """`x` in the type of the node's result."""
    if site.result.dtype == torch.bool:
        require(site.op.target is internal["to_copy"], "on floats")
        return x if isinstance(x, Truth) else logic.not_equal(site, x, number_like(x.dtype, 0))
    if isinstance(x, Truth):
        require(site.result.dtype != torch.float64, "where booleans meet float32 or a narrower type")
        x = site.ones_and_zeros(x)
    return site.cast(x, dtype_of(site.result))


BINARY_OPERATORS = {
    **{getattr(aten, name).Tensor: name for name in ("add", "sub", "mul", "div")},
    **{getattr(aten, name).Scalar: name for name in ("mul", "div")},
    aten.maximum.default: "max",
    aten.minimum.default: "min",
    internal["prelu"]: "prelu",
}
TRANSLATIONS |= {target: functools.partial(_binary, name) for target, name in BINARY_OPERATORS.items()}


TRANSLATIONS |= LOGIC
_TAKING_BOOLEANS = {*LOGIC, *BINARY_OPERATORS, aten.rsub.Scalar, internal["to_copy"]}


# Convolutions and linear layers


@_translates(ops.conv, takes_sizes=True)
def _convolution(site: Site, x: Value, w: Value, bias: Value | None, *arguments: Any) -> Value:
    geometry = Geometry(*arguments)
    return products.convolution(site, x, w, bias, resolve(geometry, w.shape[2:]), **geometry.keywords())


@_translates(aten.mm.default)
def _product(site: Site, x: Value, w: Value) -> Any:
    if site.op.meta["has_weight"]:
        return products.linear(site, x, products.transposed(site, w))
    return products.batched_product(site, x, w)


@_translates(aten.addmm.default)
def _linear(site: Site, bias: Value, x: Value, w: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    require(beta == alpha == 1 and bias.shape == w.shape[1:], "as a linear layer")
    return products.linear(site, x, products.transposed(site, w), bias)


@_translates(private.FLASH_ATTENTION)
def _attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Any]:
    require(not dropout_p, "without dropout")
    return [attention(site, query, key, value, attn_mask, scale=scale, causal=is_causal), None]


# Norms. Their operators also return a mean and a deviation, which convplan does not make.


@_translates(private.BATCH_NORM_IN_EVALUATION)
def _evaluated_batch_norm(site: Site, x: Value, w: Any, bias: Any, mean: Any, variance: Any, _: Any, eps: float) -> Any:
    vectors = {"scale": w, "bias": bias, "running_mean": mean, "running_variance": variance}
    return [norms.norm(site, x, vectors, statistics="running", epsilon=eps), None, None]


@_translates(aten.native_batch_norm.default)
def _batch_norm(
    site: AtenSite, x: Value, w: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    if not training:
        return _evaluated_batch_norm(site, x, w, bias, mean, variance, momentum, eps)
    if mean is None and variance is None:
        return _plain_batch_norm(site, x, w, bias, training, momentum, eps)
    buffers = site.op.args[3:5]
    is_own = all(each is not None and each.op == "placeholder" and len(each.users) == 1 for each in buffers)
    require(is_own and all(each.meta["val"].is_contiguous() for each in buffers), "with running statistics of its own")
    vectors = {"scale": w, "bias": bias, "running_mean": mean, "running_variance": variance}
    return [norms.norm(site, x, vectors, epsilon=eps, momentum=momentum), None, None]


@_translates(private.BATCH_NORM_WITHOUT_RUNNING_STATISTICS)
def _plain_batch_norm(site: Site, x: Value, w: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    return [norms.norm(site, x, {"scale": w, "bias": bias}, epsilon=eps), None, None]


@_translates(aten.native_group_norm.default, takes_sizes=True)
def _group_norm(site: Site, x: Value, w: Any, bias: Any, *numbers: Any) -> Any:
    images, channels, _, groups, eps = numbers
    require(x.shape[:2] == (images, channels), "on (N, C, ...)")
    return [norms.norm(site, x, {"scale": w, "bias": bias}, kind="group", groups=groups, epsilon=eps), None, None]


@_translates(aten.native_layer_norm.default)
def _layer_norm(site: Site, x: Value, shape: Sequence[int], w: Any, bias: Any, eps: float) -> Any:
    return [norms.layer_norm(site, x, len(x.shape) - len(shape), w, bias, kind="layer", epsilon=eps), None, None]


@_translates(internal["softmax"], internal["log_softmax"])
def _softmax(site: AtenSite, x: Value, axis: int, widens: bool) -> Any:
    require(not widens, "within one type")
    return norms.softmax(site, x, axis, log=site.op.target is internal["log_softmax"])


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
    windows = _windows(rank, x, kernel=kernel, stride=stride or None, padding=padding, dilation=dilation)
    return [pools.pool(site, x, "max", ceil_mode=ceil, **windows), None]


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
) -> Any:
    require(divisor is None, "without divisor_override")
    windows = _windows(rank, x, kernel=kernel, stride=stride or None, padding=padding)
    return pools.pool(site, x, "average", ceil_mode=ceil, count_padding=count_padding, **windows)


def _adaptive_pool(rank: int, site: Site, x: Value, size: Sequence[int]) -> Any:
    windows = [divmod(old, new) for old, new in zip(x.shape[-rank:], size, strict=True)]
    require(not any(rest for _, rest in windows), "where the output's size divides the input's")
    return _average_pool(rank, site, x, [taps for taps, _ in windows])


def _windows(rank: int, x: Value, **given: Any) -> dict[str, Any]:
    """A pool's arguments as keywords of a `PoolDescriptor`. PyTorch lets a list of one number stand for all axes."""
    require(len(x.shape) == rank + 2, "on a batch")
    return {key: each[0] if isinstance(each, list | tuple) and len(each) == 1 else each for key, each in given.items()}


for _rank in (2, 3):
    _translates(getattr(aten, f"max_pool{_rank}d_with_indices").default)(functools.partial(_max_pool, _rank))
    _translates(getattr(aten, f"avg_pool{_rank}d").default, takes_sizes=True)(functools.partial(_average_pool, _rank))
    _translates(internal[f"adaptive_avg_pool{_rank}d"], takes_sizes=True)(functools.partial(_adaptive_pool, _rank))


@_translates(aten.mean.dim, aten.sum.dim_IntList)
def _reduction(site: AtenSite, x: Value, axes: Any, keeps_axes: bool = False, dtype: Any = None) -> Any:
    """Reductions over other axes would have to move the whole tensor first, so they are left to PyTorch."""
    axes = {axis % len(x.shape) for axis in axes or range(len(x.shape))}
    is_in_place = min(axes) > 1 or pools.can_sum_channels(x, axes)
    require(dtype is None and is_in_place, "over pixels, or over fixed channels of float32 or float64")
    kind = "average" if site.op.target is aten.mean.dim else "sum"
    return site.reshaped(pools.reduced(site, x, axes, kind), site.result.shape)


@_translates(aten.linalg_vector_norm.default)
def _length(
    site: AtenSite, x: Value, order: float = 2, axes: Any = None, keeps_axes: bool = False, dtype: Any = None
) -> Any:
    require(order == 2 and dtype is None, "as an L2 norm")
    axes = {axis % len(x.shape) for axis in axes or range(len(x.shape))}
    return site.reshaped(pools.length(site, x, axes), site.result.shape)


@_translates(*(getattr(aten, f"upsample_nearest{rank}d").default for rank in (1, 2, 3)), takes_sizes=True)
def _nearest(site: Site, x: Value, size: Sequence[int], *scales: float | None) -> Value:
    return _resize(site, x, size, scales, kind="nearest")


@_translates(aten.upsample_linear1d.default, aten.upsample_bilinear2d.default, takes_sizes=True)
@_translates(aten.upsample_trilinear3d.default, takes_sizes=True)
def _interpolate(site: Site, x: Value, size: Sequence[int], align_corners: bool, *scales: float | None) -> Value:
    return _resize(site, x, size, () if align_corners else scales, kind="linear", align_corners=align_corners)


def _resize(site: Site, x: Value, size: Sequence[int], scales: Sequence[float | None], **keywords: Any) -> Value:
    """PyTorch samples by the factor that it was given, and convplan by the ratio of the sizes. The two must agree."""
    axes = zip(x.shape[2:], size, scales, strict=False)
    require(all(_is_scaled(*axis) for axis in axes), "where scale_factor gives whole sizes")
    return site.companion(ResizeDescriptor, x, size, **keywords)


def _is_scaled(old: int, new: int, scale: float | None) -> bool:
    if scale and varies(old):
        above, below = float(scale).as_integer_ratio()
        return old * above == new * below
    return not scale or old * scale == new


# Rearrangements


@_translates(aten.clone.default, aten.alias.default, aten.view.default, internal["unsafe_view"], takes_sizes=True)
@_translates(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default, takes_sizes=True)
@_translates(aten.expand.default, takes_sizes=True)
def _reshape(site: AtenSite, x: Value, *arguments: Any, **keywords: Any) -> Any:
    require(site.result.numel() == math.prod(x.shape), "where it keeps every element once")
    return site.reshaped(x, site.result.shape)


@_translates(aten.select.int, takes_sizes=True)
def _select(site: AtenSite, x: Value, axis: int, place: int) -> Any:
    axis %= len(x.shape)
    require(x.shape[axis] == 1 or not varies(x.shape[axis], place), "along an axis that is fixed")
    start = place % x.shape[axis]
    return site.reshaped(moves.sliced(site, x, axis, start, start + 1), site.result.shape)


@_translates(aten.unbind.int)
def _unbind(site: AtenSite, x: Value, axis: int = 0) -> list[Any]:
    return [_select(site, x, axis, place) for place in range(len(site.op.meta["val"]))]


@_translates(aten.as_strided.default, takes_sizes=True)
def _restride(site: AtenSite, x: Value, *arguments: Any) -> Value:
    old, new = site.op.args[0].meta["val"], site.result
    strides = zip(x.shape, old.stride(), new.stride(), strict=False)
    is_same = all(size == 1 or before == after for size, before, after in strides)
    require(is_same and (old.shape, old.storage_offset()) == (new.shape, new.storage_offset()), "where nothing moves")
    return x


@_translates(aten.transpose.int, aten.t.default)
def _transpose(site: Site, x: Value, first: int = 0, second: int = -1) -> Any:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return site.permuted(x, order)


@_translates(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def _shuffle(site: AtenSite, x: Value, factor: int) -> Any:
    require(len(x.shape) == 4, "on a batch of images")
    shuffle = moves.depth_to_space if site.op.target is aten.pixel_shuffle.default else moves.space_to_depth
    return shuffle(site, x, factor)


@_translates(aten.split.Tensor, aten.split_with_sizes.default, takes_sizes=True)
def _split(site: AtenSite, x: Value, sizes: Any, axis: int = 0) -> list[Value]:
    axis %= len(x.shape)
    require(axis > 0, "along channels or pixels")  # PyTorch's parts of a batch are dense views, which cost nothing
    return moves.split(site, x, axis, [part.shape[axis] for part in site.op.meta["val"]])


@_translates(aten.slice.Tensor, takes_sizes=True)
def _slice(site: AtenSite, x: Value, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Any:
    if site.result.shape == x.shape:
        return x
    axis %= len(x.shape)
    require(axis > 1 or (axis == 1 and step == 1), "along pixels, or along channels without a step")
    require(not varies(step), "with a fixed step")
    # `stop` follows from the result's length, so that a size that varies comes out as the same formula as PyTorch's.
    start = moves.clipped_index(start or 0, x.shape[axis])
    stop = start + site.result.shape[axis] * step
    return moves.sliced(site, x, axis, start, stop if step == 1 else smaller(stop, x.shape[axis]), step)


def _pad(mode: str, site: Site, x: Value, pads: Sequence[int], fill: Any = 0) -> Any:
    pairs = list(zip(pads[::2], pads[1::2], strict=True))[::-1]  # PyTorch lists the last axis first
    padding = [(0, 0)] * (len(x.shape) - len(pairs)) + pairs
    require(padding[:2] == [(0, 0)] * 2 and not varies(fill), "around the pixels, with a fixed value")
    require(mode == "zeros" or all(is_sure(each >= 0) for each in pads), "where it crops nothing")
    return moves.filled_around(site, x, padding, fill) if mode == "zeros" else moves.padded(site, x, padding, mode)


_translates(aten.constant_pad_nd.default, takes_sizes=True)(functools.partial(_pad, "zeros"))
for _name, _mode in {"reflection": "reflect", "replication": "replicate"}.items():
    _targets = [getattr(aten, f"{_name}_pad{rank}d").default for rank in (1, 2, 3)]
    _translates(*_targets, takes_sizes=True)(functools.partial(_pad, _mode))
