"""Runs a graph without gradients, keeping networks for each model and each range of sizes that it serves."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch

from convplan.codegen.ir.sizes import Sizes
from convplan.torch.compile import explanation
from convplan.torch.compile.programs import Program
from convplan.torch.compile.ranges import Programs
from convplan.torch.compile.regions import BoundRegion


class Models:
    """PyTorch gives one graph to all the models of a class, so they are told apart by their weights."""

    def __init__(self, weight_places: Collection[int], freeze: bool, region_type: type[BoundRegion]) -> None:
        # Unless they are frozen nothing can go stale, and any one weight will do.
        self._is_owner = [False] * (max(weight_places, default=-1) + 1)
        for place in weight_places if freeze else sorted(weight_places)[:1]:
            self._is_owner[place] = True
        self._region_type = region_type
        self._known: dict[tuple[int, ...], tuple[dict[Any, list[BoundRegion]], list[Any]]] = {}

    def run(self, program: Program, sizes: Sizes, values: Sequence[Any]) -> Any:
        bound = self._bound(values)
        # A forked child starts anew: another thread may have been in the middle of a call.
        key = program, os.getpid(), torch.get_num_threads()
        if key not in bound:
            bound[key] = program.bind(values, self._region_type)
        regions = [region.at(sizes) for region in bound[key]] if sizes.given else bound[key]
        results = program.forward(regions, sizes, *values)
        explanation.note(program, regions)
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
        self._module = module
        self._models = Models(weight_places, freeze, BoundRegion)
        self._programs = Programs(module, weight_places, freeze)

    def __call__(self, *values: Any) -> Any:
        found = self._programs.find(values)
        if isinstance(found, str):
            explanation.note_unplanned(found)
            return self._module.forward(*values)
        return self._models.run(*found, values)
