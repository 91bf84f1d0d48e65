"""A model's nodes in order, and how they are connected.

A session divides a model into pieces, each of which runs on convplan or on ONNX Runtime. A **free** node reads only
constants and shapes, or is a DequantizeLinear. Every piece that needs its result computes that result itself, so it
never crosses a cut between pieces. Every other node is **placed** in exactly one piece.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import onnx

from convplan.layouts.errors import DescriptorError, shown
from convplan.memory.arrays import Array
from convplan.onnx.reading.control_flow import graphs_of, in_order, names_read
from convplan.onnx.reading.evaluation import FOLDED
from convplan.onnx.reading.loading import LoadedModel, loaded, read_model
from convplan.onnx.reading.source import ModelSource, Weights
from convplan.onnx.reading.tensors import name_of, operator_of, opsets_of
from convplan.onnx.reading.versions import why_unchecked
from convplan.onnx.reading.widening import widened

MEASURING = ("Shape", "Size")
DEQUANTISING = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
QUANTISING = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
PRODUCTS = ("Attention", "Einsum", "Gemm", "MatMul")
_INDICES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def is_convolution(node: Any) -> bool:
    return operator_of(node) in ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv")


def holds_convolution(node: Any) -> bool:
    """Whether a node is a convolution, or an If with one in a branch."""
    branches = graphs_of(node) if operator_of(node) == "If" else []
    return is_convolution(node) or any(holds_convolution(inner) for graph in branches for inner in graph.node)


class Op:
    """One node of a graph. `place` is its position in the order."""

    def __init__(self, proto: Any, place: int) -> None:
        self.proto, self.place = proto, place
        self.kind, self.name = operator_of(proto), name_of(proto)
        self.inputs, self.outputs = list(proto.input), list(proto.output)  # "" stands for an omitted one
        self.reads = [name for name in names_read(proto) if name]  # including what its branches and loops read


class Wiring:
    """The nodes of one graph in order, and the node that makes and those that read each tensor."""

    def __init__(
        self, nodes: Iterable[Any], outputs: Iterable[Any], constants: dict[str, Array], opsets: dict[str, int]
    ) -> None:
        self.constants, self.opsets = constants, opsets
        self.results: dict[str, str] = {each.name: each.name for each in outputs}  # the tensor for each output
        self.every_op: list[Op] = []  # even those that no output needs
        self.makers: dict[str, Op] = {}
        self.readers: dict[str, list[Op]] = defaultdict(list)
        for node in nodes:
            self._connect(node)

    def _connect(self, node: Any) -> Op:
        op = Op(node, len(self.every_op))
        self.every_op.append(op)
        self.makers |= {name: op for name in op.outputs if name}
        for name in op.reads:
            self.readers[name].append(op)
        return op


class Dataflow(Wiring):
    """A session's model: loaded, checked, and with each node either free or placed."""

    def __init__(self, model: LoadedModel, weights: Weights, widens: bool) -> None:
        self.weights = weights
        self.proto, constants, self.initializer_names, self.overridable = model
        graph = self.proto.graph
        nodes = in_order(graph.node)
        if widens:
            nodes, constants = widened(self.proto, nodes, constants, weights)
        super().__init__([], graph.output, constants, opsets_of(self.proto))
        self.branches: dict[Any, Dataflow] = {}  # those that `branch_of` has made
        self.conditions: dict[Op, str] = {}  # for each If with a convolution: a condition that can cross a cut
        self.inputs = {each.name: each for each in graph.input}
        self.free: set[Op] = set()
        self.known = set(self.constants)  # the tensors that follow from constants and shapes alone
        self.independent = set(self.constants)  # those too, and what follows from resizing them, as a model's masks do
        # A tensor's roots are the model inputs and the results of placed nodes that it comes from through free nodes.
        self._roots = {name: frozenset[str]() for name in self.constants}
        self._roots |= {name: frozenset([name]) for name in self.inputs}
        for node in nodes:
            self._add(node)
        if not graph.output:
            raise DescriptorError("this model has no output; export or download it again")
        self.results = {name: self._result(name) for name in self.results}
        self.ops = self.needed_for(self.results.values(), self.every_op)
        self.placed = [op for op in self.ops if op not in self.free]
        self.users: dict[str, list[Op]] = defaultdict(list)  # the placed nodes that have a tensor among their roots
        for op in self.placed:
            for name in self.roots(op):
                self.users[name].append(op)

    def roots(self, op: Op) -> set[str]:
        return set().union(*(self._roots[name] for name in op.reads))

    def new_name(self, name: str) -> str:
        """This name, or one like it if a tensor has it already."""
        while name in self._roots:
            name += "'"
        return name

    def with_free_ops(self, placed: Sequence[Op]) -> list[Op]:
        """These placed nodes and the free nodes that they need, in order."""
        free = self.needed_for((name for op in placed for name in op.reads), self.free)
        return sorted([*placed, *free], key=lambda op: op.place)

    def needed_for(self, names: Iterable[str], among: Iterable[Op]) -> list[Op]:
        """The nodes that make these tensors, directly or through one another, in order. Only those `among` count."""
        allowed, found, waiting = among if isinstance(among, set) else set(among), set(), list(names)
        while waiting:
            op = self.makers.get(waiting.pop())
            if op and op in allowed and op not in found:
                found.add(op)
                waiting += op.reads
        return sorted(found, key=lambda op: op.place)

    def _add(self, node: Any) -> None:
        if operator_of(node) != "If" or len(node.input) != 1 or not holds_convolution(node):
            self._classify(self._connect(node))
            return
        condition = node.input[0]
        if condition in self.known:
            condition = self._placed_copy(condition, "as a condition")
        op = self._connect(node)
        op.reads.append(condition)
        self.conditions[op] = condition
        self._classify(op)

    def _classify(self, op: Op) -> None:
        for name in op.reads:
            if name not in self._roots:
                raise DescriptorError(
                    f"node {op.name} reads {shown(name)}, which nothing before it makes; the model is damaged"
                )
        is_folded = op.kind in FOLDED and self.known.issuperset(op.reads)
        if (is_folded or op.kind in (*MEASURING, *DEQUANTISING)) and not why_unchecked(op.proto, self.opsets):
            self.free.add(op)
        for name in filter(None, op.outputs):
            if name in self._roots:
                raise DescriptorError(f"node {op.name} makes {shown(name)}, which exists already; the model is damaged")
            self._roots[name] = frozenset(self.roots(op) if op in self.free else [name])
            if op in self.free and (op.kind in MEASURING or self.known.issuperset(op.reads)):
                self.known.add(name)
            if name in self.known or (op.kind in (*FOLDED, "Resize") and self.independent.issuperset(op.reads)):
                self.independent.add(name)

    def _result(self, output: str) -> str:
        """The tensor to return as this output. If no placed node makes the output, add one that copies it."""
        if output in self.makers and self.makers[output] not in self.free:
            return output
        if output not in self._roots:
            raise DescriptorError(f"nothing makes the output {shown(output)}; the model is damaged")
        return self._placed_copy(output, "as an output")

    def _placed_copy(self, tensor: str, purpose: str) -> str:
        name = self.new_name(f"{tensor} {purpose}")
        self._connect(onnx.helper.make_node("Identity", [tensor], [name]))
        self._roots[name] = frozenset([name])
        return name


def read_dataflow(source: ModelSource, can_hand_back: bool, fed_initializers: Collection[str] = ()) -> Dataflow:
    """`can_hand_back` says that ONNX Runtime is available. It then gets a model that is not for convplan unchanged."""
    weights = Weights(source)
    model = loaded(read_model(source), weights, fed_initializers)
    return Dataflow(model, weights, widens=not can_hand_back or is_for_convplan(model.proto.graph))


def is_for_convplan(graph: Any) -> bool:
    """Whether a model has a convolution, or products that convplan may run whole. Tokens would need a look-up."""
    has_products = any(operator_of(node) in PRODUCTS for node in graph.node)
    takes_tokens = any(each.type.tensor_type.elem_type in _INDICES for each in graph.input)
    return any(map(holds_convolution, graph.node)) or (has_products and not takes_tokens)
