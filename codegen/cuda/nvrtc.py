"""Compiles CUDA C with NVRTC, which needs no GPU and no driver."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

from convplan.codegen.compiling.cache import cached
from convplan.codegen.cuda.gpu import load_cupy
from convplan.codegen.targets.gpu import INSTALL, OLDEST_CAPABILITY, capability_of
from convplan.layouts.errors import UnsupportedError

# Multiplications and additions are fused only where the source says so, and subnormals are kept unless asked.
_OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings", "--ptxas-options=-v")


class Compiled(NamedTuple):
    cubin: bytes  # what the driver loads. For a card that NVRTC does not know it is the PTX, which the driver compiles
    ptx: str
    log: str  # with the registers and spills of each kernel


def cubin(source: str, isa: str, flush_subnormals: bool = False) -> bytes:
    key = ("cubin", _library().getVersion(), isa, flush_subnormals, source)
    return cached(key, lambda: compile_source(source, isa, flush_subnormals).cubin)


def compile_source(source: str, isa: str, flush_subnormals: bool = False) -> Compiled:
    """Compile for an `isa` such as "sm_90", or "sm_90a" for the instructions that later cards lack."""
    nvrtc = _library()
    architecture = _architecture(isa)
    headers = {path.name.encode(): path.read_bytes() for path in Path(__file__).parent.glob("*.cuh")}
    program = nvrtc.createProgram(source, "convplan.cu", [*headers.values()], [*headers])
    try:
        nvrtc.compileProgram(
            program, [*_OPTIONS, f"--gpu-architecture={architecture}", f"--ftz={str(flush_subnormals).lower()}"]
        )
        ptx = nvrtc.getPTX(program)
        code = nvrtc.getCUBIN(program) if architecture == isa else ptx
        # CuPy takes the last byte of either, a zero, for the end of a string.
        return Compiled(code + b"\0", ptx.decode(), nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(program)
        raise UnsupportedError(
            f"NVRTC refused a kernel of convplan's; please report this, with the layer:\n{log}"
        ) from None
    finally:
        nvrtc.destroyProgram(program)


def _architecture(isa: str) -> str:
    """`isa` if NVRTC knows it. Otherwise the newest virtual architecture below it, whose PTX any later card can run."""
    nvrtc = _library()
    capability, known = capability_of(isa), nvrtc.getSupportedArchs()
    if capability in known:
        return isa
    older = [each for each in known if OLDEST_CAPABILITY <= each < capability]
    if not older or isa.endswith("a"):
        raise UnsupportedError(f"NVRTC {'.'.join(map(str, nvrtc.getVersion()))} does not know {isa}; {INSTALL}")
    return f"compute_{max(older)}"


@functools.cache
def _library() -> Any:
    """CuPy's binding of NVRTC, so that the compiler has CuPy's own CUDA version."""
    nvrtc = load_cupy().cuda.nvrtc
    try:
        nvrtc.getVersion()
    except (RuntimeError, ImportError, OSError) as error:
        raise UnsupportedError(f"NVRTC cannot be loaded ({error}); {INSTALL}") from None
    return nvrtc
