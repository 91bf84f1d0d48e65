"""The bounded cache of layers behind one-shot calls."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, Generic, TypeVar

from convplan.create import create_layer
from convplan.descriptor import ConvDescriptor
from convplan.layer import Layer
from convplan.layouts.errors import DescriptorError
from convplan.plan import Plan

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """A thread-safe mapping that forgets what was used least recently."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
            return value

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            self._values[key] = value
            while len(self._values) > self.capacity:
                self._values.popitem(last=False)
        return value

    def clear(self) -> None:
        with self._lock:
            self._values.clear()

    def _new_lock(self) -> None:
        self._lock = threading.RLock()


class Layers:
    """Layers of one descriptor and plan: one for each thread that has needed it at the same time.

    Forgetting this object frees their machine code, once the calls that are running have returned.
    """

    def __init__(self, desc: ConvDescriptor, options: Mapping[str, Any], borrowed: Plan | None) -> None:
        self._desc, self._options, self._unused = desc, options, []
        if borrowed:
            with contextlib.suppress(DescriptorError):  # it does not suit this batch
                self._unused.append(create_layer(desc, **{**options, "plan": borrowed}))
        self.has_own_plan = not self._unused
        self._unused = self._unused or [create_layer(desc, **options)]
        self.plan, self.scratch_size = self._unused[0].plan, self._unused[0].scratch_size()
        self._used: list[Layer] = []

    def take(self) -> tuple[Layer, bool]:
        """A layer for this thread alone, and whether it has run before."""
        for layers in (self._used, self._unused):
            try:
                return layers.pop(), layers is self._used
            except IndexError:
                pass
        return create_layer(self._desc, **{**self._options, "plan": self.plan}), False

    def give_back(self, layer: Layer) -> None:
        """After it has run."""
        self._used.append(layer)


LAYERS: Recent[Layers] = Recent(512)
PLANS: Recent[Plan] = Recent(512)  # the latest one made for each layer, whatever its batch
FIRST_SIZES: Recent[tuple[tuple[int, ...], ...]] = Recent(512)  # of the images that each filter has met
