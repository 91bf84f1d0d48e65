"""Runs a graph with gradients that cannot become networks: as eager PyTorch does, but with convplan's convolutions.

AOTAutograd would make it one node of autograd's, which gives zeros to the parameters that the loss does not reach.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from convplan.problem.locality import is_one_sided
from convplan.torch import explanation, functional, ops, private
from convplan.torch.geometry import Geometry

_NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_OURS = {getattr(torch, name): getattr(functional, name) for name in _NAMES}
_COPIES_AND_CASTS = ("bfloat16", "clone", "contiguous", "double", "float", "half", "to", "type", "type_as")


def unplanned(module: Any, algorithm: str, reason: str) -> Callable[..., Any]:
    """From Dynamo's `module`, which is edited."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                _edit(node, algorithm)
            part.recompile()

    def run(*values: Any) -> Any:
        explanation.note_unplanned(reason)
        return module.forward(*values)

    return run


def _edit(node: Any, algorithm: str) -> None:
    if node.target is private.checkpoint_operator():
        node.target = _checkpoint
    elif node.target in _OURS:
        node.target = _OURS[node.target]
        node.update_kwarg("algorithm", _algorithm_for(node, algorithm))
    elif node.target is ops.conv and (geometry := Geometry(*node.args[3:])).algorithm == "auto":
        node.args = (*node.args[:3], *geometry._replace(algorithm=_algorithm_for(node, algorithm)))


def _checkpoint(body: Any, *operands: Any, preserve_rng_state: bool = True, **keywords: Any) -> Any:
    """Dynamo's operator is meant to be traced. When it is run, it draws other random numbers the second time."""
    keywords = {"preserve_rng_state": preserve_rng_state, **private.checkpoint_keywords(body)}
    return torch.utils.checkpoint.checkpoint(body, *operands, use_reentrant=False, **keywords)


def _algorithm_for(conv: Any, algorithm: str) -> str:
    """One that follows one-sided padding is causal."""
    source = conv.args[0] if conv.args else conv.kwargs["input"]
    while source.op == "call_method" and source.target in _COPIES_AND_CASTS:
        source = source.args[0]
    if algorithm != "auto" or source.target is not private.PAD:
        return algorithm
    pads = source.args[1]
    are_numbers = all(isinstance(each, int) for each in pads)  # or else they are computed from the sizes
    is_even = are_numbers and not any(map(is_one_sided, zip(pads[::2], pads[1::2], strict=True)))
    return "auto" if is_even else "local"
