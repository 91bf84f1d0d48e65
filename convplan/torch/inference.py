"""Runs a graph without gradients, keeping networks for each model and each set of sizes that it serves."""

from __future__ import annotations

import collections
import itertools
import os
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from convplan.torch import explanation, private
from convplan.torch.programs import Program
from convplan.torch.regions import BoundRegion

_CALLS_BEFORE_PLANNING = 3  # with the same values of a graph's symbolic sizes
_MOST_PLANNED = 4  # sets of sizes
_MOST_COUNTED = 1024  # sets of sizes whose calls are counted


class Models:
    """PyTorch gives one graph to all the models of a class, so they are told apart by their weights."""

    def __init__(self, weight_places: Collection[int], freeze: bool, region_type: type[BoundRegion]) -> None:
        # Unless they are frozen nothing can go stale, and any one weight will do.
        self._is_owner = [False] * (max(weight_places, default=-1) + 1)
        for place in weight_places if freeze else sorted(weight_places)[:1]:
            self._is_owner[place] = True
        self._region_type = region_type
        self._known: dict[tuple[int, ...], tuple[dict[Any, list[BoundRegion]], list[Any]]] = {}

    def run(self, program: Program, values: Sequence[Any]) -> Any:
        bound = self._bound(values)
        # A forked child starts anew: another thread may have been in the middle of a call.
        key = program, os.getpid(), torch.get_num_threads()
        if key not in bound:
            bound[key] = program.bind(values, self._region_type)
        results = program.forward(bound[key], *values)
        explanation.note(program, bound[key])
        return results

    def _bound(self, values: Sequence[Any]) -> dict[Any, list[BoundRegion]]:
        """For the model with these weights. It is keyed by their ids, so it is dropped as soon as any of them dies."""
        owners = list(itertools.compress(values, self._is_owner))
        known = self._known  # so that the callbacks do not keep `self` alive
        key = tuple(map(id, owners))
        if key not in known:
            known[key] = {}, [weakref.ref(owner, lambda _: known.pop(key, None)) for owner in owners]
        return known[key][0]


class InferenceGraph:
    def __init__(self, module: Any, weight_places: Collection[int], freeze: bool) -> None:
        """`weight_places` are those of the inputs of `module` that are parameters or buffers."""
        self._module, self._weight_places, self._freeze = module, weight_places, freeze
        traced = [node.meta.get("val") for node in module.graph.nodes]
        inputs = module.graph.find_nodes(op="placeholder")
        self._sizes = [place for place, node in enumerate(inputs) if is_symbolic(node.meta.get("val"))]
        self._follows_data = any(is_symbolic(value) and free_unbacked_symbols(value) for value in traced)
        self._models = Models(weight_places, freeze, BoundRegion)
        self._programs: dict[Any, Program] = {}  # by the symbolic sizes
        self._calls: collections.Counter[Any] = collections.Counter()
        if not (self._sizes or self._follows_data):
            self._programs[()] = Program(module, weight_places, freeze)

    def __call__(self, *values: Any) -> Any:
        sizes = tuple([_sizes_of(values[place]) for place in self._sizes])
        if sizes not in self._programs:
            if reason := self._why_not_planned(sizes):
                explanation.note_unplanned(reason)
                return self._module.forward(*values)
            self._programs[sizes] = Program(private.trace(self._module, values), self._weight_places, self._freeze)
        return self._models.run(self._programs[sizes], values)

    def _why_not_planned(self, sizes: Any) -> str | None:
        if self._follows_data:
            return "some of its sizes depend on its data"
        if len(self._programs) >= _MOST_PLANNED:
            return f"it already has networks for {_MOST_PLANNED} sets of sizes"
        if torch.are_deterministic_algorithms_enabled():
            return "its sizes may change, and with deterministic algorithms a later call must not round differently"
        if len(self._calls) > _MOST_COUNTED:
            self._calls.clear()
        self._calls[sizes] += 1
        if self._calls[sizes] < _CALLS_BEFORE_PLANNING:
            return f"its sizes may change, and it has met these fewer than {_CALLS_BEFORE_PLANNING} times"
        return None


def is_symbolic(value: Any) -> bool:
    numbers = [*value.shape, *value.stride()] if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in numbers)


def _sizes_of(value: Any) -> Any:
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else value
