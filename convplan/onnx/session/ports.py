"""A model's inputs and outputs as it declares them, and the checks of what a caller feeds it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from convplan.layouts.errors import BindError, UnsupportedError, shown
from convplan.layouts.stored import stored
from convplan.memory.arrays import Array
from convplan.onnx.reading.tensors import TensorInfo, axis_name

_EXAMPLE_SIZE = 64  # the made-up length of an open axis, other than a batch


@stored("onnx.Session port")
class NodeArg(NamedTuple):
    """An input or an output, with the attributes that ONNX Runtime gives it."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]  # an open axis has its name, or None


def described(value: Any) -> NodeArg:
    axes = value.type.tensor_type.shape.dim
    shape = [axis.dim_value if _is_fixed(axis) else axis.dim_param or None for axis in axes]
    return NodeArg(value.name, _type_in_words(value.type), shape)


def open_axes(value: Any) -> list[int]:
    return [number for number, axis in enumerate(value.type.tensor_type.shape.dim) if not _is_fixed(axis)]


class ModelInputs:
    def __init__(self, declared: Mapping[str, Any]) -> None:
        self._declared = declared
        tensors = {name: TensorInfo(value.type) for name, value in declared.items()}
        self.forms = {name: (each.dtype, each.shape) for name, each in tensors.items() if each.dtype is not None}
        self._required = {name for name, value in declared.items() if not value.type.HasField("optional_type")}

    @property
    def are_fixed(self) -> bool:
        shapes = [shape for _, shape in self.forms.values()]
        return len(shapes) == len(self._declared) and all(shape is not None and None not in shape for shape in shapes)

    def checked(self, feeds: Any) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise BindError(f"input_feed is a {type(feeds).__name__}; pass a dict from names to arrays")
        for name in feeds:
            if name not in self._declared:
                raise BindError(f"the model has no input {shown(name)}; its inputs are {shown(list(self._declared))}")
        if missing := sorted(self._required - feeds.keys()):
            raise BindError(f"the inputs {shown(missing)} are missing; give an array for each")
        return {name: self._array(name, each) if name in self.forms else each for name, each in feeds.items()}

    def examples(self, sizes: Mapping[str, int], batch: int = 1) -> dict[str, Array]:
        """Make up feeds: normal floats, and ones for other types. `sizes` gives open axes by name or as "input[2]"."""
        random, found = np.random.default_rng(0), {}
        for name, value in self._declared.items():
            dtype, declared = self.forms.get(name, (None, None))
            if declared is None or dtype.hasobject:
                raise UnsupportedError(f"the input {shown(name)} is no tensor of numbers with a known rank")
            shape: list[Any] = list(declared)
            for number in open_axes(value):
                key = axis_name(name, number, value.type.tensor_type.shape.dim[number])
                shape[number] = sizes.get(key, _EXAMPLE_SIZE if number else batch)
            found[name] = (
                np.asarray(random.standard_normal(shape), dtype) if "float" in dtype.name else np.ones(shape, dtype)
            )
        return found

    def _array(self, name: str, given: Any) -> Array:
        dtype, shape = self.forms[name]
        try:
            array = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise BindError(f"the input {shown(name)} is no array ({error}); pass a NumPy array") from None
        if isinstance(given, list | tuple | int | float):
            array = _as_type(name, array, dtype)
        if array.dtype != dtype and not (dtype.hasobject and array.dtype.kind in "US"):
            raise BindError(f"the input {shown(name)} has type {array.dtype}; the model needs {dtype}, so use astype")
        if shape is not None and shape != array.shape:
            pairs = zip(shape, array.shape, strict=False)
            if len(shape) != array.ndim or any(wanted not in (None, size) for wanted, size in pairs):
                wanted = described(self._declared[name]).shape
                raise BindError(f"the input {shown(name)} has shape {list(array.shape)}; the model needs {wanted}")
        return array


def _as_type(name: str, numbers: Array, dtype: Any) -> Array:
    """Convert Python's numbers, which have no width of their own, to an input's type."""
    if numbers.dtype.kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if numbers.size and not limits.min <= int(numbers.min()) <= int(numbers.max()) <= limits.max:
            raise BindError(f"the input {shown(name)} is {dtype}; give numbers from {limits.min} to {limits.max}")
        return numbers.astype(dtype)
    return numbers.astype(dtype) if np.can_cast(numbers.dtype, dtype, "same_kind") or not numbers.size else numbers


def _is_fixed(axis: Any) -> bool:
    return bool(axis.HasField("dim_value") and axis.dim_value >= 0)


def _type_in_words(kind: Any) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_in_words(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_in_words(kind.optional_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({_element_in_words(kind.map_type.key_type)},{_type_in_words(kind.map_type.value_type)})"
    return f"tensor({_element_in_words(kind.tensor_type.elem_type)})"


def _element_in_words(code: int) -> str:
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    return str(names.get(code, "undefined"))
