"""A graph with symbolic sizes is planned as networks only for the values of them that keep coming back."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

T = TypeVar("T")

_CALLS_BEFORE_PLANNING = 3  # with the same values of a graph's symbolic sizes
_MOST_PLANNED = 4  # sets of sizes
_MOST_COUNTED = 1024  # sets of sizes whose calls are counted


class Recurring(Generic[T]):
    def __init__(self, module: Any, plan: Callable[[Sequence[Any]], T | str]) -> None:
        """`plan` takes the inputs of one call. A string from it is the reason why they cannot be planned."""
        inputs = module.graph.find_nodes(op="placeholder")
        self._places = [place for place, node in enumerate(inputs) if is_symbolic(_traced(node))]
        traced = map(_traced, module.graph.nodes)
        self._follows_data = any(is_symbolic(value) and free_unbacked_symbols(value) for value in traced)
        self._plan = plan
        self._planned: dict[Any, T | str] = {}  # by the sizes
        self._calls: collections.Counter[Any] = collections.Counter()

    def planned(self, values: Sequence[Any]) -> T | str:
        """What `plan` made for the sizes of these inputs, or else the reason why there is nothing."""
        sizes = tuple([_sizes_of(values[place]) for place in self._places])
        if sizes not in self._planned:
            if reason := self._why_not_yet(sizes):
                return reason
            self._planned[sizes] = self._plan(values)
        return self._planned[sizes]

    def _why_not_yet(self, sizes: Any) -> str | None:
        if self._follows_data:
            return "some of its sizes depend on its data"
        if len(self._planned) >= _MOST_PLANNED:
            return f"it already has networks for {_MOST_PLANNED} sets of sizes"
        if torch.are_deterministic_algorithms_enabled():
            return "its sizes may change, and with deterministic algorithms a later call must not round differently"
        if len(self._calls) > _MOST_COUNTED:
            self._calls.clear()
        self._calls[sizes] += 1
        if self._calls[sizes] < _CALLS_BEFORE_PLANNING:
            return f"its sizes may change, and it has met these fewer than {_CALLS_BEFORE_PLANNING} times"
        return None


def has_symbolic_sizes(module: Any) -> bool:
    return any(is_symbolic(_traced(node)) for node in module.graph.nodes)


def is_symbolic(value: Any) -> bool:
    numbers = [*value.shape, *value.stride()] if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in numbers)


def _traced(node: Any) -> Any:
    """AOTAutograd and Dynamo each have their own name for it."""
    return node.meta.get("val", node.meta.get("example_value"))


def _sizes_of(value: Any) -> Any:
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else value
