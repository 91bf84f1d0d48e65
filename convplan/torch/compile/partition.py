"""Decides which nodes of an ATen graph fall back to PyTorch, and why. `frontend/partition.py` then cuts the graph."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch

from convplan.codegen.ir.sizes import typical
from convplan.frontend.partition import NO_CONVOLUTION, partition
from convplan.layouts.errors import ConvPlanError
from convplan.memory.strides import has_strides
from convplan.network.building.graph import Graph
from convplan.torch import ops, private
from convplan.torch.compile import freezing
from convplan.torch.compile.booleans import SELECTIONS
from convplan.torch.compile.symbolic import TracedTensor, Unknown, devices_of, is_number
from convplan.torch.compile.translation import (
    BINARY_OPERATORS,
    TAKING_SIZES,
    TRANSLATIONS,
    AtenSite,
    as_operand,
    stored_type,
)
from convplan.torch.geometry import FLOATS

aten = torch.ops.aten

_WEIGHTS_ALONE = "it reads only parameters and buffers"
_PRODUCTS = (aten.mm.default, aten.bmm.default)


def partition_aten(graph: Any, weights: Collection[Any], frozen: Collection[Any]) -> tuple[list[Any], dict[Any, str]]:
    """Return what runs in order (a node of PyTorch's, or a list of one network's nodes), and why PyTorch keeps each.

    `weights` are the inputs that are parameters or buffers, and `frozen` nodes are computed once. This edits `graph`.
    """
    _drop_expansions(graph)
    derived = freezing.constant_nodes(graph, weights)
    reasons: dict[Any, str] = {}
    for node in _calls(graph):
        if reason := _why_not(node, derived, frozen, reasons):
            reasons[node] = reason

    def read_graph() -> dict[Any, list[Any]]:
        _leave_views_outside(graph, reasons)
        return {node: [each for each in node.all_input_nodes if each.op == "call_function"] for node in _calls(graph)}

    def objection(group: Sequence[Any]) -> str | None:
        return None if any(node.target is ops.conv for node in group) else NO_CONVOLUTION

    parts = partition(read_graph, reasons, objection, has_effects)
    return [each for part in parts for each in (part if part[0] in reasons else _by_device(part))], reasons


def _by_device(nodes: Sequence[Any]) -> list[list[Any]]:
    """A network runs on one device. A copy between devices falls back, so these parts do not read each other."""
    parts = defaultdict(list)
    for node in nodes:
        parts[devices_of([node])[0]].append(node)
    return list(parts.values())


def returned(tensor: Any) -> Any:
    """A marker between a returned tensor and the layers that also read it, so that no network spans the two."""
    return tensor


def has_effects(node: Any) -> bool:
    """Whether a node does more than compute its result. A batch norm may update statistics, despite its schema."""
    if node.target is aten.native_batch_norm.default:
        return bool(node.args[5] and node.args[3] is not None)
    return not (is_number(node) or node.target is returned or freezing.is_pure(node.target))


def _calls(graph: Any) -> list[Any]:
    return [node for node in graph.nodes if node.op == "call_function"]


def _drop_expansions(graph: Any) -> None:
    """Remove an `expand` that its reader would do by broadcasting, as in `x * gate.expand_as(x)`."""
    for node in _calls(graph):
        if node.target in BINARY_OPERATORS or node.target in SELECTIONS:
            expanded = [each for each in node.all_input_nodes if each.target is aten.expand.default]
            shapes = [
                getattr(each.meta.get("val"), "shape", None) for each in node.all_input_nodes if each not in expanded
            ]
            for each in expanded if node.meta["val"].shape in shapes else ():
                if each.args[0].meta["val"].dim():
                    node.replace_input_with(each, each.args[0])


def _why_not(node: Any, derived: Collection[Any], frozen: Collection[Any], reasons: dict[Any, str]) -> str | None:
    if is_number(node):
        return "it works out a size"
    if node.target is returned:
        return "it is both returned and read, and the caller may ask for its gradient"
    if node.target is operator.getitem:
        return reasons.get(node.args[0], None if node.args[0].op == "call_function" else "it is no tensor's")
    if node in frozen or (node in derived and not _is_part_of_its_reader(node)):
        return _WEIGHTS_ALONE
    if "falls_back" in node.meta:
        return str(node.meta["falls_back"])
    if node.target not in TRANSLATIONS:
        return "convplan lacks it"
    if not node.users:
        return "only its effect on buffers is wanted"
    if node.target is aten.addmm.default and node.args[-1] not in derived:
        return "neither factor is a weight"
    if node.target is aten.mm.default:
        node.meta["has_weight"] = node.args[-1] in derived
    if node.target in _PRODUCTS and not node.meta.get("has_weight") and _is_on_card(node):
        return "on a GPU, convplan's products of two activations use no tensor cores"
    numbers = [each for each in node.all_input_nodes if is_number(each)]
    traced = private.leaves([each.meta.get("val") for each in (node, *node.all_input_nodes) if each not in numbers])
    if numbers and node.target not in TAKING_SIZES:
        return "it takes a number that changes"
    is_unknown = any(isinstance(each.meta["val"], Unknown) for each in numbers)
    if is_unknown or any(isinstance(each, TracedTensor) and not each.is_understood for each in traced):
        return "its sizes depend on data, or change in a way that convplan cannot follow"
    if not all(_is_plain(tensor) for tensor in traced):
        return "its tensors are not all dense"
    if len(devices_of([node, *node.all_input_nodes])) > 1:
        return "its tensors are on several devices"
    return _try_alone(node)


def _is_part_of_its_reader(node: Any) -> bool:
    """Whether a network also takes this step from a weight. On a GPU, each of autocast's casts would be a launch."""
    return node.target is aten.t.default or (node.target in private.COPIES_AND_CASTS and _is_on_card(node))


def _is_on_card(node: Any) -> bool:
    return any(device.type == "cuda" for device in devices_of([node]))


def _is_plain(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor | TracedTensor) and tensor.layout == torch.strided


def _try_alone(node: Any) -> str | None:
    """Translate a node into a graph of its own, and return the reason if that is refused."""
    graph = Graph()
    site = AtenSite(graph, node)
    operands = {each: each.meta["val"] for each in node.all_input_nodes if not is_number(each)}
    if any(
        tensor.dtype not in (*FLOATS, torch.bool) or not tensor.numel() for tensor in (site.result, *operands.values())
    ):
        return "its tensors are not all floats or booleans, or one is empty"
    if site.result.dim() == 0 or (not private.is_view(node.target) and not is_dense(site.result)):
        return "its result is a number, or has gaps"
    try:
        values = {
            each: as_operand(graph.input(each.name, t.shape or (1,), stored_type(t)), t) for each, t in operands.items()
        }
        found = site.translate(values.__getitem__)
    except ConvPlanError as error:
        return str(error)
    if isinstance(found, list) and any(found[user.args[1]] is None and user.users for user in node.users):
        return "its indices or statistics are read"
    results = zip(
        *(each if isinstance(each, list | tuple) else [each] for each in (found, node.meta["val"])), strict=False
    )
    if any(ours and ours.shape != tuple(theirs.shape) for ours, theirs in results):
        return "its sizes agree with PyTorch's only in a part of their range"
    return None


def is_dense(tensor: Any) -> bool:
    order = outermost_first(tensor.stride())
    shape, strides = ([each[axis] for axis in order] for each in (tensor.shape, tensor.stride()))
    return has_strides(tuple(shape), strides, channels_last=False)


def outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -typical(strides[axis]))


def _only_renames(node: Any) -> bool:
    """Whether a node is a view or a plain copy, which a network would leave out."""
    if node.target is aten.constant_pad_nd.default:
        return not any(node.args[1])
    if node.target in private.COPIES_AND_CASTS:
        return bool(node.meta["val"].dtype == node.args[0].meta["val"].dtype)
    return private.is_view(node.args[0].target if node.target is operator.getitem else node.target)


def _leave_views_outside(graph: Any, reasons: dict[Any, str]) -> None:
    """Leave PyTorch the views and copies that it reads, so that they alias what they should and nothing else."""
    for node in reversed(_calls(graph)):
        outside = [user for user in node.users if user in reasons or user.op == "output"]
        if node in reasons or not outside or not _only_renames(node):
            continue
        if len(outside) < len(node.users):
            with graph.inserting_after(node):
                twin = graph.node_copy(node)
            for user in outside:
                user.replace_input_with(node, twin)
            node = twin
        reasons[node] = "it is a view or a copy of a result"
