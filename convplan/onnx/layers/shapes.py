"""Infers the shape of every tensor in a model, node by node, and notes why any shape stays unknown.

The shapes that a model records go stale when its inputs are edited, so they are used only as a last resort.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from convplan.layouts.checks import whole_number
from convplan.layouts.errors import DescriptorError, shown
from convplan.onnx.layers.branches import infer_control_flow
from convplan.onnx.layers.inference import Inputs, infer_node
from convplan.onnx.reading.control_flow import graphs_of, in_order
from convplan.onnx.reading.dataflow import MEASURING, Op, Wiring
from convplan.onnx.reading.evaluation import FOLDED, MALFORMED
from convplan.onnx.reading.loading import array_of
from convplan.onnx.reading.source import ExternalData
from convplan.onnx.reading.tensors import INVALID, Cause, Shape, TensorInfo, axis_name, numbers_of, opsets_of


class Scope(ChainMap[str, TensorInfo]):
    """The tensors that a graph can see, by name: its own, and those of the graphs around it."""

    def __missing__(self, name: str) -> TensorInfo:
        return _unknown(f"nothing computes {name}; check the model with onnx.checker")


class Visit(NamedTuple):
    """A node, with the graph that it lies in."""

    op: Op
    wiring: Wiring
    scope: Scope

    @property
    def inputs(self) -> Inputs:
        return [self.scope[name] if name else None for name in self.op.inputs]


def infer_shapes(model: Any, sizes: Mapping[str, int], file: Path | None) -> list[Visit]:
    """Every node in order, after the nodes of its own branches. `sizes` gives open axes by name, or as "tensor[2]"."""
    reader, visits = _ShapeReader(model, sizes, file), list[Visit]()
    weights = {each.name for each in model.graph.initializer}
    inputs = {each.name: reader.input(each) for each in model.graph.input if each.name not in weights}
    reader.read(model.graph, Scope(inputs), visits)
    if strangers := sizes.keys() - reader.usable:
        known = list(reader.open)
        raise DescriptorError(f"sizes has {shown(sorted(strangers, key=str))}; the model's open axes are {known}")
    return visits


class _ShapeReader:
    def __init__(self, model: Any, sizes: Mapping[str, int], file: Path | None) -> None:
        self._external, self._opsets = ExternalData(file), opsets_of(model)
        batches = [(value.name, axis) for value in model.graph.input for axis in value.type.tensor_type.shape.dim[:1]]
        self._sizes = {axis_name(name, 0, axis): 1 for name, axis in batches if axis.dim_value <= 0}
        self._sizes |= {name: whole_number(size, f"sizes[{name!r}]", 1) for name, size in sizes.items()}
        self.usable: set[str] = set()  # the key of every axis that `sizes` could set
        self.open: dict[str, None] = {}  # the keys that are worth showing to the user, in order

    def input(self, value: Any) -> TensorInfo:
        name, declared = value.name, TensorInfo(value.type)
        if not value.type.HasField("tensor_type"):
            return _unknown(f"the input {name} is not a tensor; export the model with tensors as its inputs")
        if declared.shape is None:
            cause = Cause(f"the input {name} has no shape; give sizes to {name}[0], [1] and so on")
            return self._with_given_sizes(name, replace(declared, causes=frozenset([cause])))
        axes = value.type.tensor_type.shape.dim
        keys = {number: axis_name(name, number, axis) for number, axis in enumerate(axes) if axis.dim_value <= 0}
        self.usable.update(keys.values())
        self.open.update(dict.fromkeys(keys.values()))
        shape = [self._sizes.get(keys[axis]) if axis in keys else size for axis, size in enumerate(declared.shape)]
        causes = frozenset(Cause("", (key,)) for key in keys.values() if key not in self._sizes)
        return TensorInfo.of(declared.element, shape, causes=causes)

    def read(self, graph: Any, scope: Scope, visits: list[Visit]) -> list[TensorInfo]:
        """Add the graph's tensors to `scope` and its nodes to `visits`, and return its outputs."""
        scope.update({each.name: self._stored(each) for each in graph.initializer if each.name not in scope.maps[0]})
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = TensorInfo.of(sparse.values.data_type, sparse.dims)
        records = {each.name: each.type for each in (*graph.output, *graph.value_info)}
        records |= {each.name: scope[each.name].type for each in graph.initializer}
        wiring = Wiring(in_order(graph.node), graph.output, {}, self._opsets)
        for op in wiring.every_op:
            visit = Visit(op, wiring, scope)
            outputs = zip(op.outputs, self._outputs(visit, visits, records), strict=True)
            scope.update({name: tensor for name, tensor in outputs if name})
            visits.append(visit)
        return [scope[each.name] for each in graph.output]

    def _outputs(self, visit: Visit, visits: list[Visit], records: Mapping[str, Any]) -> list[TensorInfo]:
        op, given = visit.op, [each for each in visit.inputs if each is not None]
        inherited = frozenset[Cause]().union(*(each.causes for each in given))
        try:
            outputs = self._inferred(visit, visits)
            if len(outputs) != len(op.outputs):
                raise ValueError(f"it would have {len(outputs)} outputs")
        except (*INVALID, *MALFORMED, MemoryError) as error:
            reason = str(error).strip().rpartition("Error] ")[2][:200]
            misfit = _unknown(f"node {op.name} does not fit its inputs ({reason}); check the model and its sizes")
            return [TensorInfo(causes=inherited) if inherited else misfit] * len(op.outputs)
        # A value that is computed from an unknown shape keeps that shape's causes, and passes them to its readers.
        awaits_shapes = op.kind in MEASURING or (
            op.kind in FOLDED and all(each.array is not None or each.causes for each in given)
        )
        results = []
        for name, tensor in zip(op.outputs, outputs, strict=True):
            if tensor.shape is None and tensor.items is None and not inherited and name in records:
                tensor = self._from_record(name, tensor, visit, records)
            tensor = self._explained(
                op, name, replace(tensor, causes=tensor.causes | inherited) if inherited else tensor
            )
            is_settled = tensor.array is not None or (_is_sized(tensor) and not awaits_shapes)
            results.append(replace(tensor, causes=frozenset()) if is_settled and tensor.causes else tensor)
        return results

    def _inferred(self, visit: Visit, visits: list[Visit]) -> list[TensorInfo]:
        op, graphs = visit.op, graphs_of(visit.op.proto)
        if op.kind == "Constant":
            (attribute,) = op.proto.attribute
            if attribute.name == "value":
                return [self._stored(attribute.t)]
            if (numbers := numbers_of(attribute)) is not None:
                return [TensorInfo.like(numbers, numbers)]
        if not graphs:
            return infer_node(op, visit.inputs, visit.wiring)
        inner: dict[int, list[Visit]] = {}

        def infer(graph: Any, arguments: Sequence[TensorInfo]) -> list[TensorInfo]:
            pairs = zip(graph.input, arguments, strict=True)
            own = {value.name: self._explained(op, value.name, each) for value, each in pairs}
            inner[id(graph)] = []
            return self.read(graph, visit.scope.new_child(own), inner[id(graph)])

        try:
            return infer_control_flow(op, visit.inputs, infer)
        finally:
            # The graphs of an unknown or malformed node have unknown inputs, but their nodes must still be reported.
            for graph in graphs:
                if id(graph) not in inner:
                    infer(graph, [TensorInfo() for _ in graph.input])
                visits += inner[id(graph)]

    def _stored(self, stored: Any) -> TensorInfo:
        """Small tensors are read, even from another file. A large or unreadable tensor has only its shape."""
        tensor = TensorInfo.of(stored.data_type, stored.dims)
        if tensor.is_small and stored.data_type != onnx.TensorProto.STRING:
            with contextlib.suppress(DescriptorError):
                return replace(tensor, value=array_of(stored, self._external))
        return tensor

    def _explained(self, op: Op, name: str, tensor: TensorInfo) -> TensorInfo:
        """The tensor with the caller's sizes. If its shape is still unknown and has no cause yet, `op` is the cause."""
        tensor, maker = self._with_given_sizes(name, tensor), f"the {op.kind} node {op.name}"
        if tensor.causes or _is_sized(tensor):
            return tensor
        if not tensor.element:
            cause = Cause(f"the output of {maker} is not known; record the type and shape of {name} in value_info")
        elif tensor.shape is None:
            cause = Cause(f"the output of {maker} has no known rank; give sizes to {name}[0], [1] and so on")
        else:
            axes = tuple(f"{name}[{number}]" for number, size in enumerate(tensor.shape) if size is None)
            self.open.update(dict.fromkeys(axes))
            cause = Cause(f"{maker} has a size that is known only when it runs", axes)
            if not _is_standard(op):
                cause = Cause(f"convplan does not know the size that {maker} gives", axes)
        return replace(tensor, causes=frozenset([cause]))

    def _with_given_sizes(self, name: str, tensor: TensorInfo) -> TensorInfo:
        shape = tensor.shape
        if shape is None and tensor.element and f"{name}[0]" in self._sizes:
            rank = next(number for number in itertools.count() if f"{name}[{number}]" not in self._sizes)
            shape = (None,) * rank
        if shape is None or None not in shape:
            return tensor
        keys = {axis: f"{name}[{axis}]" for axis, size in enumerate(shape) if size is None}
        self.usable.update(keys.values())
        self.open.update(dict.fromkeys(key for key in keys.values() if key in self._sizes))
        shape = tuple(self._sizes.get(keys[axis]) if size is None else size for axis, size in enumerate(shape))
        return TensorInfo.of(tensor.element, shape, causes=tensor.causes if None in shape else frozenset())

    def _from_record(self, name: str, inferred: TensorInfo, visit: Visit, records: Mapping[str, Any]) -> TensorInfo:
        """Use what the model records about an output that nothing else describes, such as a custom operator's.

        The record gives the type and the rank. Its sizes count only if the records of the node's inputs are still true.
        """
        record, shape = records[name], self._recorded_shape(records[name])
        if not record.HasField("tensor_type"):
            return inferred
        data = [each for each in visit.op.inputs if each and visit.scope[each].array is None]
        is_fresh = all(
            each in records and self._recorded_shape(records[each]) == visit.scope[each].shape for each in data
        )
        if shape is not None and (_is_standard(visit.op) or not is_fresh):
            shape = (None,) * len(shape)
        return TensorInfo.of(inferred.element or record.tensor_type.elem_type, shape, causes=inferred.causes)

    def _recorded_shape(self, record: Any) -> Shape | None:
        if not record.tensor_type.HasField("shape"):
            return None
        axes = record.tensor_type.shape.dim
        return tuple(axis.dim_value if axis.dim_value > 0 else self._sizes.get(axis.dim_param) for axis in axes)


def _unknown(why: str) -> TensorInfo:
    return TensorInfo(causes=frozenset([Cause(why)]))


def _is_standard(op: Op) -> bool:
    return bool(onnx.defs.has(op.proto.op_type, op.proto.domain))


def _is_sized(tensor: TensorInfo) -> bool:
    if tensor.items is not None:
        return all(map(_is_sized, tensor.items))
    if tensor.type.HasField("sequence_type"):
        return TensorInfo(tensor.type.sequence_type.elem_type).sizes is not None
    return tensor.sizes is not None and bool(tensor.element)
