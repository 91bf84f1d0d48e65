"""Reads and writes DLPack's capsules. NumPy and CuPy would refuse narrow floats, and CuPy drop the read-only flag."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.cuda.gpu import LEGACY_STREAM
from convplan.layouts.elements import ELEMENTS, Element

CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # the types of device
_VERSION = (1, 1)
_READ_ONLY, _IS_COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}  # by type code; the bits follow
_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_UINT = 1
_NARROW_CODES = {"bfloat16": 4} | {name: code for code, name in _NAMES.items() if name in ELEMENTS}  # unknown to NumPy


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None for C order
    dtype: str
    writeable: bool
    capsule: Any  # keeps the memory alive


def export_of(value: Any, stream: int) -> Export:
    """Export `value` through DLPack. Its library makes sure that the values are ready for work on `stream`."""
    stream = int(stream) or LEGACY_STREAM  # DLPack forbids CUDA's own zero
    try:
        capsule = value.__dlpack__(stream=stream, max_version=_VERSION, copy=False)
    except TypeError:  # DLPack before 1.0
        capsule = value.__dlpack__(stream=stream)
    tensor, header = _opened(capsule)
    writeable = not (header and header.flags & _READ_ONLY)
    if tensor.lanes != 1 or tensor.code not in _KINDS | _NAMES:
        raise ValueError(f"DLPack's type {tensor.code}, of {tensor.lanes} x {tensor.bits} bits, is not supported")
    dtype = _NAMES.get(tensor.code) or f"{_KINDS[tensor.code]}{tensor.bits}"
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return Export(address, tuple(tensor.shape[: tensor.ndim]), strides, dtype, writeable, capsule)


def host_array(value: Any) -> np.ndarray[Any, Any]:
    """`np.from_dlpack`, also for narrow floats, which cross as unsigned integers."""
    bits = _AsBits(value)
    array = np.from_dlpack(bits)
    return array.view(bits.narrow.dtype) if bits.narrow else array


class _AsBits:
    def __init__(self, value: Any) -> None:
        self._value = value
        self.narrow: Element | None = None  # what the bits of the export stand for

    def __dlpack__(self, **keywords: Any) -> Any:
        capsule = self._value.__dlpack__(**keywords)
        tensor, _ = _opened(capsule)
        for name, code in _NARROW_CODES.items():
            if (tensor.code, tensor.bits) == (code, 8 * ELEMENTS[name].size):
                tensor.code, self.narrow = _UINT, ELEMENTS[name]
        return capsule


class _Keeper(bytearray):
    owner: Any


def capsule_of(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    kind: Element,
    device: tuple[int, int],
    owner: Any,
    max_version: tuple[int, int] | None,
    is_copy: bool,
) -> Any:
    """A capsule for this memory, which keeps `owner` alive. The strides count elements.

    NumPy exports a stand-in, and the capsule is then pointed at the memory. So its deleter is NumPy's, in C, which
    unlike a callback may run on any thread, during an exception, or after the interpreter has ended.
    """
    keeper = _Keeper(kind.size)
    keeper.owner = owner
    dtype = f"u{kind.size}" if kind.name in _NARROW_CODES else kind.dtype
    stand_in = np.ndarray(shape, dtype, keeper, strides=[0] * len(shape))
    capsule = stand_in.__dlpack__(max_version=max_version) if max_version else stand_in.__dlpack__()
    tensor, header = _opened(capsule)
    tensor.data, tensor.device[:] = address, device
    tensor.code = _NARROW_CODES.get(kind.name, tensor.code)
    if tensor.strides:  # an array of at most one element may have none
        for axis, stride in enumerate(strides):
            tensor.strides[axis] = stride
    if header and is_copy:
        header.flags |= _IS_COPIED
    return capsule


def _opened(capsule: Any) -> tuple[_DLTensor, _Versioned | None]:
    """The description in a capsule, and from DLPack 1.0 on the header around it."""
    if not _is_named(capsule, b"dltensor_versioned"):
        return _DLTensor.from_address(_contents(capsule, b"dltensor")), None
    header = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
    if header.major != _VERSION[0]:
        raise ValueError(f"it has version {header.major} of DLPack")
    return header.tensor, header
