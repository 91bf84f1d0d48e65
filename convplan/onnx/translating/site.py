"""`OnnxSite`, which adds ONNX's kinds of operand to the shared `Site`, and the table of translated operators."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from convplan.frontend.operands import Truth, require, require_fixed, require_storable
from convplan.frontend.site import Site
from convplan.layouts.errors import UnsupportedError, shown
from convplan.memory.arrays import Array
from convplan.network.building.graph import Graph, Value
from convplan.onnx.reading.dataflow import Op, Wiring
from convplan.onnx.translating.operands import Given, Numbers

F = TypeVar("F", bound=Callable[..., Any])

# Each function takes a site, the node's inputs in order and its attributes by name. A node with an attribute that the
# function lacks is therefore refused.
TRANSLATIONS: dict[str, Callable[..., Any]] = {}


def translates(*kinds: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(kinds, function))
        return function

    return register


class NeedsData(UnsupportedError):
    """A node cannot be translated until a run supplies the values of one of its inputs."""


class OnnxSite(Site):
    """Builds one graph from a model's nodes. `op` is the node that is being translated."""

    op: Op

    def __init__(self, model: Wiring, algorithm: str, can_hand_back: bool) -> None:
        """`can_hand_back` says that ONNX Runtime is available for the nodes that convplan would run badly."""
        super().__init__(Graph())
        self.model, self.algorithm, self.can_hand_back = model, algorithm, can_hand_back
        self.opset = model.opsets.get("", 0)
        self.inputs: dict[str, tuple[str, Value]] = {}  # the role and the value of each `Given` tensor that is read
        self.assumed: dict[str, Array] = {}  # the `Given` tensors whose values are compiled in
        self._widened: dict[str, Value] = {}

    def within(self, branch: Wiring) -> OnnxSite:
        """A site that adds the nodes of a branch to the same graph."""
        inner = copy.copy(self)
        inner.model = branch
        return inner

    def is_known(self, x: Any) -> bool:
        """Whether nodes on it are folded. Without a fallback that includes settings, such as a sample rate."""
        if isinstance(x, Given) and not self.can_hand_back:
            return (x.shape == () and x.dtype == bool) or (math.prod(x.shape) == 1 and x.dtype in ("int32", "int64"))
        return isinstance(x, np.ndarray | Numbers)

    def tensor(self, x: Any) -> Value:
        """A `Given` tensor becomes an input of the graph when it is first read."""
        if not isinstance(x, Given):
            return super().tensor(x)
        require_storable(x)
        if x.name not in self.inputs:
            role, dtype = f"x{len(self.inputs)}", "float16" if x.is_widened else x.dtype
            self.inputs[x.name] = role, self.graph.input(role, x.shape or (1,), dtype)
        value = self.inputs[x.name][1]
        if x.is_widened and x.name not in self._widened:
            self._widened[x.name] = self.cast(value, "float32")
        return self._widened[x.name] if x.is_widened else value

    def ones_and_zeros(self, x: Any) -> Any:
        if isinstance(x, Given) and x.dtype == bool:
            require(x.shape, "where its result has an axis")
            x = Truth(self.tensor(x._replace(dtype=np.dtype("uint8"))))
        return super().ones_and_zeros(x)

    def constant(self, x: Any) -> Array:
        """Without a fallback, a `Given` tensor counts as a constant, and a run with other values compiles again."""
        if isinstance(x, Numbers):
            require_fixed(*x.sizes)
        if isinstance(x, Given) and not self.can_hand_back:
            if x.example is None:
                raise NeedsData(f"it needs the values of {shown(x.name)}")
            require_fixed(*x.shape)
            return self.assumed.setdefault(x.name, x.example.copy()).astype(x.dtype, copy=False)
        return super().constant(x)

    def number(self, x: Any) -> float:
        """A scalar, which older opsets give as an attribute and newer ones as an input."""
        return x if isinstance(x, float) else self.constant(x).item()

    def integers(self, x: Any) -> list[int]:
        """A list of integers or `Size`s, from an attribute or an input."""
        if isinstance(x, list):
            return list(x)
        require(x.dtype.kind == "i", "where sizes and axes are integers")
        numbers: list[int] = (x.items if isinstance(x, Numbers) else self.constant(x)).ravel().tolist()
        return numbers
