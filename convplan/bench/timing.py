"""Timing beside other libraries, and beside a CPU's own limits."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from convplan.codegen.cpu.kernel import Call, Kernel
from convplan.codegen.ir.program import Access, Buffer, Contract, Map, Program, Store, Tile, each_item, whole
from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.ir.views import packed
from convplan.codegen.runtime.pool import Job
from convplan.codegen.targets.atoms import Atom
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import FLOAT32
from convplan.memory.arrays import address, allocate
from convplan.solvers.cost.cpu import Costs
from convplan.tuning import timing

_ROUNDS = 5
_REST_SECONDS = 0.01  # lets the previous contender's spinning threads fall asleep
LONG_REST_SECONDS = 0.25  # ONNX Runtime's spin for much longer


def race(runs: Sequence[Callable[[], object] | timing.Contender], rest: float = _REST_SECONDS) -> list[float]:
    """Seconds for each, which may be from different libraries: its median turn."""
    contenders = [run if isinstance(run, timing.Contender) else timing.Contender(run) for run in runs]
    return [statistics.median(turns) for turns in timing.race(contenders, _ROUNDS, rest=rest)]


@functools.cache
def arithmetic_roof(target: CpuTarget, atom: Atom, threads: int) -> tuple[Callable[[], None], float]:
    """A run of register tiles whose operands stay in L1, and its number of operations."""
    height, width = Costs(target, threads).tiles(atom, 8, True, 1000)[0]
    tile = Tile(atom, height, whole("vector", width), whole("lane", target.vector_bytes // atom.total.size))
    rows = whole("row", height)
    steps = whole("step", 32)
    member = whole("member", atom.depth)
    again = whole("again", 128)  # sums the same operands many times, so that the stores do not count
    a = packed("a", atom.a, "private", [rows, steps, member])
    b = packed("b", atom.b, "private", [steps, tile.vector, tile.lane, member])
    a = a.given(member.variable, 0)
    b = b.given(member.variable, 0)
    sums = Store(packed("sums", atom.total, "private", [rows, tile.vector, tile.lane]))
    item = whole("work", 32 * threads)
    contract = Contract(tile, [rows], whole("column", 1), [again, steps], a, b, sums)
    program = Program([each_item("peak", [item], [contract])])
    spans = (item, rows, steps, member, again, tile.vector, tile.lane)
    operations = 2 * math.prod(span.count.constant for span in spans)
    return _runner(program, target, threads, max(buffer.bytes for buffer in program.buffers) * threads), operations


@functools.lru_cache(maxsize=2)
def bandwidth_roof(target: CpuTarget, size: int, threads: int) -> Callable[[], None]:
    """A plain copy that reads and writes `size` bytes in all."""
    items = 4 * threads
    per_item = size // (2 * FLOAT32.size * items)  # each element is read and written
    item = whole("work", items)
    element = whole("element", max(per_item // 16 * 16, 16))
    offset = item.variable * element.count + element.variable
    source = Access(Buffer("source", FLOAT32), offset)
    to = Access(Buffer("destination", FLOAT32), offset)
    program = Program([each_item("copy", [item], [Map([element], source, Store(to), FLOAT32)])])
    return _runner(program, target, threads, 4 * (offset.high + 1))


def _runner(program: Program, target: CpuTarget, threads: int, size: int) -> Callable[[], None]:
    call = Call(Kernel(program, target), Sizes())
    memory = {buffer.name: allocate((size,), np.dtype("uint8"), zeroed=False) for buffer in program.buffers}
    for array in memory.values():
        array[:] = 60  # touches every page, and is an ordinary number in every type
    job = Job(call.steps(1), threads)

    def run() -> None:
        call.point({name: address(array) for name, array in memory.items()})
        job.run()

    return run
