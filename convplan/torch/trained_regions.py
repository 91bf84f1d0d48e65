"""A region as one node of autograd's, whose backward pass is its network's bwd."""

# mypy: allow-subclassing-any
from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from convplan.memory.arrays import Array, allocate
from convplan.network.compiled import CompiledNetwork
from convplan.network.graph import SAVED
from convplan.torch import private
from convplan.torch.regions import BoundRegion, Region, SharedWorkspace, form_of

_regions: weakref.WeakValueDictionary[int, TrainedRegion] = weakref.WeakValueDictionary()  # all, by their ids


def release_spare_memory() -> None:
    for reference in _regions.valuerefs():  # a list, which another thread cannot change
        if region := reference():
            region._spare.clear()


class TrainedRegion(BoundRegion):
    def __init__(self, region: Region, workspace: SharedWorkspace, constants: Mapping[Any, Any]) -> None:
        super().__init__(region, workspace, constants)
        self._spare: dict[str, Array] = {}  # one at most, for all sizes. A dict's `pop` is safe between threads
        _regions[id(self)] = self

    def __call__(self, *given: Any) -> Any:
        if not any(tensor.requires_grad for tensor in given):
            return super().__call__(*given)
        _, *outputs = _Passes.apply(self, *given)
        return outputs

    def new_saved(self, network: CompiledNetwork) -> Any:
        """A tensor whose memory comes back here when it dies, since fresh pages are slow to touch.

        It holds bytes, which a hook that compresses floats leaves alone.
        """
        role = network.roles[SAVED]
        size = role.shape[0] * role.element.size
        memory = self._spare.pop("latest", None)
        if memory is None or memory.size < size:
            memory = allocate((size,), np.dtype("uint8"), zeroed=False)
        lent = memory[:size]
        weakref.finalize(lent, self._spare.update, latest=memory).atexit = False
        return torch.from_numpy(lent)


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: TrainedRegion, *given: Any) -> tuple[Any, ...]:
        """The first result is an empty tensor, which stands for this node in a graph of the gradients."""
        region, inputs = bound.region, bound.fitted(given)
        network = bound.network(inputs, tuple(ctx.needs_input_grad[1:]))
        saved, anchor = bound.new_saved(network), torch.empty(0, device="cpu")
        outputs = bound.forward(network, inputs, **{SAVED: saved})
        tensors = dict(zip([*region.input_names, *region.output_names, SAVED], [*inputs, *outputs, saved], strict=True))
        kept = {name: tensor for name, tensor in tensors.items() if "bwd" in network.roles[name].read_by}
        ctx.bound, ctx.network, ctx.forms = bound, network, {name: form_of(tensor) for name, tensor in kept.items()}
        ctx.save_for_backward(anchor, *kept.values())
        untrained = [tensors[name] for name in region.output_names if f"grad_{name}" not in network.roles]
        ctx.mark_non_differentiable(*untrained)
        return anchor, *outputs

    @staticmethod
    def backward(ctx: Any, _: Any, *given: Any) -> tuple[Any, ...]:
        anchor, *kept = ctx.saved_tensors
        with torch.no_grad():
            # A hook may have moved what was saved.
            fitted = {name: form.fitted(each) for (name, form), each in zip(ctx.forms.items(), kept, strict=True)}
            run = functools.partial(_gradients, ctx.bound, ctx.network, fitted)
            gradients = private.over_batched_gradients(run, given)
        if torch.is_grad_enabled():  # as under create_graph=True
            gradients = _NotDifferentiable.apply(gradients, anchor, *given)
        waiting = list(gradients)
        return None, *(waiting.pop(0) if is_wanted else None for is_wanted in ctx.needs_input_grad[1:])


def _gradients(bound: TrainedRegion, network: CompiledNetwork, kept: Mapping[str, Any], *given: Any) -> list[Any]:
    """Those of the inputs that are trained, from those of all outputs."""
    region, roles = bound.region, network.roles
    outputs = zip(region.output_names, region.output_forms, given, strict=True)
    seeds = {f"grad_{name}": form.fitted(gradient) for name, form, gradient in outputs if f"grad_{name}" in roles}
    results = {
        f"grad_{name}": form.at(bound.sizes).empty()
        for name, form in region.gradient_forms.items()
        if f"grad_{name}" in roles
    }
    bound.workspace.run(network, "bwd", {**kept, **seeds, **results})
    return list(results.values())


class _NotDifferentiable(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them raises and is not silently skipped."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Any], *sources: Any) -> tuple[Any, ...]:
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        raise RuntimeError("the convplan back end has no double backward; use convplan.torch.convert(model) instead")
