"""The ways to compute a contraction. Each solver declines, proposes knobs, estimates them and lowers them."""

from typing import Any

from convplan.codegen.cuda.target import GpuTarget
from convplan.codegen.target import Target
from convplan.solvers.amx_correlate import AmxCorrelate
from convplan.solvers.amx_gather import AmxGather
from convplan.solvers.base import Solver
from convplan.solvers.correlate import Correlate
from convplan.solvers.gather import Gather
from convplan.solvers.gpu.depthwise import Depthwise
from convplan.solvers.gpu.implicit_gemm import ImplicitGemm
from convplan.solvers.pixel_correlate import PixelCorrelate
from convplan.solvers.pixel_gather import PixelGather
from convplan.solvers.winograd_correlate import WinogradCorrelate
from convplan.solvers.winograd_gather import WinogradGather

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
