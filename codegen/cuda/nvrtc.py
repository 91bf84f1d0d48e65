"""Compiles CUDA C with NVRTC, which needs no GPU and no driver."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

from convplan.codegen.cache import cached
from convplan.codegen.cuda.target import INSTALL, GpuTarget
from convplan.layouts.errors import UnsupportedError

# Multiplications and additions are fused only where the source says so, and subnormals are kept unless asked.
_OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings", "--ptxas-options=-v")


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # with the registers and spills of each kernel


def cubin(source: str, target: GpuTarget, flush_subnormals: bool = False) -> bytes:
    key = ("cubin", _call("Version"), target.isa, flush_subnormals, source)
    return cached(key, lambda: compile_source(source, target, flush_subnormals).cubin)


def compile_source(source: str, target: GpuTarget, flush_subnormals: bool = False) -> Compiled:
    if int(target.isa.removeprefix("sm_")) not in _call("GetSupportedArchs")[0]:
        raise UnsupportedError(f"NVRTC {'.'.join(map(str, _call('Version')))} does not know {target.isa}; {INSTALL}")
    headers = {path.name.encode(): path.read_bytes() for path in Path(__file__).parent.glob("*.cuh")}
    (program,) = _call("CreateProgram", source.encode(), b"convplan.cu", len(headers), [*headers.values()], [*headers])

    def fetch(what: str) -> bytes:
        text = bytearray(_call(f"Get{what}Size", program)[0])
        _call(f"Get{what}", program, text)
        return bytes(text)

    try:
        options = [*_OPTIONS, f"--gpu-architecture={target.isa}", f"--ftz={str(flush_subnormals).lower()}"]
        (failed,) = _library().nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
        if failed:
            raise UnsupportedError(f"NVRTC refused a kernel of convplan's; please report this, with the layer:\n{log}")
        return Compiled(fetch("CUBIN"), fetch("PTX").decode().rstrip("\0"), log)
    finally:
        _call("DestroyProgram", program)


def _call(name: str, *arguments: Any) -> list[Any]:
    failed, *results = getattr(_library(), f"nvrtc{name}")(*arguments)
    if failed:
        raise UnsupportedError(f"nvrtc{name} failed with {failed!r}; {INSTALL}")
    return list(results)


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # each release of the bindings has its own for a missing library
        raise UnsupportedError(f"NVRTC cannot be loaded ({error}); {INSTALL}") from None
    return nvrtc
