"""Runs a graph as eager PyTorch would, on fake tensors, to learn what its traced operators do not say."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from convplan.torch import ops, private

aten = torch.ops.aten


class Rehearsal(NamedTuple):
    # Whether the graph changes values without autograd's knowledge. Traced, such a write would cut the history.
    hides_from_autograd: bool
    is_saved: list[bool]  # whether backward reads each input, then each output. A caller may overwrite the others
    is_trained: list[bool]  # whether each output has a gradient


class _Saved:
    """Stands for a saved tensor. It dies with its autograd node, so a result that the graph drops saves nothing."""

    def __init__(self, tensor: Any) -> None:
        self.memory = private.memory_of(tensor)
        if self.memory is not None:
            self._storage = tensor.untyped_storage()  # kept, or a later tensor could get the same number


def rehearse(module: Any, inputs: Sequence[Any]) -> Rehearsal:
    saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
    detached: dict[int, Any] = {}  # by their ids
    hides_from_autograd = False

    def save(tensor: Any) -> _Saved:
        saved.add(record := _Saved(tensor))
        return record

    def watch(func: Any, args: Any, kwargs: Any) -> Any:
        nonlocal hides_from_autograd
        result = func(*args, **kwargs)
        if func is aten.detach.default:
            detached[id(result)] = result
        elif any(id(private.base_of(each)) in detached for each in private.written_by(func, args, kwargs)):
            hides_from_autograd = True
        elif not torch.is_grad_enabled() and func is not ops.conv and func.namespace != "prim":
            # Dynamo does not look into every function, and so can miss a `no_grad` block.
            hides_from_autograd |= any(getattr(each, "requires_grad", False) for each in private.leaves(args))
        return result

    with private.faking(inputs) as fakes, torch.autograd.graph.saved_tensors_hooks(save, _never_unpacked):
        with private.intercepting(watch):
            results = module(*fakes)
    memories = {each.memory for each in saved}
    is_saved = [private.memory_of(each) in memories for each in (*fakes, *private.leaves(results))]
    is_trained = [getattr(each, "grad_fn", None) is not None for each in private.leaves(results)]
    return Rehearsal(hides_from_autograd, is_saved, is_trained)


def lacks_derivatives(function: Any, inputs: Sequence[Any]) -> bool:
    """Whether a backward pass through `function` would meet an operator that has no derivative."""
    with private.faking(inputs) as fakes:
        results = private.leaves(function(*fakes))  # which keep their nodes alive
    waiting = [getattr(each, "grad_fn", None) for each in results]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return any("NotImplemented" in node.name() for node in seen)


def mark_overwritable(graph: Any, is_saved: Sequence[bool]) -> None:
    """Mark the traced nodes whose memory a caller may change before backward, so that a network saves a copy."""
    ports = [*graph.find_nodes(op="placeholder"), *private.leaves(graph.output_node().args[0])]
    unsaved = [node for node, saved in zip(ports, is_saved, strict=True) if not saved and hasattr(node, "meta")]
    memories = {private.memory_of(node.meta.get("val")) for node in unsaved} - {None}
    for node in graph.nodes:
        node.meta["overwritable"] = private.memory_of(node.meta.get("val")) in memories


def _never_unpacked(packed: Any) -> Any:
    raise RuntimeError("it runs a backward pass of its own")
