"""Constant folding: evaluates nodes that read only constants and shapes, even where a shape has `Size`s."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.sizes import Size, bounds, is_sure, larger, smaller, varies, whole_ratio
from convplan.frontend.operands import Filled, NeedsFixedSizes
from convplan.layouts.errors import BeyondPrecision
from convplan.memory.arrays import Array
from convplan.onnx.reading.dataflow import MEASURING, RESHAPING, Op
from convplan.onnx.reading.evaluation import evaluated
from convplan.onnx.reading.tensors import attributes_of
from convplan.onnx.translating.operands import Numbers, Ratio

# These operators only move the elements of their first input or, for Concat, of all inputs.
MOVING = (*RESHAPING, "Concat", "Expand", "Gather", "Slice", "Split", "Transpose")
_UNARY = ("Abs", "Cast", "Exp", "Identity", "Log", "Neg", "Reciprocal", "Sigmoid", "Sqrt", "Tanh")


class _Overflows(NeedsFixedSizes, BeyondPrecision):
    pass


def measured(op: Op, shape: tuple[int, ...]) -> Any:
    """The result of a Shape or a Size node."""
    assert op.kind in MEASURING
    attributes = attributes_of(op.proto)
    sizes = math.prod(shape) if op.kind == "Size" else shape[attributes.get("start", 0) : attributes.get("end")]
    return _settled(np.array(sizes, object), np.dtype("int64"))


def folded(op: Op, inputs: Sequence[Any], opset: int) -> list[Any]:
    """The node's results. Each input is an array, `Numbers`, `Filled`, or None if it is omitted."""
    given = [each for each in inputs if each is not None]
    if all(isinstance(each, np.ndarray) for each in given):
        return evaluated(op.proto, given, opset)
    first = given[0]
    if op.kind == "ConstantOfShape":
        (number,) = evaluated(op.proto, [np.ones(1, np.int64)], opset)
        return [Filled(number.reshape(()), tuple(first.items.tolist()))]
    if op.kind in _UNARY and isinstance(first, Filled):
        return [first._replace(number=evaluated(op.proto, [first.number], opset)[0])]
    found = None
    if not any(isinstance(each, Filled) for each in given):
        found = _moved(op, given, opset) if op.kind in MOVING else _computed(op, given)
    if found is None:
        raise NeedsFixedSizes
    return found


def _moved(op: Op, given: Sequence[Any], opset: int) -> list[Any] | None:
    """Evaluate the operator on the indices of the elements, then look the elements up. None if that is impossible."""
    count = len(given) if op.kind == "Concat" else 1
    if not all(map(_is_array, given[count:])):
        return None
    items: list[Any] = []
    places = []
    for each in given[:count]:
        places.append(np.arange(math.prod(each.shape)).reshape(each.shape) + len(items))
        items += _items(each).flat
    moved = evaluated(op.proto, [*map(np.asarray, places), *given[count:]], opset)
    return [_settled(np.array(items, object)[each], given[0].dtype) for each in moved]


def _computed(op: Op, given: Sequence[Any]) -> list[Any] | None:
    dtype = np.dtype(bool) if op.kind in _COMPARISONS else given[-1].dtype
    if op.kind == "Cast":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(attributes_of(op.proto)["to"])
    function = _ARITHMETIC.get(_BY_TYPE.get((op.kind, dtype.kind), op.kind))
    operands = np.broadcast_arrays(*map(_items, given))
    rows = list(zip(*(map(_whole, each.flat) for each in operands), strict=True))
    if function is None or function.__code__.co_argcount != len(given) or any(None in row for row in rows):
        return None
    results = [_with_ratio(op.kind, dtype, *row) if Ratio in map(type, row) else function(*row) for row in rows]
    if any(each is None for each in results):
        return None
    if not all(_holds(dtype, each) for each in results if each is not None):
        raise NeedsFixedSizes if dtype.kind == "b" else _Overflows
    return [_settled(np.array(results, object).reshape(operands[0].shape), dtype)]


def _quotient(a: int, b: int) -> int | Ratio | None:
    if b > 0 and a // b * b == a:
        return a // b
    return Ratio(a, b) if b > 0 and varies(a) else None


def _with_ratio(kind: str, dtype: Any, *operands: Any) -> int | Ratio | None:
    """Add a whole number to a ratio, or round it. That is how models work out the padding for a stride."""
    ratio, *others = sorted(operands, key=lambda each: not isinstance(each, Ratio))
    assert isinstance(ratio, Ratio)
    top, bottom = ratio.numerator, ratio.denominator
    if kind in ("Add", "Sub") and not isinstance(others[0], Ratio):
        first, second = (top if each is ratio else each * bottom for each in operands)
        total = first + second if kind == "Add" else first - second
        # A difference is small, but keeps the error of its operands.
        is_larger = _magnitude(total) * 2 >= _magnitude(top)
        return Ratio(total, bottom, 2 * ratio.roundings + 1) if is_larger and varies(total) else None
    if kind == "Ceil":
        return ceil_div(top, bottom)
    truncates = kind == "Cast" and dtype.kind in "iu" and is_sure(top >= 0)
    return top // bottom if kind == "Floor" or truncates else None


def _magnitude(number: int) -> int:
    return max(map(abs, bounds(number)))


def _divided(function: Callable[[int, int], int]) -> Callable[[int, int], int | None]:
    """ONNX divides towards zero and a `Size` rounds down, so the two agree only where nothing is negative."""
    return lambda a, b: function(a, b) if is_sure(a >= 0) and is_sure(b > 0) else None


def _decided(holds: Any, fails: Any) -> bool | None:
    return True if is_sure(holds) else False if is_sure(fails) else None


_COMPARISONS: dict[str, Callable[..., bool | None]] = {
    "Equal": lambda a, b: True if a == b else False if is_sure(a < b) or is_sure(a > b) else None,
    "Less": lambda a, b: _decided(a < b, a >= b),
    "Greater": lambda a, b: _decided(a > b, a <= b),
    "LessOrEqual": lambda a, b: _decided(a <= b, a > b),
    "GreaterOrEqual": lambda a, b: _decided(a >= b, a < b),
}
_BY_TYPE = {("Div", "f"): "Div of floats", ("Cast", "b"): "Cast to bool"}  # by the kind of the result's type
# The operands are whole numbers or `Size`s, whatever their type. A function gives None if it cannot tell the result.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Cast", "Floor", "Ceil"), lambda a: a),
    "Neg": lambda a: -a,
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": _divided(operator.floordiv),
    "Div of floats": lambda a, b: whole_ratio(a, b) if varies(b) else _quotient(a, b),
    "Mod": _divided(operator.mod),
    "Min": lambda a, b: smaller(a, b),
    "Max": lambda a, b: larger(a, b),
    **_COMPARISONS,
    "Cast to bool": lambda a: None if (is_zero := _COMPARISONS["Equal"](a, 0)) is None else not is_zero,
    "Where": lambda condition, a, b: a if condition else b,
}


def _whole(number: Any) -> Any:
    if isinstance(number, Size | Ratio):
        return number
    return int(number) if math.isfinite(number) and number % 1 == 0 else None


def _holds(dtype: Any, number: int | Ratio) -> bool:
    """Whether this type represents the number exactly, in every run, or a ratio between the same two integers."""
    if isinstance(number, Ratio):
        return _holds(dtype, 2 * number.roundings * _magnitude(number.numerator))
    low, high = bounds(number) if varies(number) else (number, number)
    if dtype.kind in "iu":
        return bool(np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)
    if dtype.kind == "f":
        return bool(max(-low, high) <= 2 ** (np.finfo(dtype).nmant + 1))
    return dtype.kind == "b" and not varies(number)


def _is_array(operand: Any) -> bool:
    return isinstance(operand, np.ndarray)


def _items(operand: Any) -> Array:
    return operand.items if isinstance(operand, Numbers) else operand.astype(object)


def _settled(items: Any, dtype: Any) -> Any:
    """A plain array if no element is a `Size`, and otherwise `Numbers`."""
    items = np.asarray(items, object)
    numbers = Numbers(items, dtype)
    return numbers if varies(*numbers.sizes) else items.astype(dtype)
