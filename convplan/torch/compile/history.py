"""Connects a network's results to autograd, so that each leads to the inputs that it depends on, and to no others.

With one autograd node for the whole network, autograd would visit the parameters of a head that the loss ignores. So
each result has a node that only collects its gradient, and the inputs that reach the same results share another node.
Autograd takes later nodes first, so the first node of inputs finds every gradient collected, and runs bwd for all.
"""

# mypy: allow-subclassing-any
from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from convplan.network.running.image import Reach
from convplan.torch import private

# Computes the inputs' gradients from those of some outputs, by name. It holds what fwd saved.
WayBack: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Any]]


def with_history(inputs: Mapping[str, Any], outputs: Mapping[str, Any], reach: Reach, way_back: WayBack) -> list[Any]:
    call, groups = _ForwardCall(reach), defaultdict(list)
    for name, reached in reach.of_inputs.items():
        groups[reached].append(name)
    anchors = {reached: _InputsNode.apply(call, names, *map(inputs.get, names)) for reached, names in groups.items()}
    results = []
    for name, tensor in outputs.items():
        if own := [anchor for reached, anchor in anchors.items() if name in reached]:
            call.outputs[name] = output = _OutputRecord(name, own, way_back)
            tensor = _ResultNode.apply(call, output, [tensor], *own)  # in a list, or autograd would return a view of it
        results.append(tensor)
    return results


def not_differentiable(gradients: Sequence[Any], *sources: Any) -> Any:
    """Under create_graph=True, tie gradients to their sources, so that double backward raises and skips nothing."""
    return _NotDifferentiable.apply(gradients, *sources) if torch.is_grad_enabled() else gradients


@dataclass
class _OutputRecord:
    name: str
    anchors: list[Any]  # empty tensors, which stand for the inputs that it depends on
    way_back: WayBack | None  # None once a backward pass has released it


@dataclass
class _PendingGradients:
    """The gradients of one backward pass through one forward call."""

    of_outputs: dict[str, Any] = field(default_factory=dict)  # waiting for bwd
    anchors: list[Any] = field(default_factory=list)  # of those outputs
    way_back: WayBack | None = None
    of_inputs: dict[str, Any] = field(default_factory=dict)  # waiting for autograd to take them

    def collect(self, output: _OutputRecord, gradient: Any) -> None:
        if output.way_back is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but what the convplan back end saved has been "
                "freed; pass retain_graph=True to the earlier call of backward() or autograd.grad()"
            )
        self.of_outputs[output.name], self.way_back = gradient, output.way_back
        self.anchors += output.anchors

    def take(self, names: Sequence[str]) -> list[Any]:
        if self.way_back:
            found = self.way_back(self.of_outputs)
            gradients = not_differentiable(list(found.values()), *self.anchors, *self.of_outputs.values())
            self.of_outputs, self.anchors, self.way_back = {}, [], None
            for name, gradient in zip(found, gradients, strict=True):
                # An output's gradient can come late, from another device's thread. Then bwd runs again.
                self.of_inputs[name] = self.of_inputs[name] + gradient if name in self.of_inputs else gradient
        return [self.of_inputs.pop(name, None) for name in names]


class _ForwardCall:
    """The state that the autograd nodes of one forward call share."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.outputs: weakref.WeakValueDictionary[str, _OutputRecord] = weakref.WeakValueDictionary()
        self._gradients: weakref.WeakValueDictionary[int, _PendingGradients] = weakref.WeakValueDictionary()

    def gradients(self) -> _PendingGradients:
        """The gradients of the running backward pass, which need not take them all."""
        number = private.backward_pass_number()
        if number not in self._gradients:
            self._gradients[number] = gradients = _PendingGradients()
            private.keep_during_backward_pass(gradients)
        return self._gradients[number]


class _InputsNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _ForwardCall, names: Sequence[str], *tensors: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.names = call, names
        # On a GPU, autograd then runs `backward` on the stream of this call, and has other streams wait for that.
        return torch.empty(0, device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Any, ...]:
        call = ctx.call
        gradients, reached = call.gradients().take(ctx.names), call.reach.of_inputs[ctx.names[0]]
        # Eager PyTorch frees a shared trunk too. Otherwise an unused result would keep a whole step's activations.
        if reached in call.reach.of_convolutions and not private.retains_graph():
            for output in filter(None, map(call.outputs.get, reached)):
                output.way_back = None
        return None, None, *gradients


class _ResultNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _ForwardCall, output: _OutputRecord, computed: Sequence[Any], *anchors: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.output = call, output
        return computed[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[None, ...]:
        if gradient is not None:
            ctx.call.gradients().collect(ctx.output, gradient)
        if not private.retains_graph():
            ctx.output.way_back = None
        return (None,) * len(ctx.needs_input_grad)


class _NotDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Any], *sources: Any) -> tuple[Any, ...]:
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        raise RuntimeError("the convplan back end has no double backward; use convplan.torch.convert(model) instead")
