"""Arithmetic on values and numbers, with NumPy's broadcasting, as elementwise layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.layouts.checks import is_number
from convplan.layouts.elements import element
from convplan.layouts.errors import DescriptorError, UnsupportedError
from convplan.problem.companions.elementwise import ElementwiseDescriptor

if TYPE_CHECKING:
    from convplan.network.building.graph import Graph, Value

# Ones of the input's shape. They have no gradient, and are NaN only where the input is.
ONES = ("hardtanh", 1, 1)
WITH_NUMBER = {"add": "plus", "sub": "plus", "mul": "times", "div": "divided_by", "prelu": "leaky_relu"}


def working_type(x: Any) -> str:
    """The type in which layers compute on `x`."""
    return "float64" if str(x.dtype) == "float64" else "float32"


def with_one_number(name: str, number: float) -> tuple[str, float]:
    """The post-op that does what `name` does with a residual that is this number."""
    return WITH_NUMBER[name], -number if name == "sub" else number


def with_rank(shape: Sequence[int], least: int) -> tuple[int, ...]:
    """The shape, with ones in front until it has `least` axes."""
    return (1,) * (least - len(shape)) + tuple(shape)


def broadcast_shape(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    pairs = list(zip(with_rank(first, len(second)), with_rank(second, len(first)), strict=True))
    if not all(a == b or 1 in (a, b) for a, b in pairs):
        raise DescriptorError(f"the shapes {tuple(first)} and {tuple(second)} do not broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


class Layers(Protocol):
    """What `broadcast_binary` builds with. A front end has more kinds of operand than `Arithmetic` does."""

    def elementwise(self, x: Any, *post_ops: Any, residual: Any = None, dtype: Any = None) -> Value: ...

    def expanded(self, x: Any, shape: tuple[int, ...]) -> Any: ...


def broadcast_binary(
    layers: Layers, name: str, first: Any, second: Any, shape: tuple[int, ...], dtype: str, first_is_constant: bool
) -> Value:
    """A layer broadcasts only its residual. So where the second operand is the full one, the two change places."""
    is_full = [with_rank(each.shape, len(shape)) == shape for each in (first, second)]
    post_ops: Sequence[Any] = [name]
    if is_full[1] and (first_is_constant or not is_full[0]):
        if name in ("add", "mul", "max", "min", "sub"):
            first, second, post_ops = second, first, ["neg", "add"] if name == "sub" else [name]
        elif name == "div" and not is_full[0]:
            first = layers.elementwise(layers.expanded(second, shape), ONES, "mul", residual=first)
    return layers.elementwise(layers.expanded(first, shape), *post_ops, residual=second, dtype=dtype)


class Arithmetic:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def binary(self, name: str, first: Any, second: Any) -> Value:
        """A post-op with two operands, such as "add". One may be a number or an array."""
        if is_number(second) and name in WITH_NUMBER:
            return self.elementwise(first, with_one_number(name, second))
        if is_number(first) and name == "div":
            return self.elementwise(second, ONES, ("times", first), "div", residual=second)
        if is_number(first) and name in ("add", "sub", "mul"):
            return self.elementwise(second, *["neg"] * (name == "sub"), (WITH_NUMBER[name], first))
        graph = self._graph
        dtype = next(each.dtype for each in (first, second) if hasattr(each, "_graph"))
        first, second = self._as_value(first, dtype), self._as_value(second, dtype)
        if first.dtype != second.dtype:
            raise DescriptorError(f"{first!r} and {second!r} differ in type; convert one with astype")
        graph._own(second, "an operand")
        is_constant = graph._own(first, "an operand").variable.is_constant
        return broadcast_binary(
            self, name, first, second, broadcast_shape(first.shape, second.shape), dtype, is_constant
        )

    def elementwise(self, x: Value, *post_ops: Any, residual: Value | None = None, dtype: Any = None) -> Value:
        if not element(x.dtype).is_float:
            raise DescriptorError(f"{x!r} would be rounded to its type again; convert it with astype('float32')")
        graph, shape = self._graph, with_rank(x.shape, 2)
        operands = {"input": graph.reshape(x, shape)}
        if residual:
            operands["residual"] = graph.reshape(residual, with_rank(residual.shape, len(shape)))
        residual_shape = operands["residual"].shape if residual else None
        desc = ElementwiseDescriptor(shape, post_ops, residual_shape=residual_shape, dtype=x.dtype, output_dtype=dtype)
        return graph.reshape(graph.add(desc, **operands), x.shape)  # type: ignore[arg-type]

    def expanded(self, x: Value, shape: tuple[int, ...]) -> Value:
        """`x` broadcast to `shape`."""
        if with_rank(x.shape, len(shape)) == shape:
            return self._graph.reshape(x, shape)
        if varies(*shape):
            raise UnsupportedError(f"where a shape has a Size, one operand must have the result's shape, here {shape}")
        return self.elementwise(self._graph.constant(np.broadcast_to(1.0, shape), x.dtype), "mul", residual=x)

    def _as_value(self, operand: Any, dtype: str) -> Any:
        if hasattr(operand, "_graph"):
            return operand
        return self._graph.constant(operand if isinstance(operand, list) else np.atleast_1d(operand), dtype)
