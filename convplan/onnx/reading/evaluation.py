"""Evaluates ONNX operators on NumPy arrays, for constant folding.

The onnx package's evaluator is not used: it departs from the specification in many corners, and differently in each
release. Each function here takes a node's inputs in order and its attributes by name. One function therefore serves
whether an opset gives `axes` as an attribute or as an input, and a node with an unknown attribute is refused.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from convplan.codegen.ir.index import ceil_div
from convplan.frontend.operands import checked_axis
from convplan.memory.arrays import Array
from convplan.onnx.reading.tensors import attributes_of, name_of
from convplan.onnx.reading.versions import why_unchecked

MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)  # what a bad node can raise
_UNSATURATED = ("float64", "float32", "float16", "bfloat16")
_SCATTERING: dict[str, Any] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def evaluated(node: Any, values: Sequence[Array], opset: int) -> list[Array]:
    """The node's results, from the `values` of the inputs that it has. Raises ValueError if they cannot be computed."""
    given = iter(values)
    inputs = [next(given, None) if name else None for name in node.input]
    try:
        if reason := why_unchecked(node, {"": opset}):
            raise ValueError(reason)
        attributes = attributes_of(node)
        attributes.pop("broadcast", None)  # opset 6 asks for broadcasting, which later opsets always do
        if node.op_type == "Split":
            attributes["num_outputs"] = len(node.output)
        with np.errstate(all="ignore"):
            found = _FUNCTIONS[node.op_type](*inputs, **attributes)
    except (*MALFORMED, MemoryError, OSError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{node.op_type} node {name_of(node)} cannot be worked out: {error}") from None
    return [np.asarray(each) for each in (found if isinstance(found, list) else [found])]


def _is_whole(dtype: Any) -> bool:
    return "int" in dtype.name or dtype.kind == "b"


def _integers(numbers: Any) -> list[int]:
    """A list of integers from an attribute or an input. An omitted one gives an empty list."""
    return [] if numbers is None else np.ravel(numbers).tolist()


# Arithmetic


def _in_float64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


def _of_one_type(function: Callable[[Array, Array], Array], *operands: Array) -> Array:
    """Apply `function`, but refuse mixed types: NumPy would promote them, and ONNX forbids them."""
    if len({each.dtype for each in operands}) > 1:
        raise ValueError(f"its operands have types {', '.join(each.dtype.name for each in operands)}")
    return functools.reduce(function, operands)


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero."""
    return (a - _remainder(a, b, fmod=1)) // b if _is_whole(a.dtype) else a / b


def _remainder(a: Array, b: Array, *, fmod: int = 0) -> Array:
    if _is_whole(b.dtype) and not b.all():
        raise ValueError("it divides an integer by zero")
    return np.fmod(a, b) if fmod else np.mod(a, b)


def _power(base: Array, exponent: Array) -> Array:
    if _is_whole(base.dtype) and _is_whole(exponent.dtype) and (exponent >= 0).all():
        return np.power(base.astype(np.int64), exponent.astype(np.int64)).astype(base.dtype)
    return np.power(base.astype(np.float64), exponent.astype(np.float64)).astype(base.dtype)


def _clip(x: Array, min: Any = None, max: Any = None) -> Array:
    limits = limits_of(x.dtype)
    low = np.asarray(limits.min if min is None else min, x.dtype).reshape(())
    high = np.asarray(limits.max if max is None else max, x.dtype).reshape(())
    return np.asarray(np.minimum(np.maximum(x, low), high))


def _range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, end, step = start.item(), limit.item(), delta.item()
    count = -((first - end) // step) if _is_whole(start.dtype) else math.ceil((end - first) / step)
    return np.asarray(first + step * np.arange(max(count, 0)), start.dtype)


# Types


def limits_of(dtype: Any) -> Any:
    """`np.iinfo` or `np.finfo`, for the narrow types too."""
    import ml_dtypes  # imported late, because it can take most of a second

    return (ml_dtypes.iinfo if "int" in str(dtype) else ml_dtypes.finfo)(dtype)


def _cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return _converted(x, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(to)), saturate)


def _cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return _converted(x, like.dtype, saturate)


def _converted(x: Array, dtype: Any, saturate: int) -> Array:
    if x.dtype == dtype:
        return x
    if x.dtype.hasobject or dtype.hasobject or dtype.fields or dtype.name == "float8_e8m0fnu":
        raise ValueError(f"convplan does not cast from {x.dtype} to {dtype}")
    if x.dtype.isbuiltin == dtype.isbuiltin == 1:  # NumPy's own types
        return x.astype(dtype)
    if x.dtype.kind not in "biu":  # the narrow types do not all convert to one another
        x = x.astype(np.int64 if _is_whole(x.dtype) else np.float64)
    if "int" in dtype.name and limits_of(dtype).bits < 8 and (x % 1).any():
        raise ValueError(f"runtimes differ on how a fraction becomes {dtype}")
    if _is_whole(dtype) or dtype.name in _UNSATURATED or not saturate:
        return x.astype(dtype)
    if dtype.name.endswith("fnuz") and np.isinf(x).any():
        raise ValueError(f"opsets differ on how an infinity becomes {dtype}")
    largest = float(limits_of(dtype).max)
    return np.clip(x.astype(np.float64), -largest, largest).astype(dtype)


def quantisation_along(
    shape: Sequence[int], scales: Array, zero_points: Array, axis: int, block_size: int
) -> tuple[Array, Array]:
    """The scales and the zero points, reshaped so that they broadcast against a tensor of this shape."""
    if scales.size == zero_points.size == 1:
        return scales.reshape(()), zero_points.reshape(())
    axis = checked_axis(axis, len(shape))
    if block_size:
        blocks = np.arange(shape[axis]) // block_size
        return scales.take(blocks, axis), zero_points.take(blocks, axis)
    along = [size if each == axis else 1 for each, size in enumerate(shape)]
    scales, zero_points = (np.broadcast_to(each.ravel(), along[axis]).reshape(along) for each in (scales, zero_points))
    return scales, zero_points


def _quantise(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Array:
    if zero_point is None:
        zero_point = np.zeros(scale.shape, onnx.helper.tensor_dtype_to_np_dtype(output_dtype or onnx.TensorProto.UINT8))
    scale, zero_point = quantisation_along(x.shape, scale, zero_point, axis, block_size)
    working = onnx.helper.tensor_dtype_to_np_dtype(precision or onnx.TensorProto.FLOAT)
    steps = (x.astype(working) / scale.astype(working)).astype(np.float64)
    if not _is_whole(zero_point.dtype):
        return _converted(steps + zero_point.astype(np.float64), zero_point.dtype, saturate)
    limits = limits_of(zero_point.dtype)
    whole = np.rint(steps) + zero_point.astype(np.float64)
    saturated = np.fmin(np.fmax(whole, limits.min), limits.max)  # NaN becomes the minimum, as in ONNX Runtime
    return np.asarray(saturated).astype(zero_point.dtype)


def _constant_of_shape(shape: Array, *, value: Any = None) -> Array:
    number = np.zeros((), np.float32) if value is None else onnx.numpy_helper.to_array(value).reshape(())
    return np.full(_integers(shape), number)


# Reductions


def _reduction(
    function: Callable[..., Array], x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    axes = {checked_axis(axis, x.ndim) for axis in _integers(axes)}
    if not axes and not noop_with_empty_axes:
        axes = range(x.ndim)
    wide = x if _is_whole(x.dtype) else x.astype(np.float64)
    return np.asarray(function(wide, axis=tuple(axes), keepdims=bool(keepdims))).astype(x.dtype)


def _extremes(dtype: Any) -> tuple[Any, Any]:
    """The maximum and the minimum of an empty tensor."""
    if dtype.kind in "iu":
        return limits_of(dtype).min, limits_of(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _mean(x: Array, **how: Any) -> Array:
    total = np.asarray(x.sum(**how))
    count = math.prod(x.shape[axis] for axis in how["axis"])
    if not count:
        raise ValueError("no elements have no mean")
    return _divide(total, np.asarray(count, total.dtype))


def _place_of(
    function: Callable[..., Array], x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Array:
    places = function(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return np.asarray(x.shape[axis] - 1 - places if select_last_index else places, np.int64)


def _cumulative_sum(x: Array, along: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    axis, order = along.item(), slice(None, None, -1 if reverse else 1)
    terms = np.moveaxis(x, axis, 0)[order]
    if exclusive:
        terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]])
    sums = np.cumsum(terms, 0, x.dtype if _is_whole(x.dtype) else np.float64)
    return np.moveaxis(sums[order], 0, axis).astype(x.dtype)


# Moves


def _reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = _integers(shape)
    if min(sizes, default=0) < -1:
        raise ValueError(f"{sizes} is no shape")
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)])


def flat_shape(shape: Sequence[int], axis: int) -> tuple[int, int]:
    """The shape that a Flatten gives."""
    axis = axis if axis == len(shape) else checked_axis(axis, len(shape))
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def split_lengths(size: int, given: Sequence[int], count: int) -> Sequence[int]:
    """The lengths of a Split's `count` outputs. Unless they are `given`, only the last may be shorter."""
    most = ceil_div(size, count)
    lengths = given or [most] * (count - 1) + [size - most * (count - 1)]
    if sum(lengths) != size or len(lengths) != count or any(each < 0 for each in lengths):
        raise ValueError(f"an axis of {size} cannot be split into {lengths} for {count} outputs")
    return lengths


def _split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    lengths = split_lengths(x.shape[axis], _integers(split), num_outputs)
    return list(np.split(x, np.cumsum(lengths)[:-1], axis))


def sliced_places(size: int, start: int, stop: int, step: int) -> Array:
    """The indices that a Slice takes. Unlike in NumPy, a backward slice from before the start takes index 0."""
    start, stop = (each + size if each < 0 else each for each in (start, stop))
    low, high = (-1, size - 1) if step < 0 else (0, size)
    return np.arange(min(max(start, 0), high), min(max(stop, low), high), step)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    starts, ends = _integers(starts), _integers(ends)
    axes, steps = _integers(axes) or range(len(starts)), _integers(steps) or [1] * len(starts)
    for axis, start, stop, step in zip(axes, starts, ends, steps, strict=True):
        x = x.take(sliced_places(x.shape[axis], start, stop, step), axis)
    return x


def _pad(x: Array, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Array:
    padding = np.zeros((x.ndim, 2), np.int64)
    padding[range(x.ndim) if axes is None else _integers(axes)] = np.reshape(pads, (2, -1)).T
    added, removed = np.maximum(padding, 0), np.maximum(-padding, 0)
    if mode == "constant":
        fill = np.zeros((), x.dtype) if value is None else np.asarray(value, x.dtype).reshape(())
        return _cropped(np.pad(x, added, constant_values=fill), removed)
    copying: dict[str, Any] = {"edge": "edge", "reflect": "reflect", "wrap": "wrap"}
    # Crop first, so that no cropped element is copied into the padding.
    padded: Array = np.pad(_cropped(x, removed), added, copying[mode])
    return padded


def _cropped(x: Array, removed: Array) -> Array:
    if (removed.sum(axis=1) > x.shape).any():
        raise ValueError("it crops more than there is")
    return x[tuple(slice(low, size - high) for size, (low, high) in zip(x.shape, removed, strict=True))]


def _tile(x: Array, repeats: Array) -> Array:
    if repeats.shape != (x.ndim,):
        raise ValueError(f"it has {repeats.size} repeats for {x.ndim} axes")
    return np.tile(x, _integers(repeats))


def _element_places(indices: Array, axis: int) -> tuple[Array, ...]:
    """A NumPy index for GatherElements. `indices` may be shorter than the data, and is never broadcast."""
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def _gather_slices(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return np.asarray(x[(*batches, *np.moveaxis(indices, -1, 0))])


def _scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    return _scattered(x, _element_places(indices, axis), updates, reduction)


def _scatter_slices(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    whole = np.zeros(indices.shape[:-1], np.int64)  # indexes a new first axis, since an index tuple may be empty
    return _scattered(x[None], (whole, *np.moveaxis(indices, -1, 0)), updates, reduction).reshape(x.shape)


def _scattered(x: Array, places: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        wide = x.astype(np.int64 if _is_whole(x.dtype) else np.float64)
        totals = _scattered(wide, places, updates.astype(wide.dtype), "add")
        counts = _scattered(np.ones_like(wide), places, np.ones(updates.shape, wide.dtype), "add")
        return (totals // counts if _is_whole(x.dtype) else totals / counts).astype(x.dtype)
    result = x.copy()
    if reduction == "none":
        result[places] = updates
    else:
        _SCATTERING[reduction].at(result, places, updates)
    return result


_OF_ONE_TYPE: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Sum": np.add,
    "Xor": np.logical_xor,
}
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceL2": lambda x, **how: np.sqrt(np.square(x, dtype=np.float64).sum(**how)),
    "ReduceMax": lambda x, **how: x.max(**how, initial=_extremes(x.dtype)[0]),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, **how: x.min(**how, initial=_extremes(x.dtype)[1]),
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{kind: functools.partial(_of_one_type, function) for kind, function in _OF_ONE_TYPE.items()},
    **{kind: functools.partial(_reduction, function) for kind, function in _REDUCTIONS.items()},
    "Abs": lambda x: np.abs(x),
    "ArgMax": functools.partial(_place_of, np.argmax),
    "ArgMin": functools.partial(_place_of, np.argmin),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Ceil": _in_float64(np.ceil),
    "Clip": _clip,
    "Concat": lambda *members, axis: np.concatenate(members, axis, casting="no"),
    "ConstantOfShape": _constant_of_shape,
    "Cos": _in_float64(np.cos),
    "CumSum": _cumulative_sum,
    "Exp": _in_float64(np.exp),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, _integers(shape))).copy(),
    "Flatten": lambda x, *, axis=1: x.reshape(flat_shape(x.shape, axis)),
    "Floor": _in_float64(np.floor),
    "Gather": lambda x, indices, *, axis=0: np.asarray(x.take(indices, axis), x.dtype),
    "GatherElements": lambda x, indices, *, axis=0: x[_element_places(indices, axis)],
    "GatherND": _gather_slices,
    "Identity": lambda x: x,
    "Log": _in_float64(np.log),
    "Mod": _remainder,
    "Neg": lambda x: -x,
    "NonZero": lambda x: np.argwhere(x).T.astype(np.int64),
    "Not": lambda x: np.logical_not(x),
    "Pad": _pad,
    "Pow": _power,
    "QuantizeLinear": _quantise,
    "Range": _range,
    "Reciprocal": _in_float64(np.reciprocal),
    "Relu": lambda x: np.maximum(x, np.zeros((), x.dtype)),
    "Reshape": _reshape,
    "Round": _in_float64(np.rint),
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_slices,
    "Sigmoid": _in_float64(lambda x: 1 / (1 + np.exp(-x))),
    "Sign": lambda x: np.sign(x),
    "Sin": _in_float64(np.sin),
    "Slice": _slice,
    "Split": _split,
    "Sqrt": _in_float64(np.sqrt),
    "Squeeze": lambda x, axes=None: x.squeeze(tuple(_integers(axes)) or None),
    "Tanh": _in_float64(np.tanh),
    "Tile": _tile,
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _integers(axes)),
    "Where": lambda condition, a, b: _of_one_type(lambda x, y: np.where(condition, x, y), a, b),
}
# The operators that are folded. None of them is random, and each takes time in proportion to its tensors.
FOLDED = frozenset(_FUNCTIONS)
