"""Timing on a noisy machine, and the machine's own limits."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from convplan.arrays import address, allocate
from convplan.codegen.atoms import Atom
from convplan.codegen.cpu.kernel import Call, Kernel
from convplan.codegen.cpu.pool import Job
from convplan.codegen.program import Access, Buffer, Contract, Map, Program, Store, Tile, each_item, whole
from convplan.codegen.target import Target
from convplan.codegen.views import packed
from convplan.layouts.elements import FLOAT32
from convplan.solvers.costs import Costs

_ROUNDS, _TURN_SECONDS = 5, 0.005
_REST_SECONDS = 0.01  # lets the previous contender's spinning threads fall asleep


def race(contenders: Sequence[Callable[[], object]]) -> list[float]:
    """Seconds for each. They take turns; a turn's time is its best run, and the result is the median turn."""
    turns: list[list[float]] = [[] for _ in contenders]
    for _ in range(_ROUNDS):
        for run, times in zip(contenders, turns, strict=True):
            time.sleep(_REST_SECONDS)
            run()
            best, deadline = math.inf, time.perf_counter() + _TURN_SECONDS
            while best == math.inf or time.perf_counter() < deadline:
                start = time.perf_counter()
                run()
                best = min(best, time.perf_counter() - start)
            times.append(best)
    return [statistics.median(times) for times in turns]


@functools.cache
def arithmetic_roof(target: Target, atom: Atom, threads: int) -> tuple[Callable[[], None], float]:
    """A run of register tiles whose operands stay in L1, and its number of operations."""
    height, width = Costs(target, threads).tiles(atom, 8, True, 1000)[0]
    tile = Tile(atom, height, whole("vector", width), whole("lane", target.vector_bytes // atom.total.size))
    rows, steps, member, again = (
        whole("row", height),
        whole("step", 32),
        whole("member", atom.depth),
        whole("again", 128),
    )
    a = packed("a", atom.a, "private", [rows, steps, member])
    b = packed("b", atom.b, "private", [steps, tile.vector, tile.lane, member])
    a, b = (access._replace(offset=access.offset - member.variable) for access in (a, b))
    sums = Store(packed("sums", atom.total, "private", [rows, tile.vector, tile.lane]))
    item = whole("work", 32 * threads)
    program = Program(
        [each_item("peak", [item], [Contract(tile, [rows], whole("column", 1), [again, steps], a, b, sums)])]
    )
    operations = 2 * math.prod(
        span.count.constant for span in (item, rows, steps, member, again, tile.vector, tile.lane)
    )
    return _runner(program, target, threads, max(buffer.bytes for buffer in program.buffers) * threads), operations


@functools.lru_cache(maxsize=2)
def bandwidth_roof(target: Target, size: int, threads: int) -> Callable[[], None]:
    """A plain copy that reads and writes `size` bytes in all."""
    item, element = whole("work", 4 * threads), whole("element", max(size // (8 * 4 * threads) // 16 * 16, 16))
    offset = item.variable * element.count + element.variable
    source, to = (Access(Buffer(name, FLOAT32), offset) for name in ("source", "destination"))
    program = Program([each_item("copy", [item], [Map([element], source, Store(to), FLOAT32)])])
    return _runner(program, target, threads, 4 * (offset.high + 1))


def _runner(program: Program, target: Target, threads: int, size: int) -> Callable[[], None]:
    call = Call(Kernel(program, target))
    memory = {buffer.name: allocate((size,), np.dtype("uint8"), zeroed=False) for buffer in program.buffers}
    for array in memory.values():
        array[:] = 60  # touches every page, and is an ordinary number in every type
    job = Job(call.steps(1), threads)

    def run() -> None:
        call.point({name: address(array) for name, array in memory.items()})
        job.run()

    return run
