"""The file of weights that goes with an object: a header of 64 bytes, and then the constants as the kernels read them.

The header has MAGIC, the format's version and the constants' length in 8 bytes each, and their SHA-256. The object
holds a copy of it, which tells foreign weights. SHA-256 would delay the first result, so Fletcher's sums find damage.
"""

from __future__ import annotations

import ctypes
import hashlib
import struct
from typing import NamedTuple

import numpy as np

from convplan.codegen.cpu import jit
from convplan.codegen.cpu.builder import LlvmFunction, LlvmModule
from convplan.codegen.targets.cpu import host_target

MAGIC = b"convplan weights"
VERSION = 1
BLOCK_BYTES = 64  # the header's length, and what the constants' is a multiple of
_LANES = BLOCK_BYTES // 4
SUMS_BYTES = 2 * 8 * _LANES


class Seal(NamedTuple):
    """What an object knows of its weights."""

    header: bytes
    length: int
    sums: bytes

    @classmethod
    def of(cls, constants: memoryview) -> Seal:
        module = LlvmModule()
        emit_add_up(module.function("add_up", "ptr", "ptr", "i64"))
        library = jit.Library(str(module), host_target("generic"), ["add_up"])
        add_up = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(library.addresses["add_up"])
        sums, data = np.zeros(SUMS_BYTES, np.uint8), np.frombuffer(constants, np.uint8)
        add_up(sums.ctypes.data, data.ctypes.data, data.size)
        header = MAGIC + struct.pack("<QQ", VERSION, data.size) + hashlib.sha256(constants).digest()
        return cls(header, data.size, sums.tobytes())


def emit_add_up(fn: LlvmFunction) -> None:
    """add_up(sums, data, bytes): add each 32-bit word to a 64-bit sum, and each such sum to a second one."""
    sums, data, length = fn.arguments
    places = [sums, sums.at(SUMS_BYTES // 2)]
    with fn.loop(length / BLOCK_BYTES, [each.load("i64", _LANES) for each in places], usual=64) as blocks:
        first = blocks.values[0] + data.at(blocks.index * BLOCK_BYTES).load("i32", _LANES).to("i64", signed=False)
        blocks.values = [first, blocks.values[1] + first]
    for place, total in zip(places, blocks.values, strict=True):
        place.store(total)
