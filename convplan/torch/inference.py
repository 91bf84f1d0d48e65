"""Runs a fused graph without gradients, keeping steps for each model and each set of sizes that it serves."""

from __future__ import annotations

import collections
import os
import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from convplan.torch import freezing, ops
from convplan.torch.fusion import Fusion, fuse, operands
from convplan.torch.steps import Memory, OneShotStep, PreparedStep

_CALLS_BEFORE_PREPARING = 3  # with the same values of a graph's symbolic sizes
_MOST_PREPARED = 4  # sets of sizes for one model
_MOST_COUNTED = 1024  # sets of sizes whose calls are counted


class _Prepared:
    """A graph's layers and memory for one set of sizes and one model. Calls take turns."""

    def __init__(self, fusions: Sequence[Fusion]) -> None:
        memory = Memory()
        self.steps = [PreparedStep(fusion, memory) for fusion in fusions]
        self.lock = threading.Lock()


class _Model:
    """All that a graph keeps for one model."""

    def __init__(self, fusions: Sequence[Fusion], derived: Sequence[Any], watchers: Sequence[Any]) -> None:
        self.derived = derived  # what a frozen graph computes once
        self.one_shot = [OneShotStep(fusion) for fusion in fusions]
        self.prepared: dict[Any, _Prepared] = {}
        self._watchers = watchers  # weak references, which call back only while they live


class InferenceGraph:
    """PyTorch gives one graph to all the models of a class, so it tells them apart by their weights."""

    def __init__(self, module: Any, weights: Collection[Any], freeze: bool) -> None:
        """`weights` are the inputs of `module` that are parameters or buffers."""
        inputs = module.graph.find_nodes(op="placeholder")
        constants = freezing.constant_nodes(module.graph, weights) if freeze else set()
        found = fuse(module.graph, constants)
        read = []
        for node in found:
            read += operands(node).weights
        frozen = [node for node in dict.fromkeys(read) if node in constants]
        owners = [node for node in freezing.ancestors(module.graph, frozen) if node in weights]
        if not owners:  # nothing can go stale, so any one weight will do
            owners = [node for node in read if node in weights][:1]
        self._derive = freezing.hoist(module, [node for node in frozen if node not in weights], list(found))
        module.recompile()

        self._forward = module.forward
        self._fusions = list(found.values())
        self._can_prepare = bool(found) and all(_can_prepare(node.meta["val"]) for node in found)
        self._owners = [inputs.index(node) for node in owners]
        self._sizes = [place for place, node in enumerate(inputs) if _is_symbolic(node.meta.get("val"))]
        self._models: dict[tuple[int, ...], _Model] = {}
        self._calls: collections.Counter[Any] = collections.Counter()

    def __call__(self, *values: Any) -> Any:
        model = self._model(values)
        sizes = [getattr(values[place], "shape", values[place]) for place in self._sizes]
        # A forked child prepares anew: another thread may have been in the middle of a call.
        key = os.getpid(), torch.get_num_threads(), *sizes
        prepared = model.prepared.get(key)
        if prepared is None:
            if not (self._can_prepare and len(model.prepared) < _MOST_PREPARED and self._has_recurred(key)):
                return self._forward(model.derived, model.one_shot, *values)
            prepared = model.prepared[key] = _Prepared(self._fusions)
        with prepared.lock, ops.TENSORS.at_work(None):
            try:
                return self._forward(model.derived, prepared.steps, *values)
            except BaseException:
                model.prepared.pop(key, None)  # it may be half made
                raise

    def _model(self, values: Sequence[Any]) -> _Model:
        """The model with these weights. It is keyed by their ids, so it is dropped as soon as any of them dies."""
        owners = [values[place] for place in self._owners]
        models = self._models  # so that the callbacks do not keep `self` alive
        key = tuple(map(id, owners))
        model = models.get(key)
        if model is None:
            watchers = [weakref.ref(owner, lambda _: models.pop(key, None)) for owner in owners]
            model = models[key] = _Model(self._fusions, self._derive(None, *values), watchers)
        return model

    def _has_recurred(self, key: Any) -> bool:
        if not self._sizes:
            return True
        if torch.are_deterministic_algorithms_enabled():
            return False  # a prepared graph rounds differently
        if len(self._calls) > _MOST_COUNTED:
            self._calls.clear()
        self._calls[key] += 1
        return self._calls[key] >= _CALLS_BEFORE_PREPARING


def _is_symbolic(value: Any) -> bool:
    return any(isinstance(size, torch.SymInt) for size in getattr(value, "shape", [value]))


def _can_prepare(result: Any) -> bool:
    return result.is_cpu and not free_unbacked_symbols(result) and not statically_known_true(result.shape[0] == 0)
