"""Graphs and compiled images as bytes: JSON, followed by the elements of the arrays. Nothing is pickled.

Lists and JSON's own values stand for themselves. Any other value is `{kind: arguments}`. Those are numbered in the
order in which they end, and a value that occurs again is `{"again": [number]}`.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import pkgutil
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import Index, Term, index, shared_term
from convplan.codegen.ir.sizes import Size, size_of
from convplan.layouts import stored
from convplan.layouts.elements import numpy_dtype
from convplan.memory.arrays import Array

Bytes: TypeAlias = "bytes | memoryview"
_LENGTH_BYTES = 8
_JSONS_OWN = (type(None), bool, int, float, str)
_COLLECTIONS = {each.__name__: each for each in (tuple, set, frozenset)}


def encoded(value: Any, refer: Callable[[Array], Any] = lambda array: None) -> bytes:
    """The bytes of a value, for this very build. An array for which `refer` gives something is stored as that."""
    return b"".join(_Encoder(refer, is_durable=False).chunks(value))


def durably_encoded(value: Any) -> list[Bytes]:
    """The bytes of a value, in chunks, for this and every later release. They name only `stored` kinds."""
    return _Encoder(lambda array: None, is_durable=True).chunks(value)


def decoded(data: Bytes, resolve: Callable[[Any], Array] | None = None) -> Any:
    """Undo either encoding. The arrays in the result are read-only views of `data`, or come from `resolve`."""
    whole = memoryview(data)
    end = _LENGTH_BYTES + int.from_bytes(whole[:_LENGTH_BYTES], "little")
    elements, values = whole[end:], list[Any]()
    makers: dict[str, Any] = {
        **_MAKERS,
        "bytes": lambda start, length: bytes(elements[start : start + length]),
        "array": functools.partial(_array, elements),
        "reference": resolve,
    }

    def made(pairs: list[tuple[str, list[Any]]]) -> Any:
        ((kind, arguments),) = pairs
        if kind == "again":
            return values[arguments[0]]
        values.append(_COLLECTIONS[kind](arguments) if kind in _COLLECTIONS else makers[kind](*arguments))
        return values[-1]

    return json.loads(bytes(whole[_LENGTH_BYTES:end]), object_pairs_hook=made)


class _Encoder:
    def __init__(self, refer: Callable[[Array], Any], is_durable: bool) -> None:
        self._refer, self._is_durable = refer, is_durable
        self._numbers: dict[int, int] = {}  # by the ids of the values
        self._values: list[Any] = []  # which keeps those ids from being used again
        self._elements: list[Bytes] = []
        self._length = 0

    def chunks(self, value: Any) -> list[Bytes]:
        text = json.dumps(self._plain(value), separators=(",", ":")).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % CACHE_LINE)
        return [len(text).to_bytes(_LENGTH_BYTES, "little"), text, *self._elements]

    def _plain(self, value: Any) -> Any:
        if type(value) in _JSONS_OWN:
            return value
        if type(value) is list:
            return [self._plain(each) for each in value]
        if id(value) in self._numbers:
            return {"again": [self._numbers[id(value)]]}
        kind, arguments = self._parts(value)
        found = {kind: [self._plain(each) for each in arguments]}
        self._numbers[id(value)] = len(self._values)
        self._values.append(value)
        return found

    def _parts(self, value: Any) -> tuple[str, Sequence[Any]]:
        if type(value) in _COLLECTIONS.values():
            return type(value).__name__, value
        if type(value) is dict:
            return "dict", [list(value), list(value.values())]
        if type(value) is bytes:
            return "bytes", [self._appended(value), len(value)]
        if isinstance(value, np.ndarray | np.generic | np.dtype):
            return self._numpy_parts(value)
        if isinstance(value, Size) and not self._is_durable:  # as its own terms, which it shares with other sizes
            return "size", [index(value)]
        if arguments := stored.arguments_of_restore(value):
            return "stored", arguments
        if self._is_durable:
            raise TypeError(f"a {type(value).__name__} is not of a stored kind")
        return _internal_parts(value)

    def _numpy_parts(self, value: Any) -> tuple[str, Sequence[Any]]:
        if isinstance(value, np.dtype):
            return "dtype", [value.name if value.isnative and value.kind not in "SU" else value.str]
        if isinstance(value, np.generic):
            return "scalar", [np.asarray(value)]
        if value.dtype.hasobject:
            return "objects", [value.shape, list(value.flat)]
        if (reference := self._refer(value)) is not None:
            return "reference", [reference]
        # A transposed array keeps its order in memory, and a broadcast one stays small.
        core = value[*(slice(None if stride else 1) for stride in value.strides), ...]
        order = sorted(range(core.ndim), key=lambda axis: -abs(core.strides[axis]))
        dense = np.asarray(core.transpose(order), order="C")
        start = self._appended(dense.reshape(-1).view(np.uint8).data)
        return "array", [value.dtype, start, list(dense.shape), order, list(value.shape)]

    def _appended(self, data: Bytes) -> int:
        """Add bytes after the JSON, and return where they start."""
        start, gap = self._length, bytes(-len(data) % CACHE_LINE)
        self._elements += [data, gap]
        self._length += len(data) + len(gap)
        return start


def _internal_parts(value: Any) -> tuple[str, Sequence[Any]]:
    """The parts of a value that only this build can read, since they name its classes and functions."""
    if isinstance(value, Index):
        return "index", [list(value.terms), list(value.terms.values()), value.constant]
    if isinstance(value, Term):
        return "term", [value.operation, value.operands, value.low, value.high, value.label]
    if isinstance(value, functools.partial) and not value.keywords:
        return "partial", [value.func, *value.args]
    if isinstance(value, type | types.FunctionType):
        return "name", [f"{value.__module__}:{value.__qualname__}"]
    if isinstance(value, tuple):
        return "record", [type(value), *value]
    return "instance", [type(value), *(getattr(value, each.name) for each in dataclasses.fields(value))]


def _array(elements: memoryview, dtype: Any, start: int, sizes: list[int], order: list[int], shape: list[int]) -> Array:
    core = np.ndarray(sizes, dtype, elements, start).transpose(sorted(range(len(order)), key=order.__getitem__))
    return core if core.shape == tuple(shape) else np.broadcast_to(core, shape)


def _named(name: str) -> Any:
    if not name.startswith("convplan."):
        raise ValueError(f"{name} is no name of convplan's")
    return pkgutil.resolve_name(name)


def _instance(kind: Any, *fields: Any) -> Any:
    value = object.__new__(kind)
    vars(value).update(zip(kind.__dataclass_fields__, fields, strict=True))
    return value


_MAKERS: dict[str, Callable[..., Any]] = {
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "dtype": numpy_dtype,
    "scalar": lambda array: array[()],
    "objects": lambda shape, items: np.array(items, object).reshape(shape),
    "stored": stored.restore,
    "size": size_of,
    "index": lambda terms, weights, constant: Index(dict(zip(terms, weights, strict=True)), constant),
    "term": shared_term,
    "partial": functools.partial,
    "name": _named,
    "record": lambda kind, *fields: tuple.__new__(kind, fields),
    "instance": _instance,
}
