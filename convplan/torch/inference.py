"""Runs a graph without gradients, keeping networks for each model and each set of sizes that it serves."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch

from convplan.torch import explanation, private
from convplan.torch.programs import Program
from convplan.torch.recurring import Recurring, has_symbolic_sizes
from convplan.torch.regions import BoundRegion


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

        def plan(values: Sequence[Any]) -> Program:
            return Program(private.trace(module, values), weight_places, freeze)

        self._module = module
        self._models = Models(weight_places, freeze, BoundRegion)
        self._fixed = None if has_symbolic_sizes(module) else Program(module, weight_places, freeze)
        self._recurring = Recurring(module, plan)

    def __call__(self, *values: Any) -> Any:
        program = self._fixed or self._recurring.planned(values)
        if isinstance(program, str):
            explanation.note_unplanned(program)
            return self._module.forward(*values)
        return self._models.run(program, values)
