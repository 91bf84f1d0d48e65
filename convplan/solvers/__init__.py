"""The ways to compute a contraction. Each solver declines, proposes knobs, estimates them and lowers them."""

from typing import Any

from convplan.codegen.cpu.target import Target
from convplan.codegen.cuda.target import GpuTarget
from convplan.solvers.base import Solver
from convplan.solvers.direct.amx_correlate import AmxCorrelate
from convplan.solvers.direct.amx_gather import AmxGather
from convplan.solvers.direct.correlate import Correlate
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.pixel_correlate import PixelCorrelate
from convplan.solvers.direct.pixel_gather import PixelGather
from convplan.solvers.gpu.depthwise import Depthwise
from convplan.solvers.gpu.implicit_gemm import ImplicitGemm
from convplan.solvers.winograd.correlate import WinogradCorrelate
from convplan.solvers.winograd.gather import WinogradGather

SOLVERS: tuple[type[Solver[Any]], ...] = (
    Gather,
    Correlate,
    PixelGather,
    PixelCorrelate,
    WinogradGather,
    WinogradCorrelate,
)
AMX_SOLVERS: tuple[type[Solver[Any]], ...] = (*SOLVERS, AmxGather, AmxCorrelate)

GPU_SOLVERS: tuple[type[Solver[Any]], ...] = (ImplicitGemm, Depthwise)


def solvers_for(target: Target) -> tuple[type[Solver[Any]], ...]:
    return GPU_SOLVERS if isinstance(target, GpuTarget) else AMX_SOLVERS if target.isa == "amx" else SOLVERS
