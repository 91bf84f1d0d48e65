"""Learns the types and shapes of a model's tensors from ONNX Runtime, which alone knows all of its operators."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from convplan.layouts.errors import BindError
from convplan.onnx.arranging.runtime_models import PLAIN_TYPES, runtime_model
from convplan.onnx.reading.dataflow import Dataflow
from convplan.onnx.session.fallback import RuntimeSession, runtime_options
from convplan.onnx.session.image import Shapes, TensorAxis
from convplan.onnx.translating.operands import Given


class ShapeProbe:
    def __init__(self, model: Dataflow, threads: int) -> None:
        self._model, self._threads = model, threads
        names = [name for op in model.placed for name in op.outputs if name]
        session = self._opened([op.proto for op in model.ops], names).session
        ports = [*session.get_inputs(), *session.get_outputs()]
        # Only tensors of these types can cross a cut.
        self._dtypes = {each.name: np.dtype(PLAIN_TYPES[each.type]) for each in ports if each.type in PLAIN_TYPES}
        # The axes that ONNX Runtime's inference shows to be the same in every call.
        self.fixed = {
            (each.name, axis) for each in ports for axis, size in enumerate(each.shape) if isinstance(size, int)
        }

    def tensors(self, names: Collection[str], feeds: Mapping[str, Any]) -> dict[str, Given]:
        """Run as much of the model as the plain tensors among `names` need, and return their shapes and types."""
        model, names = self._model, sorted(self._dtypes.keys() & names)
        measuring = [onnx.helper.make_node("Shape", [name], [model.new_name(f"{name}'s shape")]) for name in names]
        nodes = [*(op.proto for op in model.needed_for(names, model.ops)), *measuring]
        shapes = self._opened(nodes, [node.output[0] for node in measuring]).run(None, feeds) if names else []
        return {
            name: Given(name, tuple(shape.tolist()), self._dtypes[name])
            for name, shape in zip(names, shapes, strict=True)
        }

    def shapes_if_doubled(
        self, names: Collection[str], feeds: Mapping[str, Any], axes: Collection[TensorAxis]
    ) -> Shapes:
        """The shapes in a call whose inputs are twice as long along `axes`. Empty if the model takes no such call."""
        doubled = dict(feeds)
        for name, axis in axes:
            doubled[name] = np.concatenate([doubled[name]] * 2, axis)
        try:
            return {name: each.shape for name, each in self.tensors(names, doubled).items()}
        except BindError:
            return {}

    def values(self, names: Collection[str], feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors themselves, for a branch that reads them."""
        made = sorted(set(names) - feeds.keys())
        nodes = [op.proto for op in self._model.needed_for(made, self._model.ops)]
        found = {**feeds, **dict(zip(made, self._opened(nodes, made).run(None, feeds) if made else [], strict=True))}
        return {name: found[name] for name in names}

    def _opened(self, nodes: Sequence[Any], outputs: Sequence[str]) -> RuntimeSession:
        import onnxruntime

        entries = {"session.disable_prepacking": "1", "session.force_spinning_stop": "1"}
        options = runtime_options(self._threads, entries)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In this order a Shape node runs as soon as it can, so its tensor is freed as early as ever.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = options.enable_mem_reuse = False
        return RuntimeSession(runtime_model(self._model, nodes, list(self._model.inputs.values()), outputs), options)
