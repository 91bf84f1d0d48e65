"""A model's bytes and its external data, which need no onnx package to read.

A compiled model is stored without its weights. It says where each lies among these bytes instead.
"""

from __future__ import annotations

import bisect
import hashlib
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convplan.execution import encoding
from convplan.layouts.errors import DescriptorError, shown
from convplan.memory.arrays import Array, address

LEAST_WEIGHT_BYTES = 1024  # smaller arrays are simply stored


class Stretch(NamedTuple):
    """Where the model says that one external weight lies."""

    weight: str
    location: str
    offset: str
    length: str


class ExternalData:
    """Reads weights from the files beside a model, and keeps them. The files may then change or go."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self.stretches: dict[Stretch, bytes] = {}

    def read(self, stretch: Stretch) -> bytes:
        if stretch not in self.stretches:
            self.stretches[stretch] = self._from_disk(stretch)
        return self.stretches[stretch]

    def digest(self) -> str:
        total = hashlib.sha256()
        for _, data in sorted(self.stretches.items()):
            total.update(hashlib.sha256(data).digest())
        return total.hexdigest()

    def _from_disk(self, stretch: Stretch) -> bytes:
        file, about = self._file, f"the weight {shown(stretch.weight)} lies in {shown(stretch.location)}"
        if file is None:
            raise DescriptorError(f"{about}; pass the model's path, so that this can be found beside it")
        try:
            path = (file.parent / stretch.location).resolve()
            offset, length = int(stretch.offset), int(stretch.length)
            # In a download cache, the model and its data are both symbolic links into another folder.
            if not any(map(path.is_relative_to, (file.parent.resolve(), file.resolve().parent))):
                raise DescriptorError(
                    f"{about}, which is outside the model's folder; save the model with its data there"
                )
            if not path.is_file():
                raise DescriptorError(f"{about}, which is missing; put that file beside {file}")
            if not 0 <= offset <= offset + max(length, 0) <= path.stat().st_size:
                raise DescriptorError(f"{about}, which is too short for it; export or download the model again")
            with path.open("rb") as stream:
                stream.seek(offset)
                return stream.read(max(length, -1))
        except DescriptorError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise DescriptorError(f"{about}, which cannot be read: {error}") from None


def file_of(model: Any) -> Path | None:
    return Path(os.fsdecode(model)) if isinstance(model, str | os.PathLike) else None


def is_proto(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("onnx"), "ModelProto", ()))


def bytes_of(model: Any) -> bytes:
    """A model in its serialised form. It may be given as a path, as bytes or as a ModelProto."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if is_proto(model):
        try:
            return bytes(model.SerializeToString())
        except Exception as error:  # the type depends on protobuf's version
            raise DescriptorError(f"this model is too large ({error}); save it with external data") from None
    if (file := file_of(model)) is None:
        kind = type(model).__name__
        raise DescriptorError(f"model is a {kind}; pass the path of a .onnx file, its bytes, or a ModelProto")
    try:
        return file.read_bytes()
    except (OSError, ValueError) as error:
        raise DescriptorError(f"cannot read {file} as an ONNX model: {error}") from None


class _Place(NamedTuple):
    stretch: Stretch | None  # None is the model's own bytes
    offset: int
    elements: int
    dtype: Any


class ModelSource:
    def __init__(self, model: Any) -> None:
        self.data: encoding.Bytes = bytes_of(model)
        self.file = file_of(model)
        self.external = ExternalData(self.file)

    def __getstate__(self) -> dict[str, Any]:
        """For a helper process. A `memoryview` cannot be pickled."""
        return {**vars(self), "data": bytes(self.data)}

    def decoded(self, data: bytes) -> Any:
        """Undo `Weights.encoded`. The weights in the result are read-only, and may be unaligned."""
        return encoding.decoded(data, self._view)

    def _view(self, reference: tuple[Any, ...]) -> Array:
        place, shape, dtype, offset, strides = reference
        data = self.data if place.stretch is None else self.external.read(place.stretch)
        whole = np.frombuffer(data, place.dtype, place.elements, place.offset).astype(dtype, copy=False)
        return np.ndarray(shape, dtype, whole, offset, strides)


class Weights:
    """Knows which arrays hold a model's weights, and where those lie in its source."""

    def __init__(self, source: ModelSource) -> None:
        self.source, self._data = source, bytes(source.data)
        self._known: list[tuple[int, Array, _Place]] = []  # in the order of their addresses
        self._searched_to: int | None = 0

    def note(self, array: Array, stretch: Stretch | None) -> None:
        """Note an array whose bytes lie as they are in a stretch of external data, or else in the model."""
        if array.nbytes >= LEAST_WEIGHT_BYTES and (offset := 0 if stretch else self._find(array)) >= 0:
            self._add(array, _Place(stretch, offset, array.size, array.dtype))

    def converted(self, weight: Array, dtype: Any) -> Array:
        """A whole weight in another type."""
        result = weight.astype(dtype)
        if found := self._holder(weight):
            self._add(result, found[1])
        return result

    def encoded(self, value: Any) -> bytes:
        return encoding.encoded(value, self._reference)

    def _add(self, array: Array, place: _Place) -> None:
        bisect.insort(self._known, (address(array), array, place), key=lambda each: each[0])

    def _find(self, array: Array) -> int:
        """Weights are noted in about the order of the file, so each search starts where the last one ended."""
        if self._searched_to is None:
            return -1
        data, wanted = self._data, array.tobytes()
        offset = data.find(wanted, self._searched_to)
        if offset < 0:
            offset = data.find(wanted)
        self._searched_to = None if offset < 0 else offset + len(wanted)  # a miss takes long, so stop after one
        return offset

    def _holder(self, view: Array) -> tuple[int, _Place] | None:
        """The offset of a view in the weight that it is a view of, and the place of that weight."""
        number = bisect.bisect_right(self._known, address(view), key=lambda each: each[0]) - 1
        if number < 0:
            return None
        start, weight, place = self._known[number]
        offset = address(view) - start
        return (offset, place) if offset < weight.nbytes and view.dtype == weight.dtype else None

    def _reference(self, value: Array) -> tuple[Any, ...] | None:
        if value.nbytes >= LEAST_WEIGHT_BYTES and (found := self._holder(value)):
            return found[1], value.shape, value.dtype, found[0], value.strides
        return None
