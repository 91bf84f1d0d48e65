"""Copies between any two arrangements of one logical shape on the host, converting the type on the way."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from convplan.codegen.cpu.kernel import Call, Kernel, kernel_image
from convplan.codegen.ir.index import Term, ceil_div
from convplan.codegen.ir.sizes import Sizes, typical
from convplan.codegen.runtime.cores import default_threads
from convplan.codegen.runtime.pool import Job
from convplan.codegen.targets.cpu import CpuTarget, host_target
from convplan.layouts.elements import Element
from convplan.layouts.layout import Placement
from convplan.memory.cpu_copy_program import LONGEST_RUN, AxisAddressing, AxisForms, AxisParameters, copy_program
from convplan.memory.quantisation import FACTORS, Quantisation
from convplan.memory.sides import Copy, Side, simplified

_ITEM_BYTES = 96 << 10
_THREAD_BYTES = 128 << 10
_FEWEST_LANES = 8  # that are worth transposing


def copy(job: Copy, source_address: int, destination_address: int) -> None:
    """Run a copy. It also writes zeros to the destination's unused lanes, and never touches halos."""
    if all(axis.size for axis in job.source.axes):
        copier = _copier(job.source, job.destination, job.quantisation is not None, job.threads)
        copier.run(source_address, destination_address, job.quantisation)


class CopyKernel(NamedTuple):
    """A kernel that takes the addresses of the two first elements."""

    image: bytes
    numbers: Mapping[Term, int]  # as in `Call`
    useful_threads: int


def copy_kernel(source: Side, destination: Side, rescales: bool, target: CpuTarget) -> CopyKernel:
    reads, writes = zip(*simplified(source.axes, destination.axes), strict=True)
    forms = _axis_forms(reads, writes)
    steps = [ceil_div(axis.size, form.step) for axis, form in zip(writes, forms, strict=True)]
    step_bytes = math.prod(form.step for form in forms) * max(source.element.size, destination.element.size)
    usual_steps = [typical(count) for count in steps]
    runs = _runs(reads, forms, usual_steps, step_bytes)
    parameters = [
        AxisParameters(write.size, count, run, ceil_div(count, run), read.stride, write.stride)
        for read, write, count, run in zip(reads, writes, steps, runs, strict=True)
    ]
    numbers = [*itertools.chain.from_iterable(parameters), _prefetch_distance(parameters, forms)]
    image, names = _image(source.element, destination.element, forms, rescales, target)
    useful_threads = max(1, step_bytes * math.prod(usual_steps) // _THREAD_BYTES)
    return CopyKernel(image, dict(zip(names, numbers, strict=True)), useful_threads)


class _Copier:
    def __init__(self, source: Side, destination: Side, rescales: bool, threads: int | None) -> None:
        self._origins = source.origin, destination.origin
        image, numbers, worth_waking = copy_kernel(source, destination, rescales, host_target())
        self._call = Call(_loaded(image), Sizes(), numbers)
        self._factors = (ctypes.c_double * 2)()
        wanted = min(worth_waking, threads or worth_waking)
        self._job = Job(self._call.steps(1), min(wanted, default_threads()) if wanted > 1 else 1)
        self._lock = threading.Lock()

    def run(self, source: int, destination: int, quantisation: Quantisation | None) -> None:
        addresses = {"source": source + self._origins[0], "destination": destination + self._origins[1]}
        with self._lock:
            if quantisation:
                self._factors[:] = list(quantisation)
                addresses[FACTORS.name] = ctypes.addressof(self._factors)
            self._call.point(addresses)
            self._job.run()


_copier = functools.lru_cache(maxsize=256)(_Copier)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_copier.cache_clear)  # another thread may hold one's lock


@functools.lru_cache(maxsize=128)
def _image(
    source: Element, destination: Element, forms: tuple[AxisForms, ...], rescales: bool, target: CpuTarget
) -> tuple[bytes, list[Term]]:
    program = copy_program(source, destination, forms, rescales)
    return kernel_image(program, target), [each.term for each in program.parameters]


@functools.lru_cache(maxsize=128)
def _loaded(image: bytes) -> Kernel:
    return Kernel(image, host_target())


def _axis_forms(reads: Sequence[Placement], writes: Sequence[Placement]) -> tuple[AxisForms, ...]:
    forms = []
    for read, write in zip(reads, writes, strict=True):
        form = AxisForms(_form(read, reads), _form(write, writes))
        if write.stride == 1 != read.stride and write.block == 1 and typical(write.size) < _FEWEST_LANES:
            # With its stride hidden, vectors run along the source and are stored lane by lane, which beats masks.
            form = form._replace(destination=AxisAddressing((), None))
        forms.append(form._replace(ragged=write.size % form.step != 0))
    return tuple(forms)


def _prefetch_distance(parameters: Sequence[AxisParameters[int]], forms: Sequence[AxisForms]) -> int:
    """The planes of small images are too short for the hardware prefetcher, so the next block's are fetched."""
    for axis, form in zip(parameters, forms, strict=True):
        if form.step > 1 and axis.run > 1:
            return axis.source_stride * form.step
    return 0


def _form(axis: Placement, side: Sequence[Placement]) -> AxisAddressing:
    is_innermost = axis.stride == math.prod(other.block for other in side)
    blocks = tuple((extent, stride) for extent, stride in axis.factors[1:] if extent > 1)
    return AxisAddressing(blocks, axis.stride if is_innermost else None)


def _runs(source: Sequence[Placement], forms: Sequence[AxisForms], steps: Sequence[int], step_bytes: int) -> list[int]:
    """How many steps a work item takes along each axis.

    It goes some way along the source's innermost axis, so that reads use whole cache lines. Then it grows to
    `_ITEM_BYTES`, from the destination's innermost axis outward.
    """
    runs = [1] * len(steps)
    innermost = min(range(len(steps)), key=lambda i: abs(typical(source[i].stride)) or math.inf)
    if forms[innermost].step == 1:
        runs[innermost] = min(steps[innermost], 64)
    for i in reversed(range(len(steps))):
        room = _ITEM_BYTES * runs[i] // (step_bytes * math.prod(runs))
        if room >= steps[i]:
            run = steps[i]
        else:
            whole_vectors = room - room % 16
            run = max(runs[i], whole_vectors or room)
        runs[i] = min(run, LONGEST_RUN)
    return runs
