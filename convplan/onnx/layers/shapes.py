"""Works out the shape of every tensor of a model, node by node, from the shapes of its inputs.

The shapes that a model records go stale when its inputs are edited, so they are not believed. Small constants are
computed on the way, because exporters derive the arguments of Pad, Slice, Reshape and Resize from other shapes.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from convplan.layouts.checks import whole_number
from convplan.layouts.errors import DescriptorError, shown
from convplan.onnx.layers.inference import INVALID, infer_node
from convplan.onnx.reading.control_flow import graphs_of, in_order, infer_control_flow
from convplan.onnx.reading.evaluation import FOLDED
from convplan.onnx.reading.tensors import Cause, Shape, Step, Tensor, name_of, numbers_of, operator_of, opsets_of

Scope = ChainMap[str, Tensor]


class Shapes(NamedTuple):
    steps: list[Step]  # in the graph's order, with those of a branch or a loop before the node that holds it
    outputs: list[Tensor]  # of the graph, and of its branches and loops


def infer_shapes(model: Any, sizes: Mapping[str, int], folder: str | None) -> Shapes:
    """`sizes` settles open axes, by their names or as "tensor[2]". `folder` holds the model's external data."""
    walker = _Walker(model, sizes, folder)
    weights = {each.name for each in model.graph.initializer}
    scope: Scope = ChainMap({each.name: walker.input(each) for each in model.graph.input if each.name not in weights})
    shapes = Shapes([], [])
    walker.walk(model.graph, scope, shapes, is_nested=False)
    if strangers := sizes.keys() - walker.settled:
        raise DescriptorError(f"sizes has {shown(sorted(strangers, key=str))}; the model's open axes are {walker.open}")
    return shapes


class _Walker:
    def __init__(self, model: Any, sizes: Mapping[str, int], folder: str | None) -> None:
        self.folder = folder
        self.opsets = opsets_of(model)
        self.sizes: dict[str, int] = {}
        for value in model.graph.input:
            for number, axis in enumerate(value.type.tensor_type.shape.dim[:1]):
                if axis.dim_value <= 0:
                    self.sizes[axis_name(value.name, number, axis)] = 1
        self.sizes |= {name: whole_number(size, f"sizes[{name!r}]", 1) for name, size in sizes.items()}
        self.settled: set[str] = set()  # the keys of `sizes` that found their axis
        self._open: dict[str, None] = {}

    @property
    def open(self) -> list[str]:
        return list(self._open)

    def input(self, value: Any) -> Tensor:
        if not value.type.HasField("tensor_type"):
            cause = Cause(f"the input {value.name} is not a tensor; export the model with tensors as its inputs")
            return Tensor(causes=frozenset([cause]))
        declared = Tensor(value.type)
        if declared.shape is None:
            tensor = self._settled(value.name, declared)
            if tensor.shape is None:
                cause = Cause(f"the input {value.name} has no shape; give sizes to {value.name}[0], [1] and so on")
                tensor.causes = frozenset([cause])
            return tensor
        shape: list[int | None] = []
        causes = set()
        for number, axis in enumerate(value.type.tensor_type.shape.dim):
            if axis.dim_value > 0:
                shape.append(axis.dim_value)
                continue
            name = axis_name(value.name, number, axis)
            self._open[name] = None
            self.settled.add(name)
            shape.append(self.sizes.get(name))
            if name not in self.sizes:
                causes.add(Cause("", (name,)))
        return Tensor(Tensor.of(declared.element, shape).type, causes=frozenset(causes))

    def walk(self, graph: Any, scope: Scope, found: Shapes, is_nested: bool) -> list[Tensor]:
        scope.update({each.name: self._stored(each) for each in graph.initializer if each.name not in scope.maps[0]})
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = Tensor.of(sparse.values.data_type, sparse.dims)
        records = {each.name: each.type for each in (*graph.output, *graph.value_info)}
        records |= {each.name: scope[each.name].type for each in graph.initializer}
        for node in in_order(graph.node):
            inputs = [_look_up(scope, name) if name else None for name in node.input]
            outputs = self._outputs(node, inputs, scope, found, records)
            scope.update(zip(node.output, outputs, strict=True))
            found.steps.append(Step(node, inputs, outputs, is_nested))
        results = [_look_up(scope, each.name) for each in graph.output]
        found.outputs.extend(results)
        return results

    def _outputs(
        self, node: Any, inputs: list[Tensor | None], scope: Scope, found: Shapes, records: Mapping[str, Any]
    ) -> list[Tensor]:
        given = [each for each in inputs if each is not None]
        inherited = frozenset[Cause]().union(*(each.causes for each in given))
        try:
            outputs = self._inferred(node, inputs, scope, found)
        except (*INVALID, LookupError, TypeError) as error:
            reason = str(error).strip().rpartition("Error] ")[2][:200]
            cause = Cause(f"node {name_of(node)} does not fit its inputs ({reason}); check the model and its sizes")
            return [Tensor(causes=inherited or frozenset([cause])) for _ in node.output]
        # Such a value would be known if the shapes before it were, so whatever needs it has the same causes.
        awaits_shapes = operator_of(node) in ("Shape", "Size") or (
            operator_of(node) in FOLDED and all(each.value is not None or each.causes for each in given)
        )
        results = []
        for name, tensor in zip(node.output, outputs, strict=True):
            if tensor.shape is None and tensor.items is None and not inherited and name in records:
                tensor = self._from_record(records[name], tensor, node, inputs, records)
            tensor = self._settled(name, tensor)
            if tensor.value is not None:
                tensor.causes = frozenset()
            elif _is_sized(tensor):
                tensor.causes = inherited if awaits_shapes else frozenset()
            else:
                tensor.causes = (tensor.causes | inherited) or frozenset([self._new_cause(node, name, tensor)])
            results.append(tensor)
        return results

    def _inferred(self, node: Any, inputs: list[Tensor | None], scope: Scope, found: Shapes) -> list[Tensor]:
        if operator_of(node) == "Constant":
            return [self._constant(node)]
        graphs = graphs_of(node)
        if not graphs:
            return infer_node(node, inputs, self.opsets)
        inner: dict[int, Shapes] = {}

        def walk(graph: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
            names = [each.name for each in graph.input]
            own = {name: self._argument(node, name, each) for name, each in zip(names, arguments, strict=True)}
            shapes = inner[id(graph)] = Shapes([], [])
            return self.walk(graph, scope.new_child(own), shapes, is_nested=True)

        try:
            outputs = infer_control_flow(node, inputs, walk)
        finally:
            # The graphs of an unknown or malformed node have unknown inputs, but their nodes must not go missing.
            for graph in graphs:
                if id(graph) not in inner:
                    walk(graph, [Tensor() for _ in graph.input])
                found.steps.extend(inner[id(graph)].steps)
                found.outputs.extend(inner[id(graph)].outputs)
        if len(outputs) != len(node.output):
            raise ValueError(f"its graph has {len(outputs)} outputs")
        return [dataclasses.replace(each) for each in outputs]

    def _argument(self, node: Any, name: str, tensor: Tensor) -> Tensor:
        tensor = self._settled(name, dataclasses.replace(tensor))
        if not _is_sized(tensor) and not tensor.causes:
            tensor.causes = frozenset([self._new_cause(node, name, tensor)])
        return tensor

    def _constant(self, node: Any) -> Tensor:
        (attribute,) = node.attribute
        if attribute.name == "value":
            return self._stored(onnx.helper.get_attribute_value(attribute))
        if (numbers := numbers_of(attribute)) is not None:
            return Tensor.constant(numbers)
        return infer_node(node, [], self.opsets)[0]

    def _stored(self, stored: Any) -> Tensor:
        """Small tensors are read, even from another file. One that cannot be has only its shape."""
        tensor = Tensor.of(stored.data_type, stored.dims)
        is_external = onnx.external_data_helper.uses_external_data(stored)
        is_at_hand = self.folder is not None or not is_external
        if is_at_hand and tensor.is_small and stored.data_type != onnx.TensorProto.STRING:
            copy = onnx.TensorProto()  # reading external data changes it
            copy.CopyFrom(stored)
            try:
                tensor.value = onnx.numpy_helper.to_array(copy, self.folder or "")
            except (*INVALID, OSError, TypeError, KeyError):
                return tensor
        return tensor

    def _settled(self, name: str, tensor: Tensor) -> Tensor:
        """With the sizes that the caller gives to its unknown axes."""
        shape = tensor.shape
        if shape is None and tensor.element and f"{name}[0]" in self.sizes:
            rank = next(number for number in itertools.count() if f"{name}[{number}]" not in self.sizes)
            shape = (None,) * rank
        if shape is None or None not in shape:
            return tensor
        keys = [f"{name}[{number}]" for number in range(len(shape))]
        self.settled.update(key for key, size in zip(keys, shape, strict=True) if size is None)
        shape = tuple(self.sizes.get(key) if size is None else size for key, size in zip(keys, shape, strict=True))
        settled = Tensor.of(tensor.element, shape)
        settled.causes = tensor.causes if None in shape else frozenset()
        if None not in shape:
            self._open.update(dict.fromkeys(key for key in keys if key in self.sizes))
        return settled

    def _from_record(
        self, record: Any, inferred: Tensor, node: Any, inputs: list[Tensor | None], records: Mapping[str, Any]
    ) -> Tensor:
        """For an output that nothing else describes, such as that of a custom operator.

        Its record gives its type and rank. The sizes count only if the records of the node's inputs are still true.
        """
        shape = self._recorded_shape(record)
        data = [(name, each) for name, each in zip(node.input, inputs, strict=True) if each and each.value is None]
        is_fresh = not onnx.defs.has(node.op_type, node.domain) and all(
            name in records and self._recorded_shape(records[name]) == each.shape for name, each in data
        )
        if shape is not None and not is_fresh:
            shape = (None,) * len(shape)
        if not record.HasField("tensor_type"):
            return inferred
        return Tensor(Tensor.of(inferred.element or record.tensor_type.elem_type, shape).type, causes=inferred.causes)

    def _recorded_shape(self, record: Any) -> Shape | None:
        if not record.tensor_type.HasField("shape"):
            return None
        axes = record.tensor_type.shape.dim
        return tuple(axis.dim_value if axis.dim_value > 0 else self.sizes.get(axis.dim_param) for axis in axes)

    def _new_cause(self, node: Any, name: str, tensor: Tensor) -> Cause:
        """For a tensor whose shape is unknown although all before it are known."""
        maker = f"the {operator_of(node)} node {name_of(node)}"
        if not tensor.element:
            return Cause(f"the output of {maker} is not known; record the type and shape of {name} in value_info")
        if tensor.shape is None:
            return Cause(f"the output of {maker} has no known rank; give sizes to {name}[0], [1] and so on")
        axes = tuple(f"{name}[{number}]" for number, size in enumerate(tensor.shape) if size is None)
        self._open.update(dict.fromkeys(axes))
        if not onnx.defs.has(node.op_type, node.domain):
            return Cause(f"convplan does not know the size that {maker} gives", axes)
        return Cause(f"{maker} has a size that is known only when it runs", axes)


def axis_name(tensor: str, number: int, axis: Any) -> str:
    """Some exporters call every open axis "?" or "-1", which does not make them equal."""
    return str(axis.dim_param) if axis.dim_param not in ("", "?", "-1", "None") else f"{tensor}[{number}]"


def _is_sized(tensor: Tensor) -> bool:
    if tensor.items is not None:
        return all(map(_is_sized, tensor.items))
    if tensor.type.HasField("sequence_type"):
        return Tensor(tensor.type.sequence_type.elem_type).sizes is not None
    return tensor.sizes is not None and bool(tensor.element)


def _look_up(scope: Scope, name: str) -> Tensor:
    if name in scope:
        return scope[name]
    return Tensor(causes=frozenset([Cause(f"nothing computes {name}; check the model with onnx.checker")]))
