"""Copies between any two arrangements of one logical shape on a GPU, converting the type on the way."""

from __future__ import annotations

import ctypes
import functools
import threading

from convplan.codegen.cuda.copies import copy_sweep
from convplan.codegen.cuda.gpu import Gpu
from convplan.codegen.cuda.kernel import GpuKernel
from convplan.codegen.ir.access import Buffer
from convplan.codegen.ir.program import Program, Stage
from convplan.codegen.ir.sizes import ranges_in
from convplan.codegen.ir.views import View
from convplan.codegen.targets.gpu import VECTOR_BYTES
from convplan.memory.quantisation import FACTORS, rescaling
from convplan.memory.sides import Copy, Side, simplified

_launching = threading.Lock()


def copy(gpu: Gpu, job: Copy, source_address: int, destination_address: int) -> None:
    """Enqueue a copy on the current stream. It zeroes the destination's unused lanes, and does not touch halos."""
    source, destination, quantisation, _ = job
    if not all(axis.size for axis in source.axes):
        return
    addresses = {"source": source_address + source.origin, "destination": destination_address + destination.origin}
    aligned = all(address % VECTOR_BYTES == 0 for address in addresses.values())
    if quantisation:
        on_host = (ctypes.c_double * 2)(*quantisation)
        factors = gpu.allocate(ctypes.sizeof(on_host), False)  # CuPy's pool reuses it only later on this stream
        gpu.transfer(factors.ptr, ctypes.addressof(on_host), ctypes.sizeof(on_host))
        addresses[FACTORS.name] = factors.ptr
    kernel = _kernel(gpu, source, destination, quantisation is not None, aligned)
    with _launching, gpu.current() as stream:
        kernel.point(addresses)
        kernel.enqueue(stream)


@functools.lru_cache(maxsize=256)
def _kernel(gpu: Gpu, source: Side, destination: Side, rescales: bool, aligned: bool) -> GpuKernel:
    return GpuKernel(copy_program(source, destination, rescales), gpu, 1, aligned)


def copy_program(source: Side, destination: Side, rescales: bool = False) -> Program:
    reads, writes = zip(*simplified(source.axes, destination.axes), strict=True)
    read = View(Buffer("source", source.element), tuple(axis._replace(halo=0) for axis in reads))
    written = View(Buffer("destination", destination.element), tuple(axis._replace(halo=0) for axis in writes))
    element, steps = rescaling(source.element, destination.element) if rescales else (source.element, ())
    stage = Stage("copy", 1, [copy_sweep(read, written, element, steps)])
    return Program([stage], parameters=[each.parameter for each in ranges_in((source, destination))])
