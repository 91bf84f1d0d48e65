"""Copies between any two arrangements of one logical shape on the host, converting the type on the way."""

from __future__ import annotations

import functools
import itertools
import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from convplan.codegen.cpu.kernel import Call, Kernel, kernel_image
from convplan.codegen.ir.index import Term, ceil_div, power_of_two_at_most
from convplan.codegen.ir.sizes import Sizes, typical
from convplan.codegen.runtime.cores import default_threads
from convplan.codegen.runtime.pool import Job
from convplan.codegen.targets.cpu import CpuTarget, host_target
from convplan.layouts.elements import Element
from convplan.layouts.layout import CHANNEL_BLOCK, Placement
from convplan.memory.arrays import address
from convplan.memory.cpu_copy_program import LONGEST_RUN, AxisAddressing, AxisForms, AxisParameters, copy_program
from convplan.memory.rescaling import Formula, Rescaling
from convplan.memory.sides import Copy, CopyAxis, Side, simplified

_ITEM_BYTES = 96 << 10
_THREAD_BYTES = 128 << 10
_FEWEST_LANES = 4  # that are worth transposing
_FEWEST_SPECIALISED = 2048  # elements. A smaller copy would gain too little from a kernel for its number of channels


def copy(job: Copy, source_address: int, destination_address: int) -> None:
    """Run a copy. It also writes zeros to the destination's unused lanes, and never touches halos."""
    source, destination, rescaling, threads = job
    if copier := _copier(source, destination, rescaling.formula if rescaling else None, threads):
        copier.run(source_address, destination_address, rescaling)


class CopyKernel(NamedTuple):
    """A kernel that takes the addresses of the two first elements."""

    image: bytes
    numbers: Mapping[Term, int]  # as in `Call`
    useful_threads: int


def copy_kernel(source: Side, destination: Side, target: CpuTarget, formula: Formula | None = None) -> CopyKernel:
    axes = simplified(source, destination, bool(formula and formula.is_by_channel))
    reads, writes, _ = zip(*axes, strict=True)
    forms = _axis_forms(axes)
    steps = [ceil_div(axis.size, form.step) for axis, form in zip(writes, forms, strict=True)]
    step_bytes = math.prod(form.step for form in forms) * max(source.element.size, destination.element.size)
    usual_steps = [typical(count) for count in steps]
    runs = _runs(reads, forms, usual_steps, step_bytes)
    parameters = [
        AxisParameters(write.size, count, run, ceil_div(count, run), read.stride, write.stride)
        for read, write, count, run in zip(reads, writes, steps, runs, strict=True)
    ]
    size = step_bytes * math.prod(usual_steps)
    prefetches = _prefetches(axes, forms, size > 2 * target.l2)
    numbers = [*itertools.chain.from_iterable(parameters), _to_next_item(parameters, forms)]
    image, names = _image(source.element, destination.element, forms, formula, prefetches, target)
    useful_threads = max(1, size // _THREAD_BYTES)
    return CopyKernel(image, dict(zip(names, numbers, strict=True)), useful_threads)


class _Copier:
    def __init__(self, source: Side, destination: Side, formula: Formula | None, threads: int | None) -> None:
        self._origins = source.origin, destination.origin
        image, numbers, worth_waking = copy_kernel(source, destination, host_target(), formula)
        self._call = Call(_loaded(image), Sizes(), numbers)
        wanted = min(worth_waking, threads or worth_waking)
        self._job = Job(self._call.steps(1), min(wanted, default_threads()) if wanted > 1 else 1)
        self._lock = threading.Lock()

    def run(self, source: int, destination: int, rescaling: Rescaling | None) -> None:
        addresses = {"source": source + self._origins[0], "destination": destination + self._origins[1]}
        if rescaling:
            addresses |= rescaling.addresses(address(rescaling.factors))
        with self._lock:
            self._call.point(addresses)
            self._job.run()


@functools.lru_cache(maxsize=256)
def _copier(source: Side, destination: Side, formula: Formula | None, threads: int | None) -> _Copier | None:
    return _Copier(source, destination, formula, threads) if all(source.shape) else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_copier.cache_clear)  # another thread may hold one's lock


@functools.lru_cache(maxsize=128)
def _image(
    source: Element,
    destination: Element,
    forms: tuple[AxisForms, ...],
    formula: Formula | None,
    prefetches: bool,
    target: CpuTarget,
) -> tuple[bytes, list[Term]]:
    program = copy_program(source, destination, forms, formula, prefetches)
    return kernel_image(program, target), [each.term for each in program.parameters]


@functools.lru_cache(maxsize=128)
def _loaded(image: bytes) -> Kernel:
    return Kernel(image, host_target())


def _axis_forms(axes: Sequence[CopyAxis]) -> tuple[AxisForms, ...]:
    reads, writes, _ = zip(*axes, strict=True)
    is_tiny = typical(math.prod(read.size for read in reads)) < _FEWEST_SPECIALISED
    points, members = (None, None) if is_tiny else _woven(axes)
    forms = []
    for axis in axes:
        read, write, has_factors = axis
        form = AxisForms(_form(read, reads), _form(write, writes), has_factors=has_factors)
        is_transposed = read.block == write.block == 1 and (read.stride == 1) != (write.stride == 1)
        if axis is points or axis is members:
            form = form._replace(source=_woven_form(read), destination=_woven_form(write))
            form = form._replace(size=write.size if axis is members else None)
        elif is_transposed and not is_tiny and _is_small(read.size) and read.size >= _FEWEST_LANES:
            form = form._replace(width=power_of_two_at_most(read.size))  # narrower transposes need no masks
        elif write.block == 1 and typical(write.size) < 2 * _FEWEST_LANES:
            # With its stride hidden, vectors run along the other side, and this one goes lane by lane, not by masks.
            if write.stride == 1 != read.stride:
                form = form._replace(destination=AxisAddressing((), None))
            elif is_transposed:
                form = form._replace(source=AxisAddressing((), None))
        forms.append(form._replace(ragged=not form.width and write.size % form.step != 0))
    return tuple(forms)


def _woven(axes: Sequence[CopyAxis]) -> tuple[CopyAxis | None, CopyAxis | None]:
    """An axis whose points are close together on both sides, and the short axis, if any, that lies between them."""
    for members in [*(axis for axis in axes if _is_short(axis)), None]:
        *_, points = [None, *(axis for axis in axes if axis is not members)]
        if not points or points.has_factors or max(points.read.block, points.write.block) > 1:
            continue
        is_together = members and points.write.stride == max(members.write.size, members.write.block)
        is_close = _is_small(points.read.stride) and (points.write.stride == 1 or is_together)
        shortest = max(_FEWEST_LANES, members.write.size) if members else CHANNEL_BLOCK
        if is_close and typical(points.read.size) >= shortest:
            return points, members
    return None, None


def _is_short(axis: CopyAxis) -> bool:
    """Whether an axis has a few elements in at most one block, and they are neighbours on one side at least."""
    sides = axis.read, axis.write
    is_few = all(
        _is_small(side.size) and (side.block == 1 or side.size <= side.block <= CHANNEL_BLOCK) for side in sides
    )
    return is_few and any(side.factors[-1][1] in (1, -1) for side in sides)


def _is_small(number: int) -> bool:
    return isinstance(number, int) and 0 < abs(number) <= CHANNEL_BLOCK


def _woven_form(axis: Placement) -> AxisAddressing:
    return AxisAddressing(_blocks(axis), axis.stride if _is_small(axis.stride) else None)


def _prefetches(axes: Sequence[CopyAxis], forms: Sequence[AxisForms], is_large: bool) -> bool:
    """Whether the source is read in too many short stretches for the hardware prefetcher."""
    if any(form.size for form in forms):
        return False
    transposes = any(axis.read.factors[-1][1] == 1 != axis.write.factors[-1][1] for axis in axes)
    return any(axis.read.block < axis.write.block for axis in axes) or (transposes and is_large)


def _to_next_item(parameters: Sequence[AxisParameters[int]], forms: Sequence[AxisForms]) -> int:
    """The distance in the source from one work item to the next."""
    for axis, form in zip(reversed(parameters), reversed(forms), strict=True):
        if typical(axis.runs) > 1:
            return axis.source_stride * (axis.run * form.step // form.source.block)
    return 0


def _form(axis: Placement, side: Sequence[Placement]) -> AxisAddressing:
    is_innermost = axis.stride == math.prod(other.block for other in side)
    return AxisAddressing(_blocks(axis), axis.stride if is_innermost else None)


def _blocks(axis: Placement) -> tuple[tuple[int, int], ...]:
    return tuple((extent, stride) for extent, stride in axis.factors[1:] if extent > 1)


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
            whole_vectors = room - room % 64 if room > 64 else room - room % 16
            run = max(runs[i], whole_vectors or room)
        runs[i] = min(run, LONGEST_RUN)
    return runs
