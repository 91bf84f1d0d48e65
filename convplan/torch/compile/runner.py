"""Runs an ATen graph as networks, which it keeps for each model and each range of sizes that calls it."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from convplan.codegen.ir.sizes import Sizes
from convplan.frontend.ranges import RangeCache
from convplan.torch import explanation
from convplan.torch.compile.regions import BoundRegion, is_reproducible, operators_in_tf32
from convplan.torch.compile.stitching import StitchedGraph
from convplan.torch.compile.symbolic import Symbols, has_symbolic_sizes


class GraphRunner:
    """The callable that the back end gives PyTorch for one graph. `TrainingRunner` adds gradients."""

    region_type = BoundRegion

    def __init__(self, module: Any, weight_places: Collection[int], freeze: bool) -> None:
        """`weight_places` are the positions of the parameters and buffers among the inputs of `module`."""
        self._module, self._arguments = module, (weight_places, freeze)
        self._symbols = Symbols(module) if has_symbolic_sizes(module) else None
        self._fixed = None if self._symbols else (StitchedGraph(module, *self._arguments), Sizes())
        self._ranges, self._is_reproducible = RangeCache[StitchedGraph](), is_reproducible(module.graph.nodes)
        # PyTorch gives one graph to all the models of a class, so their weights tell them apart. Unless the weights
        # are frozen nothing can go stale, and any one weight will do.
        owners = set(weight_places if freeze else sorted(weight_places)[:1])
        self._is_owner = [place in owners for place in range(max(owners, default=-1) + 1)]
        self._models: dict[tuple[int, ...], tuple[dict[Any, list[BoundRegion]], list[Any]]] = {}

    def __call__(self, *values: Any) -> Any:
        found = self._fixed or self._graph_for_sizes(values)
        if isinstance(found, str):
            explanation.note_unplanned(found)
            return self._module.forward(*values)
        return self._run(*found, values)

    def _graph_for_sizes(self, values: Sequence[Any]) -> tuple[StitchedGraph, Sizes] | str:
        """Return the graph for this call's range and the sizes to run it at, or else the reason to fall back."""
        assert self._symbols
        lengths = self._symbols.values(values)
        found = self._ranges.find(lengths, lambda graph: graph.work)
        if self._is_reproducible:
            return found or self._add_exactly(self._symbols, lengths)
        return found or self._ranges.overflow() or self._add_range(self._symbols, values)

    def _add_exactly(self, symbols: Symbols, lengths: Mapping[str, int]) -> tuple[StitchedGraph, Sizes]:
        """A graph for just these sizes, since the plans for a range would depend on the call that it was made for."""
        graph = StitchedGraph(symbols.module_with(lengths), *self._arguments)
        self._ranges.add(lengths, graph)
        kept = [each for _, each in self._ranges.entries]
        for bound, _ in list(self._models.values()):
            for key, regions in list(bound.items()):
                if key[0] not in kept and not any(region.workspace.is_captured for region in regions):
                    bound.pop(key, None)
        return graph, Sizes()

    def _add_range(self, symbols: Symbols, values: Sequence[Any]) -> tuple[StitchedGraph, Sizes]:
        sizes, lengths = symbols.widest_sizes(values), symbols.values(values)
        graph = StitchedGraph(symbols.module_with(sizes), *self._arguments)
        self._ranges.add({name: size if name in graph.size_names else None for name, size in sizes.items()}, graph)
        return graph, Sizes({name: length for name, length in lengths.items() if name in graph.size_names})

    def _run(self, graph: StitchedGraph, sizes: Sizes, values: Sequence[Any]) -> Any:
        bound = self._regions_of_model(values)
        # A forked child starts anew: another thread may have been in the middle of a call.
        # Dynamo has no guard on cuDNN's flag for TF32, so each call reads it.
        key = graph, os.getpid(), operators_in_tf32() if graph.uses_card else (), torch.get_num_threads()
        if key not in bound:
            bound[key] = graph.bind(values, self.region_type)
        regions = [region.at(sizes) for region in bound[key]] if sizes.given else bound[key]
        results = graph.forward(regions, sizes, *values)
        explanation.note(lambda: graph.describe(regions))
        return results

    def _regions_of_model(self, values: Sequence[Any]) -> dict[Any, list[BoundRegion]]:
        """A model is keyed by the ids of its weights, so its regions are dropped as soon as any of those dies."""
        owners = list(itertools.compress(values, self._is_owner))
        models = self._models  # so that the callbacks do not keep `self` alive
        key = tuple(map(id, owners))
        if key not in models:
            models[key] = {}, [weakref.ref(owner, lambda _: models.pop(key, None)) for owner in owners]
        return models[key][0]
