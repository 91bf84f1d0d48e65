"""What is known of a model's tensors before it runs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from convplan.memory.arrays import Array

Shape = tuple[int | None, ...]  # None is an axis of unknown size
MOST_CONSTANT_ELEMENTS = 1 << 16  # enough for a scale per channel; larger tensors are never computed or read


class Cause(NamedTuple):
    """Why a shape is not known, and what the user can do about it."""

    text: str
    axes: tuple[str, ...] = ()  # the keys of `sizes` that would settle it


@dataclasses.dataclass(eq=False)  # a name is unique only within a branch, so tensors go by identity
class Tensor:
    type: Any = dataclasses.field(default_factory=onnx.TypeProto)
    value: Array | None = None
    causes: frozenset[Cause] = frozenset()  # of an unknown shape, or of a value that is computed from one
    lists_axes_of: Shape | None = None  # for a Shape node's output, when only some of its elements are known
    items: tuple[Tensor, ...] | None = None  # for a sequence

    @classmethod
    def of(cls, element: int, shape: Sequence[int | None] | None) -> Tensor:
        return cls(onnx.helper.make_tensor_type_proto(element, shape))

    @classmethod
    def constant(cls, value: Array) -> Tensor:
        element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        return cls(onnx.helper.make_tensor_type_proto(element, value.shape), value)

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

    @property
    def shape(self) -> Shape | None:
        """None if not even the rank is known."""
        if not self.type.tensor_type.HasField("shape"):
            return None
        axes = self.type.tensor_type.shape.dim
        return tuple(axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None for axis in axes)

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if all of it is known."""
        shape = self.shape
        if shape is None or None in shape:
            return None
        return tuple(size for size in shape if size is not None)

    @property
    def is_small(self) -> bool:
        sizes = self.sizes
        return sizes is not None and math.prod(sizes) <= MOST_CONSTANT_ELEMENTS


class Step(NamedTuple):
    """A node with its tensors. An optional input that is left out is None."""

    node: Any
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    is_nested: bool  # in a branch or a loop


def attributes_of(node: Any) -> dict[str, Any]:
    found = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {name: each.decode(errors="replace") if isinstance(each, bytes) else each for name, each in found.items()}


def numbers_of(attribute: Any) -> Array | None:
    """Those that a Constant node lists. None if it holds a tensor or text."""
    if not attribute.name.startswith(("value_int", "value_float")):
        return None
    return np.array(onnx.helper.get_attribute_value(attribute), np.int64 if "int" in attribute.name else np.float32)


def opsets_of(model: Any) -> dict[str, int]:
    """By domain. The standard one has the empty name."""
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import}


def name_of(node: Any) -> str:
    return str(node.name or "/".join(node.output))


def operator_of(node: Any) -> str:
    """Such as "Conv", or "com.microsoft.FusedConv"."""
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")
