"""Reads a DLPack export of GPU memory. CuPy's reader would refuse 8-bit floats, and drop the read-only flag."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

_VERSION = (1, 1)
_READ_ONLY = 1
_LEGACY_DEFAULT_STREAM = 1  # DLPack forbids CUDA's own zero
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}  # by type code; the bits follow
_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}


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
    stream = int(stream) or _LEGACY_DEFAULT_STREAM
    try:
        capsule = value.__dlpack__(stream=stream, max_version=_VERSION, copy=False)
    except TypeError:  # DLPack before 1.0
        capsule = value.__dlpack__(stream=stream)
    if _is_named(capsule, b"dltensor_versioned"):
        versioned = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if versioned.major != _VERSION[0]:
            raise ValueError(f"it has version {versioned.major} of DLPack")
        tensor, writeable = versioned.tensor, not versioned.flags & _READ_ONLY
    else:
        tensor, writeable = _DLTensor.from_address(_contents(capsule, b"dltensor")), True
    if tensor.lanes != 1 or tensor.code not in _KINDS | _NAMES:
        raise ValueError(f"DLPack's type {tensor.code}, of {tensor.lanes} x {tensor.bits} bits, is not supported")
    dtype = _NAMES.get(tensor.code) or f"{_KINDS[tensor.code]}{tensor.bits}"
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return Export(address, tuple(tensor.shape[: tensor.ndim]), strides, dtype, writeable, capsule)
