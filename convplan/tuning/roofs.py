"""Two kernels that show a CPU's limits, as in the roofline model: multiply-adds at the peak rate, and a plain copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from convplan.codegen.cpu.kernel import Call, Kernel
from convplan.codegen.ir.access import Access, Buffer, Store, whole
from convplan.codegen.ir.program import Program, each_item
from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.ir.statements import Contract, Map, Tile
from convplan.codegen.ir.views import packed
from convplan.codegen.runtime.pool import Job
from convplan.codegen.targets.atoms import Atom, atoms_for
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import ELEMENTS, FLOAT32
from convplan.memory.arrays import address, allocate
from convplan.problem.roles import total_element
from convplan.solvers.cost.cpu import Costs


def atom_of(target: CpuTarget, dtype: str, filter_dtype: str) -> Atom:
    """The best multiply-add instruction for these operand types."""
    data = ELEMENTS[dtype]
    return atoms_for(target, data, ELEMENTS[filter_dtype], total_element(data))[0]


@functools.cache
def arithmetic_roof(target: CpuTarget, atom: Atom, threads: int) -> tuple[Callable[[], None], float]:
    """A function that runs register tiles whose operands stay in L1, and the number of operations in one call."""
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
    """A function that runs a plain copy, which reads and writes `size` bytes in all."""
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
