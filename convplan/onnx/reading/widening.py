"""Rewrites a model's float16 arithmetic as float32, which is how ONNX Runtime computes it on a CPU.

A square or a sum that would overflow float16 is then still right, however the model spells out its norms and wherever a
session cuts it. Values are rounded to float16 where the model casts another type to float16, where it returns them, and
before the nodes whose meaning depends on the type.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from convplan.memory.arrays import Array
from convplan.onnx.reading.control_flow import graphs_of, names_read, nodes_within
from convplan.onnx.reading.source import Weights
from convplan.onnx.reading.tensors import name_of, operator_of, opsets_of
from convplan.onnx.reading.versions import schema_of

_HALF, _FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
_GELU_OPSET = 20  # the Gelu of this opset takes the same types as ONNX Runtime's own Gelu
# These operators give their result the type of their second input, so that input must not be widened.
_TYPED_LIKE_SECOND = ("CastLike", "DequantizeLinear", "com.microsoft.DequantizeLinear")


def widened(
    model: Any, nodes: list[Any], constants: dict[str, Array], weights: Weights
) -> tuple[list[Any], dict[str, Array]]:
    """The rewritten nodes, in order, and the rewritten constants. Some of the new casts have no reader."""
    graph = model.graph
    halves = {name for name, array in constants.items() if array.dtype == np.float16}
    halves |= {each.name for each in graph.input if each.type.tensor_type.elem_type == _HALF}
    if not halves and not any(map(_names_half, nodes)):
        return nodes, constants
    taken = {*constants, *(each.name for each in graph.input)}
    taken |= {name for node in nodes_within(graph) for name in node.output}
    widener = _Widener(dict(constants), halves, taken, opsets_of(model).get("", 0), weights)
    for node in nodes:
        widener.take(node)
    read = {name for node in widener.nodes for name in names_read(node)} | {each.name for each in graph.output}
    return widener.nodes, {name: array for name, array in widener.constants.items() if name in read}


class _Widener:
    def __init__(
        self, constants: dict[str, Array], halves: set[str], taken: set[str], opset: int, weights: Weights
    ) -> None:
        self.nodes: list[Any] = []
        self.constants, self._weights = constants, weights
        self._halves, self._taken, self._opset = halves, taken, opset
        self._twins: dict[str, str] = {}  # the float32 tensor that stands for a float16 one

    def take(self, node: Any) -> None:
        if not (places := self._places_to_widen(node)):
            self.nodes.append(node)
            if self._makes_half(node):
                self._halves.update(node.output[:1])
            for graph in graphs_of(node) if operator_of(node) == "If" else ():
                pairs = zip(node.output, graph.output, strict=False)
                self._halves.update(name for name, each in pairs if each.type.tensor_type.elem_type == _HALF)
            return
        wide = onnx.NodeProto()
        wide.CopyFrom(node)
        wide.name = name_of(node)
        inputs, outputs = places
        for place in inputs:
            wide.input[place] = self._twin_of(node.input[place])
        for place in outputs:
            wide.output[place] = self._new_twin(node.output[place])
        if wide.op_type == "Cast" and outputs:  # from float16 to float16, which changes nothing
            wide = onnx.helper.make_node("Identity", wide.input, wide.output, wide.name)
        self.nodes.append(wide)
        for place in outputs:
            source = self._within_range(wide) if wide.op_type == "Clip" else wide.output[place]
            self.nodes.append(_cast(source, node.output[place], _HALF))

    def _within_range(self, clip: Any) -> str:
        """A Clip's result, ready to be rounded. From opset 11, an omitted bound is the largest finite float16."""
        is_given = [any(clip.input[place : place + 1]) for place in (1, 2)]
        if self._opset < 11 or all(is_given):
            return str(clip.output[0])
        low, high, result = (self._new_name(f"{clip.output[0]}, {what}") for what in ("least", "most", "in range"))
        for name, sign, is_set in zip((low, high), (-1, 1), is_given, strict=True):
            self.constants[name] = np.array(sign * (np.inf if is_set else np.finfo(np.float16).max), np.float32)
        self.nodes.append(onnx.helper.make_node("Clip", [clip.output[0], low, high], [result]))
        return result

    def _places_to_widen(self, node: Any) -> tuple[list[int], list[int]] | None:
        """The positions of the inputs and outputs to widen, or None unless the node means the same in float32."""
        kind = operator_of(node)
        if self._halves.isdisjoint(node.input) or graphs_of(node):
            return None
        if kind == "Cast":
            is_well_formed = len(node.input) == len(node.output) == 1
            return ([0], [0] if _names_half(node) else []) if is_well_formed else None
        if kind in (*_TYPED_LIKE_SECOND, "QuantizeLinear") or "Sequence" in kind or "Optional" in kind:
            return None
        schema = schema_of("Gelu", _GELU_OPSET) if kind == "com.microsoft.Gelu" else schema_of(kind, self._opset)
        if schema is None:
            return None
        read, written = _formals(node.input, schema.inputs), _formals(node.output, schema.outputs)
        halves = {each.type_str for place, each in read.items() if node.input[place] in self._halves}
        if not halves or any("tensor(float)" not in each.types for each in read.values() if each.type_str in halves):
            return None
        # An attribute or a default may make the result float16 whatever the inputs are, as in RandomNormalLike.
        of_inputs = {each.type_str for each in read.values()}
        if any(each.type_str not in of_inputs and "tensor(float16)" in each.types for each in written.values()):
            return None
        inputs, outputs = (
            [place for place, each in side.items() if each.type_str in halves] for side in (read, written)
        )
        return inputs, outputs

    def _makes_half(self, node: Any) -> bool:
        """Whether a node that is not widened is known to give float16."""
        is_told = any(each.name == "output_dtype" and each.i for each in node.attribute)
        if operator_of(node) in _TYPED_LIKE_SECOND and not is_told:
            return not self._halves.isdisjoint(node.input[1:2])
        return _names_half(node)

    def _twin_of(self, name: str) -> str:
        if name not in self._twins and name in self.constants:
            self.constants[self._new_twin(name)] = self._weights.converted(self.constants[name], np.float32)
        elif name not in self._twins:
            self.nodes.append(_cast(name, self._new_twin(name), _FLOAT))
        return self._twins[name]

    def _new_twin(self, name: str) -> str:
        self._halves.add(name)
        self._twins[name] = self._new_name(f"{name} in float32")
        return self._twins[name]

    def _new_name(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name


def _formals(names: Sequence[str], formals: Sequence[Any]) -> dict[int, Any]:
    """The schema's parameter at each position that has a tensor. The last parameter may be variadic."""
    return {place: formals[min(place, len(formals) - 1)] for place, name in enumerate(names) if name and formals}


def _names_half(node: Any) -> bool:
    """Whether an attribute of the node makes its result float16."""
    if node.op_type == "ConstantOfShape":
        return any(each.t.data_type == _HALF for each in node.attribute)
    is_standard = node.domain in ("", "ai.onnx")
    return is_standard and any(
        each.name in ("to", "dtype", "output_dtype") and each.i == _HALF for each in node.attribute
    )


def _cast(source: str, result: str, to: int) -> Any:
    return onnx.helper.make_node("Cast", [source], [result], to=to)
