"""Finds what can join each convolution of an inference graph, and replaces each such chain by one step."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from convplan.descriptor import MAX_POST_OPS
from convplan.oneshot.libraries import memory_order
from convplan.torch import ops
from convplan.torch.geometry import Geometry, any_channels_last

aten = torch.ops.aten

# From an operator's arguments after the first to its post-op.
_ACTIVATIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(aten, name).default: lambda name=name: name
        for name in ("relu", "silu", "sigmoid", "tanh", "hardswish", "abs", "neg")
    },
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
    constant_filter: bool = False
    channels_last: bool = False  # the memory format that the rest of the graph expects
    is_private: bool = False  # only other steps read the result, so it can have any layout
    last_use_of: tuple[str, ...] = ()  # roles bound to private results that no later step reads


def step(steps: Sequence[Callable[..., Any]], number: int, *operands: Any) -> Any:
    """Operands are the input, the filter, the residual or None, and those of each entry of `affine`."""
    return steps[number](*operands)


def fuse(graph: Any, constants: Collection[Any]) -> dict[Any, Fusion]:
    """Rewrite `graph`, whose new first argument holds a callable for each of the steps that are returned, by node."""
    with graph.inserting_before():
        steps = graph.placeholder("steps")
    found = {}
    for node in graph.find_nodes(op="call_function", target=ops.conv):
        if node.all_input_nodes != list(dict.fromkeys(filter(None, node.args[:3]))):
            continue  # its geometry is computed
        chain = _Chain(node, constants)
        with graph.inserting_after(chain.nodes[-1]):
            fused = graph.call_function(step, (steps, 0, node.args[0], chain.filter, chain.residual, *chain.vectors))
        fused.meta["val"], found[fused] = chain.nodes[-1].meta["val"], chain.fusion
        chain.nodes[-1].replace_all_uses_with(fused)
        for each in reversed(chain.nodes):
            for unused in list(each.users):  # the statistics of a batch norm
                graph.erase_node(unused)
            graph.erase_node(each)
    for cast in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if not cast.users:
            graph.erase_node(cast)
    found = {node: found[node] for node in graph.nodes if node in found}
    for number, (node, fusion) in enumerate(found.items()):
        node.update_arg(1, number)
        fusion.is_private = all(user in found and node not in (user.args[3], *user.args[5:]) for user in node.users)
    seen = set()
    for node, fusion in reversed(found.items()):
        private = {role: each for role, each in (("input", node.args[2]), ("residual", node.args[4])) if each in found}
        fusion.last_use_of = tuple(
            role for role, each in private.items() if found[each].is_private and each not in seen
        )
        seen |= {*private.values()}
    return found


class _Chain:
    """A convolution and the nodes that follow it, each the only reader of the one before."""

    def __init__(self, conv: Any, constants: Collection[Any]) -> None:
        _, self.filter, bias, *geometry = conv.args
        self.nodes, self.residual, self.vectors = [conv], None, [bias] if bias else []
        is_cast = self.filter.target is aten._to_copy.default and list(self.filter.kwargs) == ["dtype"]
        if is_cast and self.filter.args[0] in constants:
            self.filter = self.filter.args[0]  # autocast; a constant filter is converted anyway
        self.fusion = Fusion(Geometry(*geometry), [("add", 0.0)] * bool(bias), constant_filter=self.filter in constants)
        while len(self.nodes[-1].users) == 1 and self._take(*self.nodes[-1].users):
            pass
        result = self.nodes[-1].meta["val"]
        self.fusion.channels_last = any_channels_last(result) or not _is_dense(result, channels_last=False)

    def _take(self, node: Any) -> bool:
        last, fusion = self.nodes[-1], self.fusion
        value, others = last.meta["val"], [each for each in node.all_input_nodes if each is not last]
        if node.target is aten._native_batch_norm_legit_no_training.default:
            return node.args[0] is last and not fusion.post_ops and self._take_norm(node)
        if len(fusion.post_ops) == MAX_POST_OPS or not _can_stand_for(node, value):
            return False
        if node.target in _ACTIVATIONS and not others:
            if not (post_op := _ACTIVATIONS[node.target](*node.args[1:], **node.kwargs)):
                return False
            fusion.post_ops.append(post_op)
        elif node.target in _COMMUTATIVE and len(others) == 1 and len(node.args) == 2 and not node.kwargs:
            name, other = _COMMUTATIVE[node.target], others[0].meta.get("val")
            if not isinstance(other, torch.Tensor) or (other.dtype, other.device) != (value.dtype, value.device):
                return False
            per_channel = (value.shape[1], *[1] * (value.dim() - 2))
            if not fusion.post_ops and (_has_shape(other, per_channel) or _has_shape(other, (1, *per_channel))):
                fusion.affine.append((name, 0.0))
                self.vectors += others
            elif self.residual is None and _has_shape(other, value.shape):
                fusion.post_ops.append(name)
                self.residual = others[0]
            else:
                return False
        else:
            return False
        self.nodes.append(node)
        return True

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


def _has_shape(tensor: Any, shape: Sequence[int]) -> bool:
    return tensor.dim() == len(shape) and bool(statically_known_true(sym_eq(tuple(tensor.shape), tuple(shape))))


def _is_dense(tensor: Any, channels_last: bool) -> bool:
    return bool(tensor.permute(memory_order(tensor.dim(), channels_last)).is_contiguous())
