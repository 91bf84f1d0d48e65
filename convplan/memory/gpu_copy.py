"""Copies between any two arrangements of one logical shape on a GPU, converting the type on the way."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Sequence

from convplan.codegen.cuda.gpu import Gpu
from convplan.codegen.cuda.kernel import GpuKernel
from convplan.codegen.cuda.statements import VECTOR_BYTES, Sweep, lanes_for
from convplan.codegen.index import ceil_div
from convplan.codegen.program import Buffer, Guard, Program, Stage, Store, doubtful, whole
from convplan.codegen.sizes import ranges_in, typical
from convplan.codegen.views import View
from convplan.layouts.layout import Placement, default_block
from convplan.memory.quantisation import FACTORS, rescaling
from convplan.memory.sides import Copy, Side, simplified

_SECTOR_BYTES = 32  # what memory reads or writes at least
_launching = threading.Lock()


def copy(gpu: Gpu, job: Copy, source_address: int, destination_address: int) -> None:
    """On the current stream. Also writes zeros to the destination's unused lanes. Halos are not touched."""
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
    """A thread writes one vector, and its neighbours the rest of that sector.

    The threads after them step along the source's innermost axis, so that reads use whole sectors too.
    """
    reads, writes = zip(*simplified(source.axes, destination.axes), strict=True)
    read = View(Buffer("source", source.element), tuple(axis._replace(halo=0) for axis in reads))
    written = View(Buffer("destination", destination.element), tuple(axis._replace(halo=0) for axis in writes))
    along = _innermost(writes)
    sizes = [written.capacity(i) if axis.block > 1 else axis.size for i, axis in enumerate(writes)]
    lane = whole("lane", default_block(typical(sizes[along]), lanes_for(source.element, destination.element)))
    sector = default_block(typical(sizes[along]), _SECTOR_BYTES // destination.element.size)
    pack = whole("pack", sector // lane.count.constant)
    spans = [whole(f"axis {i}", ceil_div(size, sector if i == along else 1)) for i, size in enumerate(sizes)]
    point = [span.variable for span in spans]
    point[along] = point[along] * sector + pack.variable * lane.count + lane.variable
    exists = [Guard(position, axis.size) for position, axis in zip(point, reads, strict=True)]
    value = read.at(*point).guarded(*exists)
    element, steps = rescaling(source.element, destination.element) if rescales else (source.element, ())
    place = written.at(*point).guarded(Guard(point[along], sizes[along]))
    store = Store(place, steps, doubtful(exists) if rescales else ())
    spans.append(spans.pop(_innermost(reads)))
    stage = Stage("copy", 1, [Sweep([*spans, pack], value, store, element, lane=lane)])
    return Program([stage], parameters=[each.parameter for each in ranges_in((source, destination))])


def _innermost(axes: Sequence[Placement]) -> int:
    """The axis whose neighbouring elements are closest in memory. A broadcast axis, of stride zero, comes last."""
    strides = [abs(typical(axis.factors[-1][1])) or math.inf for axis in axes]
    return strides.index(min(strides))
