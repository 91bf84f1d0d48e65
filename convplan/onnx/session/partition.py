"""Decides which of a model's nodes become networks, in as few pieces as possible, and why the others do not."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from convplan.onnx.layers.node import is_convolution
from convplan.onnx.reading.dataflow import QUANTISING, Dataflow, Op
from convplan.onnx.translating.operands import Given
from convplan.onnx.translating.site import Site
from convplan.onnx.translating.translation import Refusal, Translation
from convplan.problem.conv_descriptor import ConvDescriptor

Reasons: TypeAlias = dict[Op, str]  # for each node that ONNX Runtime runs

# A network must save more than its two cuts cost. Both are counted in arithmetic operations.
_CUTS = 10**7
_PER_BYTE_CROSSING = 10
_SAVED_BY_WINDOWS, _SAVED_BY_POINTS = 0.4, 0.05  # of the operations of a convolution, with and without a window


class Partition:
    def __init__(self, model: Dataflow, tensors: Mapping[str, Given], reasons: Reasons) -> None:
        """`tensors` are as they were in one run. `reasons` has the nodes that are handed back at any size."""
        self._model, self._tensors = model, tensors
        self.reasons = dict(reasons)
        self._savings: dict[Op, float] = {}
        self._makers = {
            op: [model.makers[name] for name in model.roots(op) if name in model.makers] for op in model.placed
        }
        self._try_each()

    def pieces(self) -> list[list[Op]]:
        """In the order of running. Those of ONNX Runtime have reasons."""
        # Each round hands back the groups that would gain nothing, which may let others join.
        while small := [group for group in self._groups() if not self._pays(group)]:
            for group in small:
                is_small = any(self._savings[op] for op in group)
                reason = "its network would not pay for its cuts" if is_small else "no convolution lies beside it"
                self.reasons |= dict.fromkeys(group, reason)
        by_level = defaultdict(list)
        for op, level in self._levels().items():
            by_level[level].append(op)
        return [ops for _, ops in sorted(by_level.items())]

    def _try_each(self) -> None:
        site = Site(self._model, "auto", can_hand_back=True)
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
            self._savings[op] = sum(_saving(each.op) for each in layers[before:]) if is_convolution(op.proto) else 0

    def _ends_what_it_reads(self, op: Op) -> bool:
        """ONNX Runtime joins these to the node before them. It then never rounds to float16 what a Cast widens."""
        read = self._tensors.get(op.inputs[0]) if op.kind == "Cast" and op.inputs else None
        return op.kind in QUANTISING or (read is not None and read.dtype == "float16")

    def _levels(self) -> dict[Op, int]:
        """ONNX Runtime's nodes get even levels and ours odd ones, each the lowest that its operands allow."""
        levels: dict[Op, int] = {}
        for op, makers in self._makers.items():
            level = max((levels[each] for each in makers), default=0)
            levels[op] = level + (level % 2 != (op not in self.reasons))
        # A node of ONNX Runtime's that only a later piece of its own reads moves there, so that less crosses the cuts.
        latest: dict[Op, int] = {}
        for op in reversed(levels):
            if op in self.reasons and op in latest:
                levels[op] = latest[op] - latest[op] % 2
            for maker in self._makers[op]:
                latest[maker] = min(latest.get(maker, levels[op]), levels[op])
        return levels

    def _groups(self) -> list[list[Op]]:
        """Our nodes, in sets that are connected within one level."""
        levels, neighbours = self._levels(), defaultdict(list)
        for op, makers in self._makers.items():
            for maker in makers:
                if levels[maker] == levels[op]:
                    neighbours[op].append(maker)
                    neighbours[maker].append(op)
        waiting, groups = {op: None for op in levels if op not in self.reasons}, []
        while waiting:
            group = [waiting.popitem()[0]]
            for op in group:  # which grows
                for other in neighbours[op]:
                    if waiting.pop(other, False) is None:
                        group.append(other)
            groups.append(group)
        return groups

    def _pays(self, group: Sequence[Op]) -> bool:
        saving = sum(self._savings[op] for op in group)
        return not self.reasons or (
            saving > _CUTS and saving > _CUTS + _PER_BYTE_CROSSING * self._bytes_crossing(set(group))
        )

    def _bytes_crossing(self, group: set[Op]) -> int:
        model = self._model
        made = {name for op in group for name in op.outputs}
        names = {name for op in group for name in model.roots(op) if name in model.makers} - made
        names |= {name for name in made if not group.issuperset(model.users[name])}
        crossing = [self._tensors[name] for name in names if name in self._tensors]
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in crossing)


def _saving(desc: object) -> float:
    if not isinstance(desc, ConvDescriptor):
        return 0
    return desc.flops * (_SAVED_BY_WINDOWS if max(desc.filter_shape[2:], default=1) > 1 else _SAVED_BY_POINTS)
