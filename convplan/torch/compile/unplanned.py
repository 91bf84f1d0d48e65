"""The fallback for a graph with gradients that cannot become networks: eager PyTorch, with convplan's convolutions.

AOTAutograd would make the graph one autograd node, which gives zeros to the parameters that the loss does not reach.
"""

# mypy: allow-subclassing-any
from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from convplan.torch import explanation, ops, private
from convplan.torch.algorithm import may_be_one_sided
from convplan.torch.compile.history import not_differentiable
from convplan.torch.eager import functional
from convplan.torch.geometry import Geometry

_OURS = {getattr(torch, name): getattr(functional, name) for name in functional.NAMES}
_COPIES_AND_CASTS = ("bfloat16", "clone", "contiguous", "double", "float", "half", "to", "type", "type_as")


def unplanned(
    module: Any, algorithm: str, precision: str, reproducible: bool, reason: str, has_usable_devices: bool = True
) -> Callable[..., Any]:
    """Edit Dynamo's `module` to use convplan's convolutions, and return a function that runs it."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                _edit(node, algorithm, precision, reproducible)
            part.recompile()

    def run(*values: Any) -> Any:
        explanation.note_unplanned(reason, has_usable_devices)
        return module.forward(*values)

    return run


def _edit(node: Any, algorithm: str, precision: str, reproducible: bool) -> None:
    if node.target is private.checkpoint_operator():
        _, *operands = node.args
        node.target = _checkpoint
        node.update_kwarg("written", [place for place, each in enumerate(operands) if private.is_written_buffer(each)])
    elif node.target is private.autograd_function_operator():
        node.target = _autograd_function
    elif node.target in _OURS:
        node.target = _OURS[node.target]
        node.update_kwarg("algorithm", _algorithm_for(node, algorithm))
        node.update_kwarg("precision", precision)
        node.update_kwarg("reproducible", reproducible)
    elif node.target is ops.conv:
        geometry = Geometry(*node.args[3:]).with_options(_algorithm_for(node, algorithm), precision, reproducible)
        node.args = (*node.args[:3], *geometry)


def _checkpoint(body: Any, *operands: Any, written: Sequence[int], preserve_rng_state: bool = True, **_: Any) -> Any:
    """Replaces Dynamo's checkpoint operator, which when run untraced draws other random numbers the second time."""
    buffers = {place: operands[place] for place in written}  # as arguments, they would be refused for having changed

    def run(*others: Any) -> Any:
        return body(*(buffers.get(place, each) for place, each in enumerate(others)))

    others = [None if place in buffers else each for place, each in enumerate(operands)]
    keywords = {"preserve_rng_state": preserve_rng_state, **private.checkpoint_keywords(body)}
    return torch.utils.checkpoint.checkpoint(run, *others, use_reentrant=False, **keywords)


def _autograd_function(forward: Any, backward: Any, *operands: Any, **keywords: Any) -> Any:
    """Replaces Dynamo's operator, which untraced never frees what it saves, and which double backward would skip."""
    return _RecordedFunction.apply(forward, backward, private.function_places(keywords), *operands)[1:]


class _RecordedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, places: Any, *operands: Any) -> Any:
        """The first result is an empty tensor, which stands for this node in a graph of the gradients."""
        outputs, values = forward(*operands)
        dirty, constant, saved = places
        anchor = torch.empty(0, device="cpu")
        ctx.mark_dirty(*(outputs[place] for place in dirty))
        ctx.mark_non_differentiable(*(outputs[place] for place in constant))
        ctx.save_for_backward(anchor, *(each if place in saved else None for place, each in enumerate(values)))
        ctx.others = [None if place in saved else _detached(each) for place, each in enumerate(values)]
        ctx.recorded = backward
        return anchor, *outputs

    @staticmethod
    def backward(ctx: Any, _: Any, *given: Any) -> tuple[Any, ...]:
        anchor, *saved = ctx.saved_tensors
        values = [other if each is None else each for each, other in zip(saved, ctx.others, strict=True)]
        with torch.no_grad():
            gradients = ctx.recorded(*given, *values)
        return None, None, None, *not_differentiable(gradients, anchor, *given)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _algorithm_for(conv: Any, algorithm: str) -> str:
    """A convolution that follows one-sided padding may be causal, and so gets a local plan."""
    source = conv.args[0] if conv.args else conv.kwargs["input"]
    while source.op == "call_method" and source.target in _COPIES_AND_CASTS:
        source = source.args[0]
    may_be_causal = source.target is private.pad_function() and may_be_one_sided(source.args[1])
    return "local" if algorithm == "auto" and may_be_causal else algorithm
