"""Finds what can join each convolution of an inference graph, and replaces each such chain by one step."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from convplan.memory.strides import memory_order
from convplan.problem.descriptor import MAX_POST_OPS
from convplan.torch import ops, private
from convplan.torch.geometry import Geometry

aten = torch.ops.aten

_PLAIN_ACTIVATIONS = {
    getattr(aten, name).default: name for name in ("relu", "silu", "sigmoid", "tanh", "hardswish", "abs", "neg")
}
# From an operator's arguments after the first to its post-op, or to None if there is none for them.
_ACTIVATIONS: dict[Any, Callable[..., Any]] = {
    aten.hardtanh.default: lambda min_val=-1, max_val=1: ("clamp", min_val, max_val) if min_val <= max_val else None,
    aten.leaky_relu.default: lambda negative_slope=0.01: ("leaky_relu", negative_slope),
    aten.elu.default: lambda alpha=1, scale=1, input_scale=1: ("elu", alpha) if scale == input_scale == 1 else None,
    aten.gelu.default: lambda approximate="none": "gelu_tanh" if approximate == "tanh" else "gelu",
}
_COMMUTATIVE = {aten.add.Tensor: "add", aten.mul.Tensor: "mul"}


@dataclass
class Fusion:
    """One step: a convolution, per-channel sums and products, then post-ops."""

    geometry: Geometry
    affine: list[tuple[str, float]] = field(default_factory=list)  # "add", "mul" or "norm" with its epsilon
    post_ops: list[Any] = field(default_factory=list)
    frozen_filter: bool = False
    frozen_vectors: bool = False  # the operands of `affine`
    channels_last: bool = False  # the memory format that the rest of the graph expects
    is_private: bool = False  # only other steps read the result, so it can have any layout
    last_use_of: tuple[str, ...] = ()  # roles bound to private results that no later step reads


class Operands(NamedTuple):
    """The nodes that a step reads."""

    input: Any
    filter: Any
    residual: Any  # or None
    vectors: Sequence[Any]  # for each entry of `affine`; a batch norm has four, of which two may be None

    @property
    def weights(self) -> list[Any]:
        return [node for node in (self.filter, *self.vectors) if node is not None]


def step(steps: Sequence[Callable[..., Any]], number: int, x: Any, w: Any, residual: Any, *vectors: Any) -> Any:
    return steps[number](x, w, residual, *vectors)


def operands(node: Any) -> Operands:
    """Of a node that calls `step`."""
    _, _, x, w, residual, *vectors = node.args
    return Operands(x, w, residual, vectors)


def fuse(graph: Any, constants: Collection[Any]) -> dict[Any, Fusion]:
    """Rewrite `graph`, whose new first argument holds a callable for each of the steps that are returned, by node."""
    with graph.inserting_before():
        steps = graph.placeholder("steps")
    found = {}
    for node in graph.find_nodes(op="call_function", target=ops.conv):
        if _has_fixed_geometry(node):
            chain = _Chain(node)
            found[chain.replace(graph, steps)] = chain.fusion
    found = {node: found[node] for node in graph.nodes if node in found}  # in the order that they run
    for number, (node, fusion) in enumerate(found.items()):
        node.update_arg(1, number)
        read = operands(node)
        fusion.frozen_filter = read.filter in constants
        fusion.frozen_vectors = all(each is None or each in constants for each in read.vectors)
        fusion.is_private = all(user in found and node not in operands(user).weights for user in node.users)
    _mark_last_uses(found)
    return found


def _has_fixed_geometry(conv: Any) -> bool:
    geometry = Geometry(*conv.args[3:])
    return all(isinstance(each, int) for each in (*geometry.padding, *geometry.output_padding))


def _mark_last_uses(steps: dict[Any, Fusion]) -> None:
    read_later: set[Any] = set()
    for node, fusion in reversed(steps.items()):
        sources = {"input": operands(node).input, "residual": operands(node).residual}
        for role, source in sources.items():
            if source in steps and steps[source].is_private and source not in read_later:
                fusion.last_use_of += (role,)
        read_later.update(sources.values())


class _Chain:
    """A convolution and the nodes that follow it, each the only reader of the one before."""

    def __init__(self, conv: Any) -> None:
        self.input, self.filter, bias, *geometry = conv.args
        self.nodes, self.residual = [conv], None
        self.vectors: list[Any] = []
        self.fusion = Fusion(Geometry(*geometry))
        if bias is not None:
            self.fusion.affine.append(("add", 0.0))
            self.vectors.append(bias)
        while len(self.nodes[-1].users) == 1 and self._take(*self.nodes[-1].users):
            pass
        self.fusion.channels_last = _is_channels_last(self.nodes[-1].meta["val"])

    def replace(self, graph: Any, steps: Any) -> Any:
        """Put one call of `step` in the place of the chain, and return its node."""
        last = self.nodes[-1]
        with graph.inserting_after(last):
            fused = graph.call_function(step, (steps, 0, self.input, self.filter, self.residual, *self.vectors))
        fused.meta["val"] = last.meta["val"]
        last.replace_all_uses_with(fused)
        for node in reversed(self.nodes):
            for unused in list(node.users):  # the statistics of a batch norm
                graph.erase_node(unused)
            graph.erase_node(node)
        return fused

    def _take(self, node: Any) -> bool:
        last = self.nodes[-1]
        if node.target is private.BATCH_NORM_IN_EVALUATION:
            return node.args[0] is last and not self.fusion.post_ops and self._take_norm(node)
        if len(self.fusion.post_ops) == MAX_POST_OPS or not _can_stand_for(node, last.meta["val"]):
            return False
        others = [each for each in node.all_input_nodes if each is not last]
        is_taken = self._take_binary(node, others) if others else self._take_activation(node)
        if is_taken:
            self.nodes.append(node)
        return is_taken

    def _take_activation(self, node: Any) -> bool:
        post_op = _PLAIN_ACTIVATIONS.get(node.target)
        if node.target in _ACTIVATIONS:
            post_op = _ACTIVATIONS[node.target](*node.args[1:], **node.kwargs)
        if post_op:
            self.fusion.post_ops.append(post_op)
        return bool(post_op)

    def _take_binary(self, node: Any, others: Sequence[Any]) -> bool:
        if node.target not in _COMMUTATIVE or len(others) != 1 or len(node.args) != 2 or node.kwargs:
            return False
        name = _COMMUTATIVE[node.target]
        value = self.nodes[-1].meta["val"]
        other = others[0].meta.get("val")
        if not isinstance(other, torch.Tensor) or (other.dtype, other.device) != (value.dtype, value.device):
            return False
        if not self.fusion.post_ops and _is_per_channel(other, value):
            self.fusion.affine.append((name, 0.0))
            self.vectors += others
            return True
        if self.residual is None and _has_shape(other, value.shape):
            self.fusion.post_ops.append(name)
            self.residual = others[0]
            return True
        return False

    def _take_norm(self, node: Any) -> bool:
        used = [user for user in node.users if user.users]
        if len(used) != 1 or used[0].target is not operator.getitem or used[0].args[1] != 0:
            return False
        if not isinstance(node.args[6], float) or not _can_stand_for(used[0], self.nodes[-1].meta["val"]):
            return False
        self.fusion.affine.append(("norm", node.args[6]))
        self.vectors += node.args[1:5]
        self.nodes += [node, used[0]]
        return True


def _can_stand_for(node: Any, value: Any) -> bool:
    """Whether the layer that writes `value` could write the result of `node` instead."""
    result = node.meta.get("val")
    return (
        isinstance(result, torch.Tensor)
        and result.dtype == value.dtype
        and _has_shape(result, value.shape)
        and (_is_dense(result, channels_last=False) or _is_dense(result, channels_last=True))
    )


def _is_per_channel(operand: Any, value: Any) -> bool:
    shape = [value.shape[1]] + [1 for _ in value.shape[2:]]
    return _has_shape(operand, shape) or _has_shape(operand, [1, *shape])


def _is_channels_last(tensor: Any) -> bool:
    """With one channel or one pixel a tensor is dense in both formats, and only its strides tell them apart."""
    if not _is_dense(tensor, channels_last=False):
        return True
    return bool(statically_known_true(sym_eq((tensor.stride(1), tensor.stride(-1)), (1, tensor.shape[1]))))


def _has_shape(tensor: Any, shape: Sequence[int]) -> bool:
    return tensor.dim() == len(shape) and bool(statically_known_true(sym_eq(tuple(tensor.shape), tuple(shape))))


def _is_dense(tensor: Any, channels_last: bool) -> bool:
    return bool(tensor.permute(memory_order(tensor.dim(), channels_last)).is_contiguous())
