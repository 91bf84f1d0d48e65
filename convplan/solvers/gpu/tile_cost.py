"""How long a multiprocessor takes over the blocks of a tiled product."""

from __future__ import annotations

from convplan.codegen.cuda.atoms import WARP
from convplan.codegen.cuda.statements import BlockTile
from convplan.codegen.ir.index import ceil_div
from convplan.codegen.targets.gpu import GpuTarget
from convplan.solvers.gpu.rates import INSTRUCTIONS_PER_CYCLE, L1_BYTES_PER_CYCLE, PORT_BYTES_PER_CYCLE, rates_of

_REGISTER_FILE = 1 << 16
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block
_WARPS_TO_HIDE_LATENCY = 8
_SHARPNESS = 4  # of the norm that stands for the greatest of times which overlap, though never perfectly
_STEP_CYCLES = 40  # for a barrier
_BLOCK_CYCLES = 2000  # to start a block and fill its pipeline
_LATENCY_CYCLES = 1000  # of global memory, while it is busy
_INSTRUCTIONS_PER_RESULT = 4


def busiest_cycles(tile: BlockTile, target: GpuTarget, blocks: int, steps: float) -> float:
    """The time of the multiprocessor that gets the most of `blocks`, each of which takes `steps`."""
    resident = _resident(tile, target)
    rounds, rest = divmod(ceil_div(blocks, target.multiprocessors), resident)
    # Multiprocessors without a block leave their share of L2's bandwidth to the others.
    l2 = min(rates_of(target).l2 * max(target.multiprocessors / blocks, 1), PORT_BYTES_PER_CYCLE)

    def side_by_side(count: int) -> float:
        # What a block does before and after its loop is hidden only by the loops of other blocks.
        results = tile.rows * tile.columns
        waiting = _BLOCK_CYCLES + results * tile.published.size / l2
        working = steps * _step_cycles(tile, target, count, l2)
        return waiting + count * (working + results * _INSTRUCTIONS_PER_RESULT / INSTRUCTIONS_PER_CYCLE)

    return rounds * side_by_side(resident) + (side_by_side(rest) if rest else 0)


def bytes_for_each(blocks: int, target: GpuTarget) -> int:
    """The shared memory that each of this many blocks can have on one multiprocessor."""
    return (target.shared_memory + _RESERVED_BYTES) // blocks - _RESERVED_BYTES


def _resident(tile: BlockTile, target: GpuTarget) -> int:
    """How many blocks a multiprocessor can run at once."""
    sums = tile.sums_per_thread * tile.atom.total.size // 4
    fragments = 0 if tile.atom.is_warp_group else sums
    registers = min(sums + fragments + 32, target.registers)
    by_registers = _REGISTER_FILE // (registers * (tile.threads + tile.copiers))
    by_memory = (target.shared_memory + _RESERVED_BYTES) // (tile.shared_bytes + _RESERVED_BYTES)
    return min(by_memory, max(by_registers, tile.least_resident))


def _step_cycles(tile: BlockTile, target: GpuTarget, resident: int, l2: float) -> float:
    """Cycles for one step of one block, while `resident` blocks take turns and L2 gives `l2` bytes in a cycle."""
    atom = tile.atom
    arithmetic = tile.rows * tile.columns * tile.depth / atom.per_cycle
    if atom.is_warp_group:
        column_reads = tile.rows // atom.rows  # each instruction reads both its operands
    else:
        column_reads = tile.warp_rows
        arithmetic /= min(resident * tile.threads / WARP / _WARPS_TO_HIDE_LATENCY, 1) ** 0.5
        arithmetic /= rates_of(target).mma if atom.instruction else 1
    fragment_bytes = (tile.rows * tile.warp_columns + tile.columns * column_reads) * tile.depth * atom.a.size
    shared_memory = (tile.step_bytes + fragment_bytes) / L1_BYTES_PER_CYCLE
    transfer = tile.step_bytes / l2
    # Each block has all but one of its stages under way, and each of those takes this long from request to use.
    latency = (_LATENCY_CYCLES + transfer) / (resident * (tile.stages - 1))
    demands = arithmetic, shared_memory, transfer, latency
    overlapped: float = sum(cycles**_SHARPNESS for cycles in demands) ** (1 / _SHARPNESS)
    return overlapped + _STEP_CYCLES / resident
