"""A model's inputs and outputs as it declares them, and the checks of what a caller feeds it."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convplan.layouts.errors import BindError, UnsupportedError, shown
from convplan.layouts.stored import stored
from convplan.memory.arrays import Array

_EXAMPLE_SIZE = 64  # the made-up length of an open axis, other than a batch


@stored("onnx.Session port")
class NodeArg(NamedTuple):
    """An input or an output, with the attributes that ONNX Runtime gives it."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]  # an open axis has its name, or None


@stored("onnx.Session metadata")
class ModelMetadata(NamedTuple):
    """What a model says about itself, with the attributes that ONNX Runtime gives it."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Port(NamedTuple):
    described: NodeArg
    dtype: Any  # None unless it is a tensor
    shape: tuple[int | None, ...] | None  # None if not even the rank is known
    keys: Mapping[int, str]  # the key in `sizes` of each open axis
    is_optional: bool

    @property
    def can_be_made_up(self) -> bool:
        return self.shape is not None and self.dtype is not None and not self.dtype.hasobject


class ModelInputs:
    def __init__(self, ports: Sequence[Port]) -> None:
        self.ports = {each.described.name: each for each in ports}
        self._required = {name for name, each in self.ports.items() if not each.is_optional}

    @property
    def are_fixed(self) -> bool:
        return all(each.dtype is not None and each.shape is not None and not each.keys for each in self.ports.values())

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        for name in feeds:
            if name not in self.ports:
                raise BindError(f"the model has no input {shown(name)}; its inputs are {shown(list(self.ports))}")
        if missing := sorted(self._required - feeds.keys()):
            raise BindError(f"the inputs {shown(missing)} are missing; give an array for each")
        return {
            name: each if self.ports[name].dtype is None else self._array(name, each) for name, each in feeds.items()
        }

    def examples(self, sizes: Mapping[str, int], batch: int = 1) -> dict[str, Array]:
        """Make up feeds. `sizes` gives open axes by name or as "input[2]".

        Float tensors are normal. Everything else is ones, since a vector or a scalar is most likely a parameter.
        """
        random, found = np.random.default_rng(0), {}
        for name, port in self.ports.items():
            if not port.can_be_made_up:
                raise UnsupportedError(f"the input {shown(name)} is no tensor of numbers with a known rank")
            shape: list[Any] = list(port.shape or ())
            for axis, key in port.keys.items():
                shape[axis] = sizes.get(key, _EXAMPLE_SIZE if axis else batch)
            is_data = "float" in port.dtype.name and len(shape) > 1
            found[name] = (
                np.asarray(random.standard_normal(shape), port.dtype) if is_data else np.ones(shape, port.dtype)
            )
        return found

    def _array(self, name: str, given: Any) -> Array:
        described, dtype, shape, _, _ = self.ports[name]
        try:
            array = given.numpy() if is_ort_value(given) else np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise BindError(f"the input {shown(name)} is no array ({error}); pass a NumPy array") from None
        if isinstance(given, list | tuple | int | float):
            array = _as_type(name, array, dtype)
        if array.dtype != dtype and not (dtype.hasobject and array.dtype.kind in "US"):
            raise BindError(f"the input {shown(name)} has type {array.dtype}; the model needs {dtype}, so use astype")
        if shape is not None and shape != array.shape:
            pairs = zip(shape, array.shape, strict=False)
            if len(shape) != array.ndim or any(wanted not in (None, size) for wanted, size in pairs):
                raise BindError(
                    f"the input {shown(name)} has shape {list(array.shape)}; the model needs {described.shape}"
                )
        return array


def is_ort_value(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("onnxruntime"), "OrtValue", ()))


def shapes_of(feeds: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: each.shape for name, each in feeds.items() if isinstance(each, np.ndarray)}


def changed_axes(first: Mapping[str, Sequence[int]], second: Mapping[str, Sequence[int]]) -> set[tuple[str, int]]:
    """The axes whose lengths differ, among the tensors that both have."""
    pairs = {name: zip(shape, second.get(name, ()), strict=False) for name, shape in first.items()}
    return {(name, axis) for name, each in pairs.items() for axis, (a, b) in enumerate(each) if a != b}


def shapes_in_words(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} of shape {list(shape)}" for name, shape in shapes.items())


def _as_type(name: str, numbers: Array, dtype: Any) -> Array:
    """Convert Python's numbers, which have no width of their own, to an input's type."""
    if numbers.dtype.kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if numbers.size and not limits.min <= int(numbers.min()) <= int(numbers.max()) <= limits.max:
            raise BindError(f"the input {shown(name)} is {dtype}; give numbers from {limits.min} to {limits.max}")
        return numbers.astype(dtype)
    return numbers.astype(dtype) if np.can_cast(numbers.dtype, dtype, "same_kind") or not numbers.size else numbers
