"""`torch.compile(model, backend="convplan")`."""

from __future__ import annotations

import collections
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils.weak import WeakIdKeyDictionary

from convplan.torch import ops
from convplan.torch.fusion import fuse
from convplan.torch.geometry import DEVICES, FLOATS, Geometry
from convplan.torch.steps import Memory, PreparedStep, run_once

# A graph with symbolic sizes is prepared for the first few sets of them that it meets this often.
_CALLS_BEFORE_PREPARING, _MOST_PREPARED, _MOST_COUNTED = 3, 4, 1024


def compile_graph(graph_module: Any, example_inputs: Sequence[Any], **options: Any) -> Any:
    """The back end. It has no modes or options."""
    backend = aot_autograd(
        fw_compiler=lambda module, inputs: make_boxed_func(module.forward),
        inference_compiler=_for_inference,
        keep_inference_input_mutations=True,
        decompositions={
            torch.ops.aten.convolution.default: _convolution,
            torch.ops.aten.convolution_backward.default: _convolution_backward,
        },
    )
    return backend(graph_module, example_inputs)


def _geometry(
    x: Any, w: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> Any:
    """From the arguments of `aten.convolution`. None if the call is not ours."""
    if x.dtype not in FLOATS or x.device.type not in DEVICES or not all(map(bool, (*w.shape, *x.shape[1:]))):
        return None
    stride, padding, dilation, extra = (
        [*each] * ((x.dim() - 2) // len(each)) for each in (stride, padding, dilation, extra)
    )
    pads = [each for each in padding for _ in "lh"]
    return Geometry([*map(int, stride)], pads, [*map(int, dilation)], int(groups), transposed, extra, "zeros")


def _convolution(x: Any, w: Any, bias: Any, *arguments: Any) -> Any:
    geometry = _geometry(x, w, *arguments)
    return ops.conv(x, w, bias, *geometry) if geometry else NotImplemented


def _convolution_backward(dy: Any, x: Any, w: Any, bias_shape: Any, *arguments: Any) -> Any:
    geometry = _geometry(x, w, *arguments[:-1])
    return ops.gradients(dy, x, w, geometry, arguments[-1]) if geometry else NotImplemented


def _for_inference(module: Any, example_inputs: Sequence[Any]) -> Any:
    return make_boxed_func(_Inference(module))


class _Prepared:
    """A graph's layers and memory for one set of sizes and one model's weights. Calls take turns."""

    def __init__(self, fusions: Sequence[Any]) -> None:
        memory = Memory()
        self.steps, self.lock = [PreparedStep(fusion, memory) for fusion in fusions], threading.Lock()


class _Inference:
    def __init__(self, module: Any) -> None:
        inputs = module.graph.find_nodes(op="placeholder")
        parameters = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        found = fuse(module.graph, {inputs[number] for number in parameters})
        module.recompile()
        self._forward, self._fusions = module.forward, list(found.values())
        self._one_shot = [functools.partial(run_once, fusion) for fusion in self._fusions]
        self._can_prepare = bool(found) and all(_can_prepare(node.meta["val"]) for node in found)
        self._sizes = [i for i, node in enumerate(inputs) if _is_symbolic(node.meta.get("val"))]
        # One graph serves all models of a class. Each is known by its first filter, and is forgotten with it.
        filters = [inputs.index(node.args[3]) for node, fusion in found.items() if fusion.constant_filter]
        self._owner: Callable[[Any], Any] = (lambda values: values[filters[0]]) if filters else lambda values: module
        self._prepared = WeakIdKeyDictionary()
        self._calls: collections.Counter[Any] = collections.Counter()

    def __call__(self, *values: Any) -> Any:
        # A forked child prepares anew: another thread may have been in the middle of a call.
        key = os.getpid(), torch.get_num_threads(), *(getattr(values[i], "shape", values[i]) for i in self._sizes)
        known = self._prepared.setdefault(self._owner(values), {})
        if not (prepared := known.get(key)):
            if not (self._can_prepare and len(known) < _MOST_PREPARED and self._has_recurred(key)):
                return self._forward(self._one_shot, *values)
            prepared = known[key] = _Prepared(self._fusions)
        with prepared.lock, ops.TENSORS.at_work(None):
            try:
                return self._forward(prepared.steps, *values)
            except BaseException:
                known.pop(key, None)  # it may be half made
                raise

    def _has_recurred(self, key: Any) -> bool:
        if not self._sizes or torch.are_deterministic_algorithms_enabled():
            return not self._sizes
        if len(self._calls) > _MOST_COUNTED:
            self._calls.clear()
        self._calls[key] += 1
        return self._calls[key] >= _CALLS_BEFORE_PREPARING


def _is_symbolic(value: Any) -> bool:
    return any(isinstance(size, torch.SymInt) for size in getattr(value, "shape", [value]))


def _can_prepare(result: Any) -> bool:
    return result.is_cpu and not free_unbacked_symbols(result) and not statically_known_true(result.shape[0] == 0)
