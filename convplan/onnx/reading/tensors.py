"""Reads a model's protobuf messages: tensor types, attributes, names and opsets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx

from convplan.frontend.operands import Quantised
from convplan.layouts.memo import cached_property
from convplan.memory.arrays import Array

Shape = tuple[int | None, ...]  # None is an axis of unknown size
MOST_CONSTANT_ELEMENTS = 1 << 16  # enough for a scale per channel. `convolutions` never reads or computes more
# What the onnx package raises for a model that is not valid.
INVALID = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


class Cause(NamedTuple):
    """Why a shape is not known, and what the user can do about it."""

    text: str
    axes: tuple[str, ...] = ()  # the keys of `sizes` that would settle it


@dataclass(frozen=True)
class TensorInfo:
    """What is known about a tensor, or a sequence of tensors, before the model runs."""

    type: Any = field(default_factory=onnx.TypeProto)
    value: Any = None  # an array, or `Numbers` if it holds sizes that are not known
    causes: frozenset[Cause] = frozenset()  # why the shape is unknown, or a value that is computed from a shape
    items: tuple[TensorInfo, ...] | None = None  # the members of a sequence
    quantised: Quantised | None = None  # how it was stored, if it comes from a DequantizeLinear

    @classmethod
    def of(cls, element: int, shape: Sequence[int | None] | None, **fields: Any) -> TensorInfo:
        return cls(onnx.helper.make_tensor_type_proto(element, shape), **fields)

    @classmethod
    def like(cls, operand: Any, value: Any = None) -> TensorInfo:
        """A tensor with the type and shape of an array, or of another operand of a translation."""
        return cls.of(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(operand.dtype)), operand.shape, value=value)

    @property
    def array(self) -> Array | None:
        """The value, if all of it is known."""
        return self.value if isinstance(self.value, np.ndarray) else None

    @property
    def element(self) -> int:
        """ONNX's code for the type of the elements, or 0."""
        return int(self.type.tensor_type.elem_type)

    @property
    def dtype(self) -> Any:
        try:
            return onnx.helper.tensor_dtype_to_np_dtype(self.element)
        except KeyError:
            return None

    @cached_property
    def shape(self) -> Shape | None:
        """The shape, or None if not even the rank is known."""
        if not self.type.tensor_type.HasField("shape"):
            return None
        axes = self.type.tensor_type.shape.dim
        return tuple(axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None for axis in axes)

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if all of it is known."""
        shape: Any = self.shape
        return None if shape is None or None in shape else shape

    @property
    def is_small(self) -> bool:
        sizes = self.sizes
        return sizes is not None and math.prod(sizes) <= MOST_CONSTANT_ELEMENTS


def attributes_of(node: Any) -> dict[str, Any]:
    found = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {name: each.decode(errors="replace") if isinstance(each, bytes) else each for name, each in found.items()}


def numbers_of(attribute: Any) -> Array | None:
    """The numbers that a Constant node's attribute lists, or None if it holds a tensor or text."""
    if not attribute.name.startswith(("value_int", "value_float")):
        return None
    return np.array(onnx.helper.get_attribute_value(attribute), np.int64 if "int" in attribute.name else np.float32)


def opsets_of(model: Any) -> dict[str, int]:
    """The model's opset for each domain. The standard domain has the empty name."""
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import}


def axis_name(tensor: str, number: int, axis: Any) -> str:
    """The key by which a user gives an open axis its size. Exporters' "?" and "-1" do not make two axes equal."""
    return str(axis.dim_param) if axis.dim_param not in ("", "?", "-1", "None") else f"{tensor}[{number}]"


def name_of(node: Any) -> str:
    return str(node.name or "/".join(node.output))


def operator_of(node: Any) -> str:
    """The operator with its domain, such as "Conv" or "com.microsoft.FusedConv"."""
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def declared(name: str, dtype: Any, shape: Sequence[int | None] | None = None) -> Any:
    """The ValueInfoProto of a tensor. None stands for an open axis, or an unknown rank."""
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)
