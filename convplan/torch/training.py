"""Runs a graph with gradients. To autograd each network is one node, and the rest is as in eager mode."""

# mypy: allow-subclassing-any, allow-untyped-decorators
from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from convplan.memory.arrays import Array, allocate
from convplan.network.compiled import CompiledNetwork
from convplan.network.graph import SAVED
from convplan.torch import private
from convplan.torch.inference import Models, is_symbolic
from convplan.torch.programs import Program
from convplan.torch.regions import BoundRegion, Region, Workspace, form_of

aten = torch.ops.aten


class UnplannedError(Exception):
    """Says why a graph cannot be trained as networks."""


class TrainingGraph:
    def __init__(
        self,
        module: Any,
        example_inputs: Sequence[Any],
        weight_places: Collection[int],
        decompositions: Mapping[Any, Callable[..., Any]],
        edit: Callable[[Any], None],
    ) -> None:
        """From Dynamo's `module`. `edit` may change the graph of ATen operators."""
        if any(is_symbolic(node.meta.get("example_value")) for node in module.graph.nodes):
            raise UnplannedError("it trains on sizes that may change")
        if private.needs_autograd_to_trace(module):
            raise UnplannedError("it has hooks, checkpoints, autograd functions or blocks without gradients")
        if not all(type(each) in private.PLAIN_OR_FAKE_TENSORS and each.is_cpu for each in example_inputs):
            raise UnplannedError("its inputs are not all plain tensors on the CPU")
        traced = private.trace(torch.func.functionalize(module), example_inputs, decompositions)
        _check_operators(traced.graph)
        edit(traced.graph)
        self._program = Program(traced, weight_places, freeze=False)
        self._models = Models(weight_places, False, _TrainedRegion)

    def __call__(self, *values: Any) -> Any:
        with torch.autocast("cpu", enabled=False):  # its casts are in the graph
            return self._models.run(self._program, values)


def _check_operators(graph: Any) -> None:
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target is aten.as_strided_.default and _is_only_use_of_a_result(node):  # which ends an adaptive pool
            node.target = aten.as_strided.default
        if getattr(node.target, "namespace", "aten") not in ("aten", "convplan"):
            raise UnplannedError(f"it calls {node.target}, whose gradient is another library's")
        if private.writes_in_place(node.target) and not _is_counter(node.args[0]):
            raise UnplannedError(f"it changes {node.args[0].name} in place, by {node.target}")


def _is_only_use_of_a_result(node: Any) -> bool:
    return bool(node.args[0].op == "call_function" and len(node.args[0].users) == 1)


def _is_counter(node: Any) -> bool:
    """Such as `num_batches_tracked`. No gradient can depend on when it is written."""
    traced = node.meta["val"]
    return bool(traced.dim() == 0 and not traced.is_floating_point())


class _TrainedRegion(BoundRegion):
    def __init__(self, region: Region, workspace: Workspace, constants: Mapping[Any, Any]) -> None:
        super().__init__(region, workspace, constants)
        self._spare: list[Array] = []

    def __call__(self, *given: Any) -> Any:
        if not any(tensor.requires_grad for tensor in given):
            return super().__call__(*given)
        return _Passes.apply(self, *given)

    def new_saved(self, network: CompiledNetwork) -> Any:
        """A tensor whose memory comes back here when it dies. Fresh pages would cost a tenth of a step."""
        (size,) = network.roles[SAVED].shape
        spare = self._spare
        try:
            memory = spare.pop()
        except IndexError:
            memory = None
        if memory is None or memory.size != size:
            memory = allocate((size,), np.dtype("float64"), zeroed=False)
        lent = memory.view()
        weakref.finalize(lent, spare.__setitem__, slice(None), [memory]).atexit = False
        return torch.from_numpy(lent)


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: _TrainedRegion, *given: Any) -> tuple[Any, ...]:
        region, inputs = bound.region, bound.fitted(given)
        network = bound.network(inputs, tuple(ctx.needs_input_grad[1:]))
        saved = bound.new_saved(network)
        outputs = bound.forward(network, inputs, **{SAVED: saved})
        tensors = dict(zip([*region.input_names, *region.output_names, SAVED], [*inputs, *outputs, saved], strict=True))
        kept = {name: tensor for name, tensor in tensors.items() if "bwd" in network.roles[name].read_by}
        ctx.bound, ctx.network, ctx.names = bound, network, list(kept)
        ctx.forms = [form_of(tensor) for tensor in kept.values()]
        ctx.save_for_backward(*kept.values())
        ctx.mark_non_differentiable(
            *[tensors[name] for name in region.output_names if f"grad_{name}" not in network.roles]
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        region, network = ctx.bound.region, ctx.network
        # A hook may have moved what was saved.
        kept = [form.fitted(tensor) for form, tensor in zip(ctx.forms, ctx.saved_tensors, strict=True)]
        tensors = dict(zip(ctx.names, kept, strict=True))
        for name, form, gradient in zip(region.output_names, region.output_forms, given, strict=True):
            if f"grad_{name}" in network.roles:
                tensors[f"grad_{name}"] = form.fitted(gradient)
        gradients = []
        for name, form in region.gradient_forms.items():
            gradients.append(form.empty() if f"grad_{name}" in network.roles else None)
            if gradients[-1] is not None:
                tensors[f"grad_{name}"] = gradients[-1]
        ctx.bound.workspace.run(network, "bwd", tensors)
        return None, *gradients
