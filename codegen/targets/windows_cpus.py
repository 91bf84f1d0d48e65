"""What Windows says about the CPUs of this process's processor group. Other systems get empty answers."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

_RECORD = struct.Struct("<Qi4xB3xIi4x")  # SYSTEM_LOGICAL_PROCESSOR_INFORMATION
_MOST_RECORDS = 1024  # a group has at most 64 CPUs
_CORE, _CACHE = 0, 2  # relations
_DATA_CACHES = (0, 2)  # the kinds that hold data
_THIS_PROCESS = ctypes.c_void_p(-1)


class _Record(NamedTuple):
    mask: int  # of the CPUs that it describes
    relation: int
    level: int  # this and the rest are a cache's
    size: int
    kind: int


def affinity() -> set[int]:
    """The CPUs that this process may use. It is empty if they span groups."""
    own, of_system = ctypes.c_size_t(), ctypes.c_size_t()
    if sys.platform == "win32":
        ctypes.windll.kernel32["GetProcessAffinityMask"](_THIS_PROCESS, ctypes.byref(own), ctypes.byref(of_system))
    return {cpu for cpu in range(own.value.bit_length()) if own.value >> cpu & 1}


def core_of(cpu: int) -> int | None:
    """The mask of the CPUs on this one's core."""
    return next((core for core in _cores() if core >> cpu & 1), None)


def data_caches(cpu: int) -> Iterator[tuple[int, int, int]]:
    """The level and bytes of each of a CPU's caches, and how many cores share it."""
    for each in _records():
        if each.relation == _CACHE and each.kind in _DATA_CACHES and each.mask >> cpu & 1:
            yield each.level, each.size, sum(bool(core & each.mask) for core in _cores())


def _cores() -> list[int]:
    return [each.mask for each in _records() if each.relation == _CORE]


@functools.cache
def _records() -> list[_Record]:
    return [_Record(*fields) for fields in _RECORD.iter_unpack(_processor_information())]


def _processor_information() -> bytes:
    if sys.platform == "win32":
        records = ctypes.create_string_buffer(_MOST_RECORDS * _RECORD.size)
        size = ctypes.c_uint32(len(records))
        if ctypes.windll.kernel32["GetLogicalProcessorInformation"](records, ctypes.byref(size)):
            return records.raw[: size.value]
    return b""
