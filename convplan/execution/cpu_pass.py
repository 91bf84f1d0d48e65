"""Kernels loaded on a CPU, with the offsets of their scratch buffers and the memory of their prepared filters."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convplan.codegen.compiling.cache import Entry, cached
from convplan.codegen.cpu import jit
from convplan.codegen.cpu.kernel import Call, Kernel, KernelOutline, kernel_image, program_ir
from convplan.codegen.ir.index import Index, Int, Term, index
from convplan.codegen.ir.program import IMAGES, THREAD_BYTES, Program
from convplan.codegen.ir.sizes import Sizes, size_of
from convplan.codegen.runtime.pool import Job, JobStep
from convplan.codegen.runtime.turns import Slot, Turns
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.compiled_pass import Addresses, CompiledPass, LayerPass
from convplan.layouts.elements import UINT8
from convplan.layouts.memo import cached_property
from convplan.memory.arrays import Array, address, allocate
from convplan.memory.device import Device
from convplan.memory.scratch import ScratchMap

if TYPE_CHECKING:  # a warm start plans nothing
    from convplan.planning.planner import PassPlanner


def image_entry(planner: PassPlanner, knobs: Mapping[str, Any]) -> Entry:
    """A kernel's cache entry. The planner's key stands for the program, so a cache hit lowers nothing."""
    target = planner.target
    assert isinstance(target, CpuTarget)
    return Entry(("pass", jit.COMPILER, planner.key, knobs), lambda: kernel_image(_program(planner, knobs), target))


def _program(planner: PassPlanner, knobs: Mapping[str, Any]) -> Program:
    program = planner.lower(knobs)
    return replace(program, parameters=[*program.parameters, THREAD_BYTES])


class KernelImage(NamedTuple):
    """One kernel's machine code, with all that it takes to run it."""

    code: bytes  # a `kernel_image`
    target: CpuTarget
    batch: int
    threads: int
    useful_threads: int
    numbers: Mapping[Term, int] | None = None  # as in `Call`
    thread_bytes: int = 0  # the scratch that is set aside for each thread, if that is more than it needs
    joins: bool = False  # it need not wait for the pass before it

    def load(self, device: Device, flushes: bool) -> CpuPass:
        return CpuPass(self, flushes)


def kernel_for(planner: PassPlanner, knobs: Mapping[str, Any]) -> KernelImage:
    assert isinstance(planner.target, CpuTarget)
    code, useful_threads = cached(*image_entry(planner, knobs)), min(planner.threads, planner.useful_threads(knobs))
    return KernelImage(code, planner.target, planner.operation.batch, planner.threads, useful_threads)


class Linker:
    """Gives code and prepared filters their addresses in this process. For a C object, a subclass gives formulas."""

    def __init__(self) -> None:
        self._memory: list[Array] = []

    def kernel(self, image: KernelImage) -> KernelOutline:
        return Kernel(image.code, image.target)

    def memory(self, size: int) -> Any:
        """The address of new memory, which lasts as long as this linker."""
        self._memory.append(allocate((size,), UINT8.dtype, zeroed=False))
        return address(self._memory[-1])


class Signature(NamedTuple):
    """A kernel's arguments and its need of scratch, as formulas of the sizes."""

    slots: Sequence[Slot]  # their bases are roles, or scratch that starts on a cache line
    scratch_size: int


class CpuCode(CompiledPass):
    """One kernel, and its arguments."""

    _call: Call | Turns
    batch: int
    flushes: bool
    joins: bool
    most_threads: int
    useful_threads: int

    @abstractmethod
    def _buffer_addresses(self, addresses: Addresses) -> Addresses:
        """The address of every buffer that the kernel names."""

    @abstractmethod
    def signature(self) -> Signature: ...

    @abstractmethod
    def steps_at(self, sizes: Sizes, arguments: int) -> list[JobStep]:
        """The steps at any sizes, for a caller that has filled in the signature at the address `arguments`."""

    def point(self, addresses: Addresses) -> None:
        self._call.point(self._buffer_addresses(addresses))

    def new_call(self, addresses: Addresses) -> Call | Turns:
        """A call that keeps these addresses, even if the pass is later pointed elsewhere."""
        call = self._call.twin()
        call.point(self._buffer_addresses(addresses))
        return call

    def steps(self) -> list[JobStep]:
        return self.joined(self._call.steps(self.batch))

    def joined(self, steps: list[JobStep]) -> list[JobStep]:
        if (number := self.joining_step(step.joins for step in steps)) is not None:
            steps[number] = steps[number]._replace(joins=1)
        return steps

    def joining_step(self, are_early: Iterable[int]) -> int | None:
        """If the pass joins the one before it: the first of its steps that would wait for that, and so does not."""
        if not self.joins:
            return None
        return next((number for number, is_early in enumerate(are_early) if not is_early), None)

    @classmethod
    def chain(cls, passes: Sequence[CpuCode]) -> CpuLaunch:
        return CpuLaunch(passes)


class CpuPass(CpuCode):
    _call: Call

    def __init__(self, image: KernelImage, flushes: bool, linker: Linker | None = None) -> None:
        self.image, self._linker = image, linker or Linker()
        kernel = self.kernel = self._linker.kernel(image)
        self._take_sizes(Sizes())
        self.flushes, self.joins = flushes, image.joins
        self.most_threads, self.useful_threads = image.threads, image.useful_threads

        prepared = [buffer for buffer in kernel.buffers if buffer.home == "prepared"]
        self._prepared_at = {buffer.name: self._linker.memory(buffer.bytes) for buffer in prepared}
        self.prepared_from = {each.name for each in kernel.buffers if each.home == "bound" and each.is_used_at_bind}

    def _take_sizes(self, sizes: Sizes) -> None:
        image = self.image
        self._scratch = ScratchMap(self.kernel.buffers, image.threads, sizes, image.thread_bytes)
        self.numbers = {**(image.numbers or {}), THREAD_BYTES.term: self._scratch.thread_bytes}
        self._call = Call(self.kernel, sizes, self.numbers)
        self.batch = sizes.of(image.batch)
        self.scratch_size = self._scratch.size

    def prepare(self, addresses: Addresses, changed: Collection[str]) -> None:
        """Pack or transform a constant filter again, if its roles are all bound and one has changed."""
        if self.prepared_from <= addresses.keys() and not self.prepared_from.isdisjoint(changed):
            scratch = np.empty(
                self.scratch_size, UINT8.dtype
            )  # bound scratch may be shared with a layer that is running
            self.point({**addresses, "scratch": address(scratch)})
            Job(self._call.steps(0, at_bind=True), self.useful_threads, self.flushes).run()

    def signature(self) -> Signature:
        scratch = ScratchMap(self.kernel.buffers, self.image.threads, None, self.image.thread_bytes)
        own = {name: Slot("scratch", offset) for name, offset in scratch.addresses(0).items()}
        own |= {name: Slot(None, place) for name, place in self._prepared_at.items()}
        slots = [own.get(buffer.name) or Slot(buffer.name, 0) for buffer in self.kernel.buffers]
        slots += [Slot(None, size_of(self.in_sizes(each))) for each in self.kernel.outline.parameters]
        return Signature(slots, scratch.size)

    def in_sizes(self, formula: Int, images: Int = IMAGES) -> Index:
        """One of the kernel's formulas with its `numbers` filled in, for a step on this many images."""
        values = {**self.numbers, IMAGES.term: images}
        return index(formula).substitute({name: index(value) for name, value in values.items()})

    def steps_at(self, sizes: Sizes, arguments: int) -> list[JobStep]:
        values = {name: sizes.of(number) for name, number in self.numbers.items()}
        return self.joined(self.kernel.steps(sizes, values, sizes.of(self.image.batch), arguments))

    def _buffer_addresses(self, addresses: Addresses) -> Addresses:
        return {**addresses, **self._scratch.addresses(addresses["scratch"]), **self._prepared_at}


class CpuLayerPass(CpuPass, LayerPass):
    def __init__(self, planner: PassPlanner, knobs: Mapping[str, Any], flushes: bool) -> None:
        super().__init__(kernel_for(planner, knobs), flushes)
        self._planner, self._knobs = planner, knobs

    def source(self) -> str:
        return program_ir(_program(self._planner, self._knobs), self.image.target)

    def assembly(self) -> str:
        return jit.assembly(self.source(), self.image.target)


class CpuLaunch:
    """Any number of passes as one dispatch to the threads. The handle keeps the passes alive."""

    def __init__(self, passes: Sequence[CpuCode]) -> None:
        self._steps: list[JobStep] = []
        reports: list[object] = []
        for each in passes:
            steps = each.steps()
            self._steps += steps
            reports += [each.report] * len(steps)
        self._most_threads = passes[0].most_threads
        self._flushes = passes[0].flushes
        self._job = Job(self._steps, max(each.useful_threads for each in passes), self._flushes, reports)

    def run(self, stream: Any = None) -> None:
        self._job.run()

    @cached_property
    def job_for_callers(self) -> Job:
        return Job(self._steps, self._most_threads, self._flushes)
