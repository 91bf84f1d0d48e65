"""Runs a graph as eager PyTorch would, on tensors without memory, to see what its traced operators do not say."""

# mypy: allow-subclassing-any
from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from convplan.torch import ops, private

aten = torch.ops.aten


class Rehearsal(NamedTuple):
    # Whether it changes values without autograd's knowledge. Traced, a write through `detach` would cut the history.
    hides_from_autograd: bool
    is_saved: list[bool]  # for backward: each input, and then each output. A caller may overwrite the others
    is_trained: list[bool]  # each output


def rehearse(module: Any, inputs: Sequence[Any]) -> Rehearsal:
    saved: list[Any] = []
    with private.faking(inputs) as fakes, torch.autograd.graph.saved_tensors_hooks(saved.append, _never_unpacked):
        with _Watch() as watch:
            results = module(*fakes)
    memories = {private.memory_of(each) for each in saved}
    is_saved = [private.memory_of(each) in memories for each in (*fakes, *private.leaves(results))]
    is_trained = [getattr(each, "grad_fn", None) is not None for each in private.leaves(results)]
    return Rehearsal(watch.hides_from_autograd, is_saved, is_trained)


def mark_overwritable(graph: Any, is_saved: Sequence[bool]) -> None:
    """Mark the traced nodes whose memory a caller may change before backward, so that a network saves a copy."""
    ports = [*graph.find_nodes(op="placeholder"), *private.leaves(graph.output_node().args[0])]
    unsaved = [node for node, saved in zip(ports, is_saved, strict=True) if not saved and hasattr(node, "meta")]
    memories = {private.memory_of(node.meta.get("val")) for node in unsaved} - {None}
    for node in graph.nodes:
        node.meta["overwritable"] = private.memory_of(node.meta.get("val")) in memories


def _never_unpacked(packed: Any) -> Any:
    raise RuntimeError("it runs a backward pass of its own")


class _Watch(private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.hides_from_autograd = False
        self._detached: dict[int, Any] = {}  # by their ids

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is aten.detach.default:
            self._detached[id(result)] = result
        elif any(id(private.base_of(each)) in self._detached for each in private.written_by(func, args, kwargs or {})):
            self.hides_from_autograd = True
        elif not torch.is_grad_enabled() and func is not ops.conv and func.namespace != "prim":
            # Dynamo does not look into every function, and so can miss a `no_grad` block.
            self.hides_from_autograd |= any(getattr(each, "requires_grad", False) for each in private.leaves(args))
        return result
