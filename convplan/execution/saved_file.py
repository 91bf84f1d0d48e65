"""The file that `save` writes: a model, and beside it machine code, which only the build that made it uses.

    bytes   content
    16      MAGIC
    32      the SHA-256 of all that follows
    4       the format's version. Every version begins with these three fields
    4       the number of sections
    8 each  their lengths
            the sections: a header in JSON, the model's, and then the code's

Numbers are little-endian.
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from convplan.codegen.compiling.cache import write_whole
from convplan.codegen.runtime.cores import thread_count
from convplan.codegen.targets.cpu import CpuTarget, host_target, host_targets
from convplan.execution.encoding import Bytes
from convplan.layouts.errors import DescriptorError, UnsupportedError, shown

MAGIC = b"convplan saved\r\n"  # a transfer in text mode changes the last two
VERSION = 1
_CHECKSUM_BYTES = 32
_COUNTS = struct.Struct("<II")


class Build(NamedTuple):
    """What some machine code was made by, and for."""

    source: str  # a digest of the source files that made it and can read it
    isa: str
    triple: str
    features: Sequence[str]
    is_chosen: bool  # whether the user chose the instruction set, which then also serves a better processor
    threads: int

    @classmethod
    def of(cls, source: str, target: CpuTarget, is_chosen: bool, threads: int) -> Build:
        return cls(source, target.isa, target.triple, sorted(target.features), is_chosen, threads)

    def misfit(self, source: str, threads: int) -> str | None:
        """Why this process must compile again, or None."""
        if source != self.source:
            return "another version of convplan compiled it"
        here = host_targets().get(self.isa) if self.is_chosen else host_target()
        if here is None or _system(here.triple) != _system(self.triple) or not here.features >= set(self.features):
            return f"it was compiled for another processor ({self.triple}, with {', '.join(self.features)})"
        if not self.is_chosen and here.features != set(self.features):
            return (
                f"it was compiled for another processor, without {', '.join(sorted(here.features - {*self.features}))}"
            )
        return (
            None if threads == self.threads else f"it was compiled for {self.threads} threads, and {threads} will run"
        )


class Saved(NamedTuple):
    kind: str  # "network" or "session"
    options: Mapping[str, Any]  # for compiling it again. "threads" is None for as many as there are cores
    build: Build | None  # None if it has no code
    model: Sequence[bytes]
    code: Sequence[bytes]

    def threads(self, given: int | None) -> int:
        return thread_count(self.options["threads"] if given is None else given)

    def has_usable_code(self, file: Path, source: str, threads: int) -> bool:
        """Whether the code may run here. If there is code that may not, the user is told why."""
        reason = self.build and self.build.misfit(source, threads)
        if reason:
            warnings.warn(
                f"{file} is being compiled again, because {reason}; save it here to start sooner", stacklevel=4
            )
        return bool(self.build and not reason)


def checked_path(path: Any, argument: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise DescriptorError(f"{argument}={shown(path)} is no path; pass a string or a pathlib.Path")
    return Path(os.fsdecode(path))


def write_file(file: Path, *chunks: Bytes) -> None:
    """Write one of the user's files, whole or not at all."""
    try:
        if file.exists() and not file.is_file():  # such as a device, which renaming would replace
            raise ValueError("it is not a plain file")
        write_whole(file.resolve(), *chunks, mode=0o666, durable=True)
    except (OSError, ValueError) as error:
        raise DescriptorError(f"cannot write {file}: {error}") from None


def write_saved(
    path: Any, kind: str, options: Mapping[str, Any], build: Build | None, model: Sequence[Bytes], code: Sequence[Bytes]
) -> None:
    header = {"kind": kind, "options": options, "build": build and build._asdict(), "model": len(model)}
    sections = [json.dumps(header).encode(), *model, *code]
    lengths = struct.pack(f"<{len(sections)}Q", *map(len, sections))
    chunks, checksum = [_COUNTS.pack(VERSION, len(sections)), lengths, *sections], hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
    write_file(checked_path(path), MAGIC, checksum.digest(), *chunks)


def read_saved(file: Path) -> Saved:
    try:
        with file.open("rb") as stream:
            first, *sections = _checked_sections(file, stream)
    except OSError as error:
        raise DescriptorError(f"cannot read {file}: {error}") from None
    header = json.loads(first)
    build, count = header["build"] and Build(**header["build"]), header["model"]
    return Saved(header["kind"], header["options"], build, sections[:count], sections[count:])


def _checked_sections(file: Path, stream: IO[bytes]) -> list[bytes]:
    damaged = DescriptorError(f"{file} is damaged or incomplete; copy or save it again")
    if stream.read(len(MAGIC)) != MAGIC:
        raise DescriptorError(
            f"{file} is damaged, or is not what a Session or a Network saves; open an ONNX model with "
            "convplan.onnx.Session"
        )
    expected, checksum, size = stream.read(_CHECKSUM_BYTES), hashlib.sha256(), os.fstat(stream.fileno()).st_size

    def take(length: int) -> bytes:
        if length > size - stream.tell() or len(data := stream.read(length)) < length:
            raise damaged
        checksum.update(data)
        return data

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


def _system(triple: str) -> tuple[str, ...]:
    """A triple without its vendor, which differs between builds of LLVM."""
    architecture, _, *system = triple.split("-")
    return architecture, *system
