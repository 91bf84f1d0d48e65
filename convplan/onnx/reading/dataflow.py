"""A model's nodes in order, and which of them belong to no piece of it.

A **free** node reads only constants and shapes, or is a DequantizeLinear. Each piece that needs its result works
that out itself, so such results never cross a cut. The other nodes are **placed** in exactly one piece.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import onnx

from convplan.layouts.errors import DescriptorError, shown
from convplan.onnx.layers.node import is_convolution
from convplan.onnx.reading.control_flow import in_order, names_read
from convplan.onnx.reading.evaluation import FOLDED
from convplan.onnx.reading.loading import load
from convplan.onnx.reading.tensors import name_of, operator_of, opsets_of
from convplan.onnx.reading.versions import why_unchecked
from convplan.onnx.reading.widening import widened

MEASURING = ("Shape", "Size")
DEQUANTISING = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
QUANTISING = ("QuantizeLinear", "com.microsoft.QuantizeLinear")


class Op:
    """One node."""

    def __init__(self, proto: Any, place: int) -> None:
        self.proto, self.place = proto, place
        self.kind, self.name = operator_of(proto), name_of(proto)
        self.inputs, self.outputs = list(proto.input), list(proto.output)  # "" stands for one that is left out
        self.reads = [name for name in names_read(proto) if name]  # with what its branches and loops read


class Dataflow:
    def __init__(self, source: Any, can_hand_back: bool) -> None:
        """`can_hand_back` says that ONNX Runtime is there. It then takes a model without a convolution as that is."""
        self.proto, self.constants = load(source)
        graph = self.proto.graph
        nodes = in_order(graph.node)
        if not can_hand_back or any(map(is_convolution, nodes)):
            nodes, self.constants = widened(self.proto, nodes, self.constants)
        self.opsets = opsets_of(self.proto)
        self.inputs = {each.name: each for each in graph.input}
        self.makers: dict[str, Op] = {}
        self.readers: dict[str, list[Op]] = defaultdict(list)
        self.free: set[Op] = set()
        self.known = set(self.constants)  # what follows from constants and shapes alone
        # For each tensor: the inputs and the results of placed nodes that it is, or that free nodes make it from.
        self._roots = {name: frozenset[str]() for name in self.constants}
        self._roots |= {name: frozenset([name]) for name in self.inputs}
        self._count = 0
        for node in nodes:
            self._add(node)
        if not graph.output:
            raise DescriptorError("this model has no output; export or download it again")
        self.results = {each.name: self._result(each.name) for each in graph.output}  # the tensor for each output
        self.ops = self.needed_for(self.results.values(), self.makers.values())
        self.placed = [op for op in self.ops if op not in self.free]
        self.users: dict[str, list[Op]] = defaultdict(list)  # the placed nodes that have a tensor among their roots
        for op in self.placed:
            for name in self.roots(op):
                self.users[name].append(op)

    def roots(self, op: Op) -> set[str]:
        return set().union(*(self._roots[name] for name in op.reads))

    def with_free_ops(self, placed: Sequence[Op]) -> list[Op]:
        """These, and the free ones that they need, in order."""
        free = self.needed_for((name for op in placed for name in op.reads), self.free)
        return sorted([*placed, *free], key=lambda op: op.place)

    def needed_for(self, names: Iterable[str], among: Iterable[Op]) -> list[Op]:
        """Those `among` the nodes that these tensors are made by, directly or through one another, in order."""
        allowed, found, waiting = among if isinstance(among, set) else set(among), set(), list(names)
        while waiting:
            op = self.makers.get(waiting.pop())
            if op and op in allowed and op not in found:
                found.add(op)
                waiting += op.reads
        return sorted(found, key=lambda op: op.place)

    def _add(self, node: Any) -> None:
        op = Op(node, self._count)
        self._count += 1
        for name in op.reads:
            if name not in self._roots:
                raise DescriptorError(
                    f"node {op.name} reads {shown(name)}, which nothing before it makes; the model is damaged"
                )
            self.readers[name].append(op)
        is_folded = op.kind in FOLDED and self.known.issuperset(op.reads)
        if (is_folded or op.kind in (*MEASURING, *DEQUANTISING)) and not why_unchecked(node, self.opsets):
            self.free.add(op)
        for name in filter(None, op.outputs):
            if name in self._roots:
                raise DescriptorError(f"node {op.name} makes {shown(name)}, which exists already; the model is damaged")
            self.makers[name] = op
            self._roots[name] = frozenset(self.roots(op) if op in self.free else [name])
            if op in self.free and (op.kind in MEASURING or self.known.issuperset(op.reads)):
                self.known.add(name)

    def _result(self, output: str) -> str:
        """An output that no placed node makes gets one that copies it."""
        if output in self.makers and self.makers[output] not in self.free:
            return output
        if output not in self._roots:
            raise DescriptorError(f"nothing makes the output {shown(output)}; the model is damaged")
        name = f"{output} as an output"
        while name in self._roots:
            name += "'"
        self._add(onnx.helper.make_node("Identity", [output], [name]))
        self.free.discard(self.makers[name])
        self._roots[name] = frozenset([name])
        return name
