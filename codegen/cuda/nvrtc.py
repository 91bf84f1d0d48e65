"""Compiles CUDA C with NVRTC, which needs no GPU and no driver."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

from convplan.codegen.compiling.cache import cached
from convplan.codegen.cuda.gpu import load_cupy
from convplan.codegen.targets.gpu import INSTALL, capability_of
from convplan.layouts.errors import UnsupportedError

# Multiplications and additions are fused only where the source says so, and subnormals are kept unless asked.
_OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings", "--ptxas-options=-v")


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # with the registers and spills of each kernel


def cubin(source: str, isa: str, flush_subnormals: bool = False) -> bytes:
    key = ("cubin", _library().getVersion(), isa, flush_subnormals, source)
    return cached(key, lambda: compile_source(source, isa, flush_subnormals).cubin)


def compile_source(source: str, isa: str, flush_subnormals: bool = False) -> Compiled:
    """Compile for an `isa` such as "sm_90", or "sm_90a" for the instructions that later cards lack."""
    nvrtc = _library()
    if capability_of(isa) not in nvrtc.getSupportedArchs():
        raise UnsupportedError(f"NVRTC {'.'.join(map(str, nvrtc.getVersion()))} does not know {isa}; {INSTALL}")
    headers = {path.name.encode(): path.read_bytes() for path in Path(__file__).parent.glob("*.cuh")}
    program = nvrtc.createProgram(source, "convplan.cu", [*headers.values()], [*headers])
    try:
        nvrtc.compileProgram(
            program, [*_OPTIONS, f"--gpu-architecture={isa}", f"--ftz={str(flush_subnormals).lower()}"]
        )
        # CuPy takes the last byte of a cubin, a zero, for the end of a string.
        return Compiled(nvrtc.getCUBIN(program) + b"\0", nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(program)
        raise UnsupportedError(
            f"NVRTC refused a kernel of convplan's; please report this, with the layer:\n{log}"
        ) from None
    finally:
        nvrtc.destroyProgram(program)


@functools.cache
def _library() -> Any:
    """CuPy's binding of NVRTC, so that the compiler has CuPy's own CUDA version."""
    nvrtc = load_cupy().cuda.nvrtc
    try:
        nvrtc.getVersion()
    except (RuntimeError, ImportError, OSError) as error:
        raise UnsupportedError(f"NVRTC cannot be loaded ({error}); {INSTALL}") from None
    return nvrtc
