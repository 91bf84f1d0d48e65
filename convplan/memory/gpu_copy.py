"""Copies between any two arrangements of one logical shape on a GPU, converting the type on the way."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Sequence

from convplan.codegen.cuda.copies import copy_sweep
from convplan.codegen.cuda.gpu import Gpu
from convplan.codegen.cuda.kernel import GpuKernel
from convplan.codegen.ir.access import Buffer, Step
from convplan.codegen.ir.index import Index, index
from convplan.codegen.ir.program import Program, Stage
from convplan.codegen.ir.sizes import ranges_in
from convplan.codegen.ir.views import View
from convplan.codegen.targets.gpu import VECTOR_BYTES
from convplan.memory.arrays import address
from convplan.memory.rescaling import Formula
from convplan.memory.sides import Copy, Side, simplified

_launching = threading.Lock()


def copy(gpu: Gpu, job: Copy, source_address: int, destination_address: int) -> None:
    """Enqueue a copy on the current stream. It zeroes the destination's unused lanes, and does not touch halos."""
    source, destination, rescaling, _ = job
    if not all(axis.size for axis in source.axes):
        return
    addresses = {"source": source_address + source.origin, "destination": destination_address + destination.origin}
    aligned = all(start % VECTOR_BYTES == 0 for start in addresses.values())
    if rescaling:
        factors = gpu.allocate(rescaling.factors.nbytes, False)  # CuPy's pool reuses it only later on this stream
        gpu.transfer(factors.ptr, address(rescaling.factors), rescaling.factors.nbytes)
        addresses |= rescaling.addresses(factors.ptr)
    kernel = _kernel(gpu, source, destination, rescaling.formula if rescaling else None, aligned)
    with _launching, gpu.current() as stream:
        kernel.point(addresses)
        kernel.enqueue(stream)


@functools.lru_cache(maxsize=256)
def _kernel(gpu: Gpu, source: Side, destination: Side, formula: Formula | None, aligned: bool) -> GpuKernel:
    return GpuKernel(copy_program(source, destination, formula), gpu, 1, aligned)


def copy_program(source: Side, destination: Side, formula: Formula | None = None) -> Program:
    reads, writes, have_factors = zip(
        *simplified(source, destination, bool(formula and formula.is_by_channel)), strict=True
    )
    read = View(Buffer("source", source.element), tuple(axis._replace(halo=0) for axis in reads))
    written = View(Buffer("destination", destination.element), tuple(axis._replace(halo=0) for axis in writes))

    def steps(point: Sequence[Index]) -> tuple[Step, ...]:
        return formula.steps(sum(itertools.compress(point, have_factors), index(0))) if formula else ()

    stage = Stage("copy", 1, [copy_sweep(read, written, formula.working if formula else source.element, steps)])
    return Program([stage], parameters=[each.parameter for each in ranges_in((source, destination))])
