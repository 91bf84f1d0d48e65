"""The file that `save` writes: a model, and beside it machine code, which only the build that made it uses.

Its sections are a header in JSON, the model's, the code's and the thread runtime. `sections.py` lays out the bytes.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from convplan.codegen.compiling.cache import write_whole
from convplan.codegen.runtime.cores import thread_count
from convplan.codegen.runtime.pool import runtime_code, use_runtime_code
from convplan.codegen.targets.cpu import CpuTarget, host_target, host_targets
from convplan.execution.encoding import Bytes
from convplan.execution.sections import checked_path, chunks_of_file
from convplan.layouts.errors import DescriptorError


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
        if not self.is_chosen and (unused := sorted(here.features - set(self.features))):
            return f"it was compiled for another processor, without {', '.join(unused)}"
        if threads != self.threads:
            return f"it was compiled for {self.threads} threads, and {threads} will run"
        return None


class Saved(NamedTuple):
    kind: str  # "network", "stream" or "session"
    options: Mapping[str, Any]  # for compiling it again. "threads" is None for as many as there are cores
    build: Build | None  # None if it has no code
    model: Sequence[memoryview]
    code: Sequence[memoryview]
    runtime: memoryview

    @classmethod
    def of(cls, sections: Sequence[memoryview]) -> Saved:
        header = json.loads(bytes(sections[0]))
        build, end = header["build"] and Build(**header["build"]), 1 + header["model"]
        return cls(header["kind"], header["options"], build, sections[1:end], sections[end:-1], sections[-1])

    def threads(self, given: int | None) -> int:
        return thread_count(self.options["threads"] if given is None else given)

    def accepts_code(self, file: Path, source: str, threads: int) -> bool:
        """Whether there is code that may run here. Its runtime is then taken, or else the user is told why not."""
        if not self.build:
            return False
        if reason := self.build.misfit(source, threads):
            warnings.warn(
                f"{file} is being compiled again, because {reason}; save it here to start sooner", stacklevel=4
            )
            return False
        use_runtime_code(bytes(self.runtime))
        return True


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
    runtime = runtime_code(build.triple) if build else b""
    write_file(checked_path(path), *chunks_of_file([json.dumps(header).encode(), *model, *code, runtime]))


def _system(triple: str) -> tuple[str, ...]:
    """A triple without its vendor, which differs between builds of LLVM."""
    architecture, _, *system = triple.split("-")
    return architecture, *system
