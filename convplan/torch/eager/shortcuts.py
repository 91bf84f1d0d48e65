"""A fast path for a module call that is like one of its last: it compares the arguments, and works nothing out again.

A kernel evicts the interpreter's data from the caches, so each line here costs many times what it would in a loop.
"""

from __future__ import annotations

import operator
import warnings
import weakref
from typing import Any

import torch

from convplan.layouts.errors import UnsupportedError
from convplan.oneshot import cache
from convplan.oneshot.checked_call import host_scratch
from convplan.torch import ops, private
from convplan.torch.geometry import Geometry

_MOST_KEPT = 4  # shortcuts for one module
_ATTRIBUTES = (
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
    "output_padding",
    "kernel_size",
    "algorithm",
    "precision",
    "reproducible",
)
_attributes_of = operator.attrgetter(*_ATTRIBUTES)
_shortcuts: dict[int, list[_Shortcut]] = {}  # by the id of a module. In the module they would be pickled with it


def take(module: Any, x: Any, w: Any, bias: Any) -> Any:
    """Run a plain call without gradients. Return None if it matches no call that `remember` was told of."""
    known = _shortcuts.get(id(module))
    if not known or private.is_observed(x, w, bias) or private.is_transforming():
        return None
    tensors, settings = (x, w) if bias is None else (x, w, bias), _settings()
    for each in known:
        is_alike = each.settings == settings and each.count == len(tensors) and each.are_alike(*tensors)
        # The attributes must be the same objects, since 1.0 equals 1 and PyTorch refuses it.
        is_alike = is_alike and all(map(operator.is_, each.attributes, _attributes_of(module)))
        if is_alike and (result := each.run(x, w, bias)) is not None:
            return result
    return None


def remember(module: Any, x: Any, w: Any, bias: Any, geometry: Geometry, result: Any) -> None:
    """Keep a shortcut for a call that has just run on the CPU, without the dispatcher."""
    attributes = _attributes_of(module)
    if module.padding_mode != "zeros" or not all(map(_is_immutable, attributes)):
        return
    if layers := ops.settled_layers(x, w, bias, geometry):
        try:
            shortcut = _Shortcut(attributes, (x, w) if bias is None else (x, w, bias), result, layers)
        except UnsupportedError as error:  # which costs only speed
            warnings.warn(str(error), stacklevel=1)
            return
        if id(module) not in _shortcuts:
            weakref.finalize(module, _shortcuts.pop, id(module), None)
        _shortcuts[id(module)] = [shortcut, *_shortcuts.get(id(module), ())][:_MOST_KEPT]


def _settings() -> tuple[Any, ...]:
    return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), private.backend_switches()


def _is_immutable(value: Any) -> bool:
    return type(value) in (int, str, bool) or (type(value) is tuple and all(map(_is_immutable, value)))


class _Shortcut:
    def __init__(self, attributes: Any, tensors: Any, result: Any, layers: cache.Layers) -> None:
        self.attributes, self.settings = attributes, _settings()
        self.count, self.are_alike = len(tensors), private.likeness_test(tensors)
        self._layers = layers
        self._result = result.shape, result.stride(), result.dtype

    def run(self, x: Any, w: Any, bias: Any) -> Any:
        addresses = {"input": x.data_ptr(), "filter": w.data_ptr()}
        if bias is not None:
            addresses["bias"] = bias.data_ptr()
        if not all(addresses.values()):
            return None
        shape, strides, dtype = self._result
        result = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        addresses["output"], addresses["scratch"] = result.data_ptr(), host_scratch(self._layers.scratch_size)
        layer, _ = self._layers.take()
        with ops.TENSORS.at_work(None):
            layer.passes["fwd"].run_at(addresses)
        self._layers.give_back(layer)
        return result
