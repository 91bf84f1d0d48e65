"""The table of all solvers."""

from typing import Any

from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.targets import Target
from convplan.solvers.base import CpuSolver, Solver
from convplan.solvers.companions.channel_norm import ChannelNorm
from convplan.solvers.companions.elementwise import ElementwiseSolver
from convplan.solvers.companions.point_norm import PointNorm
from convplan.solvers.companions.pool import PoolSolver
from convplan.solvers.companions.resize import ResizeSolver
from convplan.solvers.companions.sliding_pool import SlidingPool
from convplan.solvers.companions.softmax import SoftmaxSolver
from convplan.solvers.composite.base import Composite
from convplan.solvers.composite.bias_gradient import WithBiasGradient
from convplan.solvers.composite.over_range import OverRange
from convplan.solvers.composite.padded_gradient import PaddedGradient
from convplan.solvers.composite.reblocked import reblocked_if_needed
from convplan.solvers.composite.split_sums import SplitGather, SplitSparse
from convplan.solvers.direct.amx_correlate import AmxCorrelate
from convplan.solvers.direct.amx_gather import AmxGather
from convplan.solvers.direct.bfloat16 import Bfloat16Correlate, Bfloat16Gather
from convplan.solvers.direct.byte_gather import ByteGather
from convplan.solvers.direct.correlate import Correlate
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.overlap_gather import OverlapGather
from convplan.solvers.direct.patches import PatchCorrelate, PatchGather
from convplan.solvers.direct.pixel_correlate import PixelCorrelate
from convplan.solvers.direct.pixel_gather import PixelGather
from convplan.solvers.direct.plane_gather import PlaneGather
from convplan.solvers.empty_batch import EmptyBatch
from convplan.solvers.gpu.depthwise import Depthwise
from convplan.solvers.gpu.implicit_gemm import ImplicitGemm
from convplan.solvers.gpu.matrices import PlainMatrices
from convplan.solvers.gpu.repacked import repacked_if_needed
from convplan.solvers.matrices.attention import AttentionSolver
from convplan.solvers.matrices.product import ProductSolver
from convplan.solvers.sparse.correlate import SparseCorrelate
from convplan.solvers.sparse.gather import SparseGather
from convplan.solvers.sparse.survivors import SparseSurvivors
from convplan.solvers.winograd.correlate import WinogradCorrelate
from convplan.solvers.winograd.gather import WinogradGather
from convplan.solvers.winograd.stages import WinogradStages
from convplan.solvers.words.attention import WordAttention
from convplan.solvers.words.correlate import WordCorrelate
from convplan.solvers.words.gather import WordGather
from convplan.solvers.words.winograd_correlate import WordWinogradCorrelate
from convplan.solvers.words.winograd_gather import WordWinograd

# Where two plans have the same estimate, the earlier solver's wins.
SOLVERS: tuple[type[Solver[Any]], ...] = (
    Gather,
    Correlate,
    PixelGather,
    PixelCorrelate,
    PlaneGather,
    ByteGather,
    PatchGather,
    PatchCorrelate,
    OverlapGather,
    WinogradGather,
    WinogradStages,
    WinogradCorrelate,
    SparseGather,
    SparseCorrelate,
    SparseSurvivors,
    SplitGather,
    SplitSparse,
    WordGather,
    WordCorrelate,
    WordWinograd,
    WordWinogradCorrelate,
    Bfloat16Gather,
    Bfloat16Correlate,
    AmxGather,
    AmxCorrelate,
    ImplicitGemm,
    Depthwise,
    PoolSolver,
    SlidingPool,
    ChannelNorm,
    PointNorm,
    ResizeSolver,
    ElementwiseSolver,
    SoftmaxSolver,
    ProductSolver,
    AttentionSolver,
    WordAttention,
    PlainMatrices,
)
COMPOSITES: tuple[type[Composite], ...] = (WithBiasGradient, PaddedGradient)


def solvers_for(problem: Any, target: Target, threads: int) -> list[Solver[Any]]:
    """Every solver for a problem. If a composite applies, it wraps each solver of its child problem."""
    for composite in COMPOSITES:
        if composite.serves(problem, target):
            children = solvers_for(composite.child_problem(problem), target, threads)
            return [composite(problem, child) for child in children]
    if EmptyBatch.serves(problem, target):
        return [EmptyBatch(problem, target, threads)]
    found = [solver(problem, target, threads) for solver in SOLVERS if solver.serves(problem, target)]
    return [_on_good_layouts(solver) for solver in found]


def _on_good_layouts(solver: Solver[Any]) -> Solver[Any]:
    """The solver itself, or a wrapper that gives it copies of the tensors whose layouts would slow it."""
    if isinstance(solver, CpuSolver):
        return reblocked_if_needed(solver)
    return repacked_if_needed(solver) if isinstance(solver, ImplicitGemm) else solver


def solvers_over_range(problem: Any, target: Target, threads: int) -> list[Solver[Any]]:
    """Like `solvers_for`, for a problem whose sizes are given at run time."""
    general = solvers_for(problem, target, threads)
    typical = solvers_for(Sizes().fixed(problem), target, threads)
    return [OverRange(*pair) for pair in zip(general, typical, strict=True)]
