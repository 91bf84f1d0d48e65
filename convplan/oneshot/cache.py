"""The bounded caches behind one-shot calls."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from convplan.execution.compiled_layer import CompiledLayer, compile_layer
from convplan.layouts.errors import DescriptorError
from convplan.planning.plan import Plan
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.solvers.registry import SOLVERS


@dataclass
class Slot:
    """A cache entry that its first user fills in.

    Making the value takes arguments, such as arrays, that `lru_cache` would hash and keep alive if it saw them.
    """

    value: Any = None


def _empty_slot(key: Hashable) -> Slot:
    return Slot()


call_slot = functools.lru_cache(maxsize=2048)(_empty_slot)
layers_slot = functools.lru_cache(maxsize=512)(_empty_slot)
gpu_scratch_slot = functools.lru_cache(maxsize=16)(_empty_slot)

# The latest plan made for each layer, whatever its batch, for as long as a cached layer has it.
PLANS: weakref.WeakValueDictionary[str, Plan] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=512)
def first_sizes(key: str) -> list[tuple[int, ...]]:
    """The first image sizes that a filter has met. Callers add to the list."""
    return []


class Layers:
    """Layers of one descriptor and plan: one for each thread that has needed it at the same time.

    Forgetting this object frees their machine code, once the calls that are running have returned.
    """

    def __init__(self, desc: ConvDescriptor, options: Mapping[str, Any], borrowed: Plan | None) -> None:
        self._desc, self._options = desc, options
        first = None
        if borrowed:
            with contextlib.suppress(DescriptorError):  # it does not suit this batch
                first = compile_layer(desc, **{**options, "plan": borrowed})
        self.has_own_plan = first is None
        if first is None:
            first = compile_layer(desc, **options)
        self.plan = first.plan
        self.scratch_size = first.scratch_size
        self._borrowed = borrowed  # keeps it in PLANS
        self._unused = [first]
        self._used: list[CompiledLayer] = []

    @property
    def algorithm(self) -> str:
        """Of the solver of its one pass."""
        name = self.plan.knobs(self._options["passes"])["solver"]
        return next(solver.algorithm for solver in SOLVERS if solver.name == name)

    def take(self) -> tuple[CompiledLayer, bool]:
        """A layer for this thread alone, and whether it has run before."""
        for layers in (self._used, self._unused):
            try:
                return layers.pop(), layers is self._used
            except IndexError:  # a test before `pop` would race with other threads
                pass
        return compile_layer(self._desc, **{**self._options, "plan": self.plan}), False

    def give_back(self, layer: CompiledLayer) -> None:
        """Return a layer from `take`, once it has run."""
        self._used.append(layer)
