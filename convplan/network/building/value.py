"""`Value`: a tensor in a graph, whose operators add layers to that graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from convplan.layouts.elements import element
from convplan.layouts.errors import DescriptorError
from convplan.layouts.stored import stored
from convplan.network.building.arithmetic import Arithmetic, working_type
from convplan.network.building.renaming import Renamed
from convplan.problem.companions.pool import PoolDescriptor

if TYPE_CHECKING:
    from convplan.network.building.graph import Graph


def _operator(name: str) -> tuple[Callable[..., Value], Callable[..., Value]]:
    """An operator's method and its reflected method."""

    def method(first: Any, second: Any) -> Any:
        if not all(isinstance(each, Value | Real | np.ndarray | np.generic | list) for each in (first, second)):
            return NotImplemented
        return Arithmetic((first if isinstance(first, Value) else second)._graph).binary(name, first, second)

    return method, lambda second, first: method(first, second)


@stored("Value")
class Value:
    """A tensor in a graph. The methods of `Graph` make them, and so does arithmetic on others."""

    __array_ufunc__ = None  # so that NumPy leaves `array + value` to this class

    def __init__(self, graph: Graph, renamed: Renamed) -> None:
        self._graph = graph
        self._renamed = renamed

    @property
    def shape(self) -> tuple[int, ...]:
        return self._renamed.shape

    @property
    def dtype(self) -> str:
        return self._renamed.variable.element.name

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("div")

    def __neg__(self) -> Value:
        return self.apply("neg")

    def apply(self, *post_ops: Any) -> Value:
        """Apply post-ops that read no residual to each element, as in `x.apply("relu", ("clamp", 0, 6))`."""
        return Arithmetic(self._graph).elementwise(self, *post_ops)

    def astype(self, dtype: Any) -> Value:
        """The same numbers, rounded to a type of float."""
        graph, wanted = self._graph, element(dtype)
        if not wanted.is_float:
            raise DescriptorError(f"dtype={wanted.name!r} is no float; quantise with an ElementwiseDescriptor")
        if wanted.name == self.dtype:
            return self
        renamed = graph._own(self, "value")
        return Value(graph, renamed._replace(variable=graph._builder.cast(renamed.variable, wanted)))

    def sum(self) -> Value:
        """The sum of all elements, with shape (1,). A narrow float is summed into float32."""
        return self._pooled("sum")

    def mean(self) -> Value:
        """The mean of all elements, with the shape and type of `sum`."""
        return self._pooled("average")

    def _pooled(self, kind: str) -> Value:
        """Pool each channel's pixels and then its images, which can use whole vectors, and then the rest."""
        graph = self._graph

        def over_pixels(x: Value) -> Value:
            types = {"dtype": x.dtype, "output_dtype": working_type(x)}
            return graph.add(PoolDescriptor(x.shape, x.shape[2:], kind=kind, **types), input=x)  # type: ignore[arg-type]

        rest = self
        if len(self.shape) > 1 and isinstance(self.shape[1], int):
            rest = graph.reshape(over_pixels(rest), self.shape[:2]) if len(self.shape) > 2 else rest
            if self.shape[0] != 1 and self.shape[1] != 1:
                rest = over_pixels(graph.permute(graph.reshape(rest, (1, *rest.shape)), (0, 2, 1)))
        return graph.reshape(over_pixels(graph.reshape(rest, (1, 1, math.prod(rest.shape)))), (1,))

    def __repr__(self) -> str:
        return f"<Value of shape {self.shape} and type {self.dtype}>"


def graph_of(value: Any, argument: str, **others: Any) -> Graph:
    """The graph of a value. Raises unless the `others`, by their arguments' names, are its values too."""
    if not isinstance(value, Value):
        raise DescriptorError(f"{argument} is a {type(value).__name__}; pass what a method of a Graph returned")
    for name, other in others.items():
        value._graph._own(other, name)
    return value._graph
