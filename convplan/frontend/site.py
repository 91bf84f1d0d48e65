"""`Site`: the building blocks from which the operators of this package are made.

An operator is a function such as `softmax(site, x, axis)`, which adds layers to the graph and returns the result.
Its tensors may have any rank, and may be `Value`s, constant arrays or `Quantised`. An operator that cannot take its
operands raises a `ConvPlanError`, and the front end then falls back for that node.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.frontend.operands import (
    FLOATS,
    Filled,
    Quantised,
    Truth,
    is_constant,
    require,
    require_fixed,
    require_storable,
)
from convplan.frontend.origins import made_by, origin_of
from convplan.layouts.errors import DescriptorError
from convplan.memory.arrays import Array
from convplan.network.building.arithmetic import broadcast_binary, broadcast_shape, with_rank, working_type
from convplan.network.building.graph import Graph, Value
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.companions.resize import ResizeDescriptor


class Site:
    """The place in a `Graph` where one node of a model is translated. Each front end has a subclass."""

    op: Any  # the model's node. The layers that it becomes carry its `name` in `explain()`
    precision: str | None = None  # of those layers, if it is not the network's

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @property
    def is_trained(self) -> bool:
        """Whether the graph will have a backward pass."""
        return bool(self.graph._gradients)

    # Operands

    def tensor(self, x: Any) -> Value:
        """An operand as a `Value` of its own type, with at least one axis."""
        if isinstance(x, Value):
            return x
        if isinstance(x, Quantised) and not is_constant(x):
            return self.elementwise(x) if x.is_plain else self._dequantised_per_axis(x)
        require_storable(x)
        return self.graph.constant(np.atleast_1d(self.constant(x)), x.dtype)

    def floats(self, x: Any) -> Value:
        require(str(x.dtype) in FLOATS, "on floats")
        return self.tensor(x)

    def ones_and_zeros(self, x: Any) -> Any:
        """A tensor of booleans as float32."""
        require(x.dtype == bool, "on booleans")
        if not isinstance(x, Truth):
            return self.constant(x).astype(np.float32)
        if x.numbers.dtype == "float32":
            return x.numbers
        return self.elementwise(x, ("clamp", 0, 1), dtype="float32")  # any byte but zero is true

    def constant(self, x: Any) -> Array:
        """The elements of an operand that must be known before the graph runs."""
        if isinstance(x, Quantised):
            real = (self.constant(x.stored).astype(np.float64) - x.zero_point.astype(np.float64)) * x.scale
            return np.asarray(real, x.dtype)
        if isinstance(x, Filled):
            require_fixed(*x.shape)
        require(isinstance(x, np.ndarray), "where its parameters are constants, or follow from shapes")
        array: Array = x
        return array

    def _stored(self, role: str, x: Any) -> tuple[Value, dict[str, Any]]:
        """What a layer that can read 8 bits takes as `role`, and the scale and zero point that go with it."""
        if isinstance(x, Quantised) and x.is_plain:
            return self.tensor(x.stored), quantisation(role, x.scale, x.zero_point)
        return x.numbers if isinstance(x, Truth) else self.floats(x), {}

    def _dequantised_per_axis(self, x: Quantised) -> Value:
        require(x.is_bytes, "on bytes with float32 scales")
        whole = self.elementwise(replace(x, scale=np.ones((), np.float32), zero_point=np.zeros((), x.stored.dtype)))
        return self.binary("mul", self.binary("sub", whole, x.zero_point.astype(np.float32)), x.scale)

    # Layers

    def add(self, desc: Any, **operands: Any) -> Value:
        return self.graph.add(desc, name=self.op.name, precision=self.precision, **operands)

    def companion(self, descriptor: Any, x: Any, *arguments: Any, **keywords: Any) -> Value:
        """A pooling or resizing layer. It reads a quantised `x` in 8 bits if it can, and writes floats."""
        value, operands = self._stored("input", x)
        require_fixed(*value.shape[1:2])
        types = {"dtype": value.dtype, "output_dtype": str(x.dtype), **_quantised_roles(operands)}
        return self.add(descriptor(value.shape, *arguments, **types, **keywords), input=value, **operands)

    def elementwise(self, x: Any, *post_ops: Any, residual: Any = None, dtype: Any = None, **operands: Any) -> Value:
        """Apply `post_ops` to each element. `residual` is broadcast; `operands` hold the result's quantisation."""
        require(x.shape, "where its result has an axis")
        shape = with_rank(x.shape, 2)
        keywords: dict[str, Any] = {"output_dtype": dtype or str(x.dtype)}
        for role, given in {"input": x, "residual": residual}.items():
            if given is not None:
                value, more = self._stored(role, given)
                operands |= {role: self.graph.reshape(value, with_rank(value.shape, len(shape))), **more}
        if residual is not None:
            keywords |= {"residual_shape": operands["residual"].shape, "residual_dtype": operands["residual"].dtype}
        keywords |= _quantised_roles(operands)
        desc = ElementwiseDescriptor(shape, post_ops, dtype=operands["input"].dtype, **keywords)
        return self.graph.reshape(self.add(desc, **operands), x.shape)

    def cast(self, x: Any, dtype: str) -> Any:
        return x if str(x.dtype) == dtype else self.elementwise(x, dtype=dtype)

    def binary(self, name: str, first: Any, second: Any) -> Value:
        """A post-op with two operands, such as "add". Both are broadcast, and one may be a Python number."""
        tensor = second if isinstance(first, int | float) else first
        if not isinstance(second, int | float) and str(second.dtype) != str(tensor.dtype):
            raise DescriptorError(f"its operands have types {first.dtype} and {second.dtype}")
        first, second = (
            np.asarray(each, working_type(tensor)) if isinstance(each, int | float) else each
            for each in (first, second)
        )
        for result, vector in ((first, second), (second, first)) if name == "add" else ():
            if origin_of(result).operator == "rows" and vector.shape == result.shape[-1:]:  # a linear layer's bias
                return self.graph.reshape(self.binary(name, origin_of(result).operands[0], vector), result.shape)
        shape, given = broadcast_shape(first.shape, second.shape), (first, second)
        first, second = (each.number if isinstance(each, Filled) else each for each in (first, second))
        result = broadcast_binary(self, name, first, second, shape, str(tensor.dtype), is_constant(first))
        return made_by(result, name, *given)

    def expanded(self, x: Any, shape: tuple[int, ...]) -> Any:
        """`x` broadcast to `shape`."""
        sizes = with_rank(x.shape, len(shape))
        if sizes != shape and not varies(*shape):
            ones = self.graph.constant(np.broadcast_to(np.float32(1), shape), self.tensor(x).dtype)
            return self.elementwise(ones, "mul", residual=x)
        x = x if x.shape == sizes else self.reshaped(x, sizes)
        for axis, size in enumerate(shape):
            if sizes[axis] != size:  # a constant of ones cannot have a size that varies
                x = self.on_pixels(x, axis, functools.partial(self._repeated, size))
        return x

    def _repeated(self, times: int, x: Any, axis: int) -> Any:
        size = [times if each == axis else old for each, old in enumerate(x.shape)][2:]
        return self.selected(ResizeDescriptor, x, size)

    # Rearrangements, which keep a quantised tensor in 8 bits

    def moved(self, x: Any, move: Callable[[Value], Value]) -> Any:
        """Apply `move`, which rearranges elements without changing them."""
        if isinstance(x, Quantised) and x.is_plain:
            return Quantised(move(self.tensor(x.stored)), x.scale.reshape(()), x.zero_point.reshape(()))
        return move(self.tensor(x))

    def selected(self, descriptor: Any, x: Any, *arguments: Any, **keywords: Any) -> Any:
        """A layer whose outputs are copies of inputs, such as max pooling or nearest resizing."""

        def layer(value: Value) -> Value:
            return self.add(descriptor(value.shape, *arguments, dtype=value.dtype, **keywords), input=value)

        require_fixed(x.shape[1])
        return self.moved(x, layer)

    def reshaped(self, x: Any, shape: Sequence[int]) -> Any:
        require(shape, "where its result has an axis")
        return made_by(self.moved(x, lambda value: self.graph.reshape(value, shape)), "reshape", x)

    def permuted(self, x: Any, order: Sequence[int]) -> Any:
        return self.moved(x, lambda value: self.graph.permute(value, order))

    def to_channels(self, x: Any, axis: int) -> Any:
        """`x` with `axis` moved to axis 1, for the layers that work along the channels."""
        require_fixed(x.shape[axis])
        if axis == 0:
            return self.reshaped(x, (1, *x.shape))
        return self.permuted(x, [0, axis, *range(1, axis), *range(axis + 1, len(x.shape))])

    def from_channels(self, x: Any, axis: int) -> Any:
        """Undo `to_channels`."""
        if axis == 0:
            return self.reshaped(x, x.shape[1:])
        return self.permuted(x, [0, *range(2, axis + 1), 1, *range(axis + 1, len(x.shape))])

    def on_pixels(self, x: Any, axis: int, change: Callable[[Any, int], Any]) -> Any:
        """Apply a spatial layer along any axis. `change` gets a view in which that axis is spatial, and its number."""
        if axis > 1 and not varies(x.shape[1]):
            return change(x, axis)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        changed = change(self.reshaped(x, (math.prod(before), 1, x.shape[axis], math.prod(after))), 2)
        return self.reshaped(changed, (*before, changed.shape[2], *after))


def quantisation(role: str, scale: Array, zero_point: Array) -> dict[str, Any]:
    """The scale and zero point of `role`, as operands. A zero point of 0 is left out, which makes a faster layer."""
    found = {f"{role}_scale": scale.reshape(1)}
    return found | {f"{role}_zero_point": zero_point.reshape(1)} if zero_point.any() else found


def _quantised_roles(operands: dict[str, Any]) -> dict[str, Any]:
    """The descriptor keywords that declare the scales and zero points among these operands."""
    endings = {"tensor_scales": "_scale", "zero_points": "_zero_point"}
    return {
        keyword: [role.removesuffix(ending) for role in operands if role.endswith(ending)]
        for keyword, ending in endings.items()
    }
