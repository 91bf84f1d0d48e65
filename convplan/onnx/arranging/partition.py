"""Decides which of an ONNX model's nodes fall back to ONNX Runtime, and why. `frontend/partition.py` then cuts it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from convplan.frontend.partition import NO_CONVOLUTION, partition
from convplan.layouts.errors import UnsupportedError
from convplan.onnx.arranging import costs
from convplan.onnx.arranging.explanation import listed
from convplan.onnx.reading.dataflow import QUANTISING, Dataflow, Op
from convplan.onnx.session.fallback import LackingNodes, is_installed
from convplan.onnx.translating.operands import Given
from convplan.onnx.translating.site import OnnxSite
from convplan.onnx.translating.translation import Refusal, Translation, why_lacking

Reasons: TypeAlias = dict[Op, str]  # why ONNX Runtime runs each of its nodes

UNPAID = "its network would not pay for its cuts"


def lacking_nodes(model: Dataflow) -> Reasons:
    """The nodes that convplan cannot run whatever the sizes, as far as their operators and the inputs' types tell."""
    others = {name for name, value in model.inputs.items() if not value.type.tensor_type.elem_type}
    reasons = {op: "convplan has it only on tensors" for op in model.placed if others & model.roots(op)}
    return reasons | {op: reason for op in model.placed if (reason := why_lacking(op, model))}


def unsupported(reasons: Reasons) -> UnsupportedError:
    fix = "pass fallback=True" if is_installed() else "install onnxruntime"
    lines = "".join(f"\n- {line}" for line in listed(reasons))
    return LackingNodes(f"{fix}, so that ONNX Runtime runs them", lines)


class OnnxPartition:
    """Tries to translate each node at one run's shapes, and weighs what each network would save against its cuts."""

    def __init__(self, model: Dataflow, tensors: Mapping[str, Given], reasons: Reasons, weighs_cuts: bool) -> None:
        """`tensors` have the shapes and types of that run. `reasons` has the nodes that fall back at any size.

        Without `weighs_cuts`, a network is made of any nodes that have products, so the pieces suit every batch alike.
        """
        self._weighs_cuts = weighs_cuts
        self._model, self._tensors = model, tensors
        self.reasons = dict(reasons)
        self._savings: dict[Op, float] = {}
        self._try_each()

    def pieces(self) -> list[list[Op]]:
        """Return the nodes of each piece, in running order. ONNX Runtime runs the pieces whose nodes have reasons."""
        model, makers = self._model, self._model.makers
        producers = {op: [makers[name] for name in model.roots(op) if name in makers] for op in model.placed}
        return partition(lambda: producers, self.reasons, self._objection)

    def _try_each(self) -> None:
        site = OnnxSite(self._model, "auto", can_hand_back=True)
        translation, layers = Translation(site, self._tensors), site.graph._builder.nodes
        for op in self._model.placed:
            if self._ends_what_it_reads(op) and self._model.makers.get(op.inputs[0]) in self.reasons:
                self.reasons.setdefault(op, "it belongs to the node before it")
            if op in self.reasons:
                continue
            before = len(layers)
            try:
                translation.add(op)
            except Refusal as refusal:
                self.reasons[op] = str(refusal)
            self._savings[op] = sum(costs.saving(each.op) for each in layers[before:])

    def _ends_what_it_reads(self, op: Op) -> bool:
        """Whether ONNX Runtime fuses it with the node before. It then never rounds to float16 what a Cast widens."""
        read = self._tensors.get(op.inputs[0]) if op.kind == "Cast" and op.inputs else None
        return op.kind in QUANTISING or (read is not None and read.dtype == "float16")

    def _objection(self, group: Sequence[Op]) -> str | None:
        saving = sum(self._savings[op] for op in group)
        cost = costs.cost_of_cuts(self._bytes_crossing(set(group))) if self._weighs_cuts and self.reasons else 0
        if not self.reasons or saving > cost:
            return None
        return UNPAID if saving else NO_CONVOLUTION

    def _bytes_crossing(self, group: set[Op]) -> int:
        model = self._model
        made = {name for op in group for name in op.outputs}
        names = {name for op in group for name in model.roots(op) if name in model.makers} - made
        names |= {name for name in made if not group.issuperset(model.users[name])}
        crossing = [self._tensors[name] for name in names if name in self._tensors]
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in crossing)
