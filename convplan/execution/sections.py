"""A file of sections with a checksum. This imports little, so that reading can begin before the rest is imported.

    bytes   content
    16      MAGIC
    32      the SHA-256 of all that follows
    4       the format's version. Every version begins with these three fields
    4       the number of sections
    8 each  their lengths
            the sections

Numbers are little-endian.
"""

from __future__ import annotations

import hashlib
import io
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convplan.layouts.errors import DescriptorError, UnsupportedError, shown

MAGIC = b"convplan saved\r\n"  # a transfer in text mode changes the last two
VERSION = 1
_CHECKSUM_BYTES = 32
_COUNTS = struct.Struct("<II")


def checked_path(path: Any, argument: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise DescriptorError(f"{argument}={shown(path)} is no path; pass a string or a pathlib.Path")
    return Path(os.fsdecode(path))


def chunks_of_file(sections: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    lengths = struct.pack(f"<{len(sections)}Q", *map(len, sections))
    chunks, checksum = [_COUNTS.pack(VERSION, len(sections)), lengths, *sections], hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
    return [MAGIC, checksum.digest(), *chunks]


def read_sections(file: Path) -> list[memoryview]:
    try:
        with file.open("rb") as stream:
            return _checked_sections(file, stream)
    except OSError as error:
        raise DescriptorError(f"cannot read {file}: {error}") from None


def _checked_sections(file: Path, stream: io.BufferedReader) -> list[memoryview]:
    damaged = DescriptorError(f"{file} is damaged or incomplete; copy or save it again")
    if stream.read(len(MAGIC)) != MAGIC:
        raise DescriptorError(
            f"{file} is damaged, or is not what a Session or a Network saves; open an ONNX model with "
            "convplan.onnx.Session"
        )
    expected, checksum, size = stream.read(_CHECKSUM_BYTES), hashlib.sha256(), os.fstat(stream.fileno()).st_size

    def take(length: int) -> memoryview:
        if length > size - stream.tell():
            raise damaged
        data = np.empty(length, np.uint8).data  # NumPy asks for huge pages, which fill and free much sooner
        if stream.readinto(data) < length:
            raise damaged
        checksum.update(data)
        return data.toreadonly()

    version, count = _COUNTS.unpack(take(_COUNTS.size))
    if version != VERSION:
        take(size - stream.tell())
        if checksum.digest() != expected:
            raise damaged
        raise UnsupportedError(f"{file} has version {version}, and this convplan reads {VERSION}; upgrade convplan")
    lengths = take(8 * count)
    if sum(length for (length,) in struct.iter_unpack("<Q", lengths)) != size - stream.tell():
        raise damaged
    sections = [take(length) for (length,) in struct.iter_unpack("<Q", lengths)]
    if checksum.digest() != expected:
        raise damaged
    return sections
