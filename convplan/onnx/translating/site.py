"""What the translation of one node has at hand: ways to read its operands, and to add layers to the graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.layouts.errors import UnsupportedError, shown
from convplan.memory.arrays import Array
from convplan.network.building.graph import Graph, Value
from convplan.onnx.reading.dataflow import Dataflow, Op
from convplan.onnx.translating.operands import Filled, Given, Numbers, Quantised, require, require_fixed
from convplan.problem.companions.elementwise import ElementwiseDescriptor

F = TypeVar("F", bound=Callable[..., Any])
FLOATS = ("float32", "float64", "float16", "bfloat16")

# Each takes a site, the node's inputs in order and its attributes by name. So an attribute that it lacks is refused.
TRANSLATIONS: dict[str, Callable[..., Any]] = {}


def translates(*kinds: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(kinds, function))
        return function

    return register


class NeedsData(UnsupportedError):
    """A node cannot be translated until a run supplies the values of one of its inputs."""


class Site:
    """It moves from node to node of one graph."""

    op: Op

    def __init__(self, model: Dataflow, algorithm: str, can_hand_back: bool) -> None:
        """`can_hand_back` says that ONNX Runtime is there for what convplan would do badly."""
        self.model, self.algorithm, self.can_hand_back = model, algorithm, can_hand_back
        self.opset = model.opsets.get("", 0)
        self.graph = Graph()
        self.inputs: dict[str, tuple[str, Value]] = {}  # the role and the value of each given tensor that is read
        self.assumed: dict[str, Array] = {}  # the given tensors whose values are compiled in
        self._widened: dict[str, Value] = {}

    def wants(self, output: int) -> bool:
        return any(self.op.outputs[output : output + 1])

    # Operands

    def tensor(self, x: Any) -> Value:
        """In its own type, with at least one axis."""
        if isinstance(x, Value):
            return x
        if isinstance(x, Quantised) and not isinstance(x.stored, np.ndarray):
            return self.each(x) if x.is_plain else self._dequantised(x)
        require(
            x.dtype.name in (*FLOATS, "int8", "uint8") and math.prod(x.shape) != 0, "on floats and bytes, if not empty"
        )
        if not isinstance(x, Given):
            return self.graph.constant(np.atleast_1d(self.constant(x)), x.dtype)
        if x.name not in self.inputs:
            role, dtype = f"x{len(self.inputs)}", "float16" if x.is_widened else x.dtype
            self.inputs[x.name] = role, self.graph.input(role, x.shape or (1,), dtype)
        value = self.inputs[x.name][1]
        if x.is_widened and x.name not in self._widened:
            self._widened[x.name] = self.each(value, dtype="float32")
        return self._widened[x.name] if x.is_widened else value

    def floats(self, x: Any) -> Value:
        require(str(x.dtype) in FLOATS, "on floats")
        return self.tensor(x)

    def is_constant(self, x: Any) -> bool:
        return isinstance(x.stored if isinstance(x, Quantised) else x, np.ndarray)

    def constant(self, x: Any) -> Array:
        """The values of an operand that must be known in advance."""
        if isinstance(x, Quantised):
            real = (self.constant(x.stored).astype(np.float64) - x.zero_point.astype(np.float64)) * x.scale
            return np.asarray(real, x.dtype)
        if isinstance(x, Numbers | Filled):
            require_fixed(*(x.items.flat if isinstance(x, Numbers) else x.shape))
        if isinstance(x, Given) and not self.can_hand_back:
            if x.example is None:
                raise NeedsData(f"it needs the values of {shown(x.name)}")
            require_fixed(*x.shape)
            return self.assumed.setdefault(x.name, x.example.copy()).astype(x.dtype, copy=False)
        require(isinstance(x, np.ndarray), "where its parameters are constants, or follow from shapes")
        array: Array = x
        return array

    def number(self, x: Any) -> float:
        """Of an attribute or an operand."""
        return x if isinstance(x, float) else self.constant(x).item()

    def integers(self, x: Any) -> list[int]:
        """Of an attribute or an operand. They may be `Size`s."""
        if isinstance(x, list):
            return list(x)
        require(x.dtype.kind == "i", "where sizes and axes are integers")
        numbers: list[int] = (x.items if isinstance(x, Numbers) else self.constant(x)).ravel().tolist()
        return numbers

    def stored(self, role: str, x: Any) -> tuple[Value, dict[str, Any]]:
        """For a layer that reads bytes: what it reads as `role`, and the scale and zero point that go with that."""
        if isinstance(x, Quantised) and x.is_plain:
            return self.tensor(x.stored), quantisation(role, x.scale, x.zero_point)
        return self.floats(x), {}

    # Layers

    def add(self, desc: Any, **operands: Any) -> Value:
        return self.graph.add(desc, name=self.op.name, **operands)

    def companion(self, descriptor: Any, x: Any, *arguments: Any, **keywords: Any) -> Value:
        """Pooling or resizing, which read bytes if they can and write floats."""
        value, operands = self.stored("input", x)
        require_fixed(*value.shape[1:2])
        types = {"dtype": value.dtype, "output_dtype": str(x.dtype), **quantised_roles(operands)}
        return self.add(descriptor(value.shape, *arguments, **types, **keywords), input=value, **operands)

    def each(self, x: Any, *post_ops: Any, residual: Any = None, dtype: Any = None, **operands: Any) -> Value:
        """An elementwise layer. `residual` is broadcast, and `operands` are the result's scale and zero point."""
        require(x.shape, "where its result has an axis")
        shape = _with_rank(x.shape, 2)
        keywords: dict[str, Any] = {"output_dtype": dtype or str(x.dtype)}
        for role, given in {"input": x, "residual": residual}.items():
            if given is not None:
                value, more = self.stored(role, given)
                operands |= {role: self.graph.reshape(value, _with_rank(value.shape, len(shape))), **more}
        if residual is not None:
            keywords |= {"residual_shape": operands["residual"].shape, "residual_dtype": operands["residual"].dtype}
        desc = ElementwiseDescriptor(
            shape, post_ops, dtype=operands["input"].dtype, **keywords, **quantised_roles(operands)
        )
        return self.graph.reshape(self.add(desc, **operands), x.shape)

    def binary(self, name: str, first: Any, second: Any) -> Value:
        """Either may be broadcast, or be a Python number."""
        dtype = (second if isinstance(first, int | float) else first).dtype
        first, second = (np.asarray(each, dtype) if isinstance(each, int | float) else each for each in (first, second))
        if str(first.dtype) != str(second.dtype):
            raise ValueError(f"its operands have types {first.dtype} and {second.dtype}")
        shape = broadcast_shape(first.shape, second.shape)
        first, second = (each.number if isinstance(each, Filled) else each for each in (first, second))
        is_whole = [_with_rank(each.shape, len(shape)) == shape for each in (first, second)]
        if is_whole[1] and (self.is_constant(first) or not is_whole[0]):
            if name in ("add", "mul", "max", "min"):
                first, second = second, first
            elif name == "sub":
                name, first, second = "add", self.each(second, "neg"), first
            elif name == "div" and not is_whole[0]:  # these ones are NaN only where the quotient is
                first = self.binary("mul", self.each(second, ("clamp", 1, 1)), first)
        return self.each(self.expanded(first, shape), name, residual=second)

    def expanded(self, x: Any, shape: tuple[int, ...]) -> Any:
        if _with_rank(x.shape, len(shape)) == shape:
            return x if x.shape == shape else self.reshaped(x, shape)
        require_fixed(*shape)
        return self.each(np.broadcast_to(np.ones((), x.dtype), shape), "mul", residual=x)

    # Rearrangements, which leave bytes as they are

    def moved(self, x: Any, move: Callable[[Value], Value]) -> Any:
        if isinstance(x, Quantised) and x.is_plain:
            return Quantised(move(self.tensor(x.stored)), x.scale.reshape(()), x.zero_point.reshape(()))
        return move(self.tensor(x))

    def reshaped(self, x: Any, shape: Sequence[int]) -> Any:
        require(shape, "where its result has an axis")
        return self.moved(x, lambda value: self.graph.reshape(value, shape))

    def permuted(self, x: Any, order: Sequence[int]) -> Any:
        return self.moved(x, lambda value: self.graph.permute(value, order))

    def to_channels(self, x: Any, axis: int) -> Any:
        """With `axis` in the place of the channels."""
        require_fixed(x.shape[axis])
        if axis == 0:
            return self.reshaped(x, (1, *x.shape))
        return self.permuted(x, [0, axis, *range(1, axis), *range(axis + 1, len(x.shape))])

    def from_channels(self, x: Any, axis: int) -> Any:
        """Undoes `to_channels`."""
        if axis == 0:
            return self.reshaped(x, x.shape[1:])
        return self.permuted(x, [0, *range(2, axis + 1), 1, *range(axis + 1, len(x.shape))])

    def on_pixels(self, x: Any, axis: int, change: Callable[[Any, int], Any]) -> Any:
        """`change` is given a tensor in which `axis` is a spatial one, and its number there."""
        if axis > 1 and not varies(x.shape[1]):
            return change(x, axis)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        changed = change(self.reshaped(x, (math.prod(before), 1, x.shape[axis], math.prod(after))), 2)
        return self.reshaped(changed, (*before, changed.shape[2], *after))

    def _dequantised(self, x: Quantised) -> Value:
        """With a scale for each place along an axis."""
        require(x.is_bytes, "on bytes with float32 scales")
        whole = self.each(replace(x, scale=np.ones((), np.float32), zero_point=np.zeros((), x.stored.dtype)))
        return self.binary("mul", self.binary("sub", whole, x.zero_point.astype(np.float32)), x.scale)


def quantisation(role: str, scale: Array, zero_point: Array) -> dict[str, Any]:
    """Operands of a layer. A zero point of 0 is left out, because layers without are faster."""
    found = {f"{role}_scale": scale.reshape(1)}
    return found | {f"{role}_zero_point": zero_point.reshape(1)} if zero_point.any() else found


def quantised_roles(operands: dict[str, Any]) -> dict[str, Any]:
    """The keywords that give a descriptor the scales and zero points among these operands."""
    endings = {"tensor_scales": "_scale", "zero_points": "_zero_point"}
    return {
        keyword: [role.removesuffix(ending) for role in operands if role.endswith(ending)]
        for keyword, ending in endings.items()
    }


def broadcast_shape(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    pairs = list(zip(_with_rank(first, len(second)), _with_rank(second, len(first)), strict=True))
    if not all(a == b or 1 in (a, b) for a, b in pairs):
        raise ValueError(f"the shapes {tuple(first)} and {tuple(second)} do not broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


def _with_rank(shape: Sequence[int], least: int) -> tuple[int, ...]:
    return (1,) * (least - len(shape)) + tuple(shape)
