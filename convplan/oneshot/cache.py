"""The bounded caches behind one-shot calls."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from convplan.codegen.ir.sizes import Sizes
from convplan.execution.compiled_layer import CompiledLayer, compile_layer
from convplan.layouts.errors import DescriptorError
from convplan.planning.plan import Plan
from convplan.problem.conv_descriptor import ConvDescriptor


@dataclass
class CacheSlot:
    """A cache entry that its first user fills in.

    Making the value takes arguments, such as arrays, that `lru_cache` would hash and keep alive if it saw them.
    """

    value: Any = None


def _empty_slot(key: Hashable) -> CacheSlot:
    return CacheSlot()


call_slot = functools.lru_cache(maxsize=2048)(_empty_slot)
family_slot = functools.lru_cache(maxsize=512)(_empty_slot)
layers_slot = functools.lru_cache(maxsize=512)(_empty_slot)

# The latest plan made for each layer, whatever its batch, for as long as a cached layer has it.
PLANS: weakref.WeakValueDictionary[str, Plan] = weakref.WeakValueDictionary()


class Layers:
    """One compiled layer at one size, with a copy for each thread that runs it at the same time as another.

    Dropping this object frees its machine code, once the calls that are running have returned.
    """

    def __init__(self, layer: CompiledLayer, sizes: Sizes | None = None, borrowed: Plan | None = None) -> None:
        """`sizes` are given if the layer takes a range. `borrowed` is its plan, if that was made for another batch."""
        self.layer, self._sizes = layer, sizes or Sizes()
        self.plan = layer.plan
        self.has_own_plan = borrowed is None
        self._borrowed = borrowed  # keeps it in PLANS
        self._unused = [layer.at(self._sizes)]
        self._used: list[CompiledLayer] = []
        self.scratch_size = self._unused[0].scratch_size

    @classmethod
    def compiled(cls, desc: ConvDescriptor, options: Mapping[str, Any], borrowed: Plan | None = None) -> Layers:
        if borrowed:
            with contextlib.suppress(DescriptorError):  # the plan does not suit this batch
                return cls(compile_layer(desc, **{**options, "plan": borrowed}), borrowed=borrowed)
        return cls(compile_layer(desc, **options))

    def take(self) -> tuple[CompiledLayer, bool]:
        """Return a layer for this thread alone, and whether it has run before."""
        for layers in (self._used, self._unused):
            try:
                return layers.pop(), layers is self._used
            except IndexError:  # a test before `pop` would race with other threads
                pass
        return self.layer.at(self._sizes), False

    def give_back(self, layer: CompiledLayer) -> None:
        """Put back a layer from `take`, once it has run."""
        self._used.append(layer)
