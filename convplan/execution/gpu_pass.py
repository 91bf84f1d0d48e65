"""Passes and copies compiled for a GPU."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from convplan.codegen.cuda import nvrtc
from convplan.codegen.cuda.gpu import Gpu
from convplan.codegen.cuda.kernel import GpuKernel
from convplan.codegen.cuda.statements import VECTOR_BYTES
from convplan.codegen.program import Program
from convplan.codegen.sizes import Sizes
from convplan.execution.compiled_pass import Addresses, LayerPass
from convplan.memory.gpu_copy import copy_program
from convplan.memory.scratch import ScratchMap
from convplan.memory.sides import Side


class GpuPass(LayerPass):
    def __init__(self, program: Program, batch: int, gpu: Gpu, flushes: bool) -> None:
        self._program = program
        self._batch = batch
        self.gpu = gpu
        self._flushes = flushes
        self._kernels: dict[bool, GpuKernel] = {}  # by whether all bound memory is aligned to vectors
        self._take_sizes(Sizes())

    def _take_sizes(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._sized: dict[bool, GpuKernel] = {}
        self.kernel = self._kernel_for({})
        self._scratch = ScratchMap(self._program.buffers, 1, sizes)
        self.scratch_size = self._scratch.size

    def source(self) -> str:
        return self.kernel.source

    def assembly(self) -> str:
        return nvrtc.compile_source(self.source(), self.gpu.target).ptx

    def prepare(self, addresses: Addresses, changed: Collection[str]) -> None:
        self._kernel_for(addresses)  # so that `point` need not compile

    def point(self, addresses: Addresses) -> None:
        self.kernel = self._kernel_for(addresses)
        self.kernel.point({**addresses, **self._scratch.addresses(addresses["scratch"])})

    @classmethod
    def chain(cls, passes: Sequence[GpuPass]) -> GpuLaunch:
        return GpuLaunch(passes)

    def _kernel_for(self, addresses: Addresses) -> GpuKernel:
        """Memory that is aligned only to its elements needs slower code, which is compiled on first need."""
        is_aligned = not any(addresses.get(buffer.name, 0) % VECTOR_BYTES for buffer in self._program.buffers)
        if is_aligned not in self._kernels:
            self._kernels[is_aligned] = GpuKernel(self._program, self.gpu, self._batch, is_aligned, self._flushes)
        if is_aligned not in self._sized:
            self._sized[is_aligned] = self._kernels[is_aligned].at(self._sizes)
        return self._sized[is_aligned]


class GpuCopy(GpuPass):
    """From the role "source" to "destination"."""

    def __init__(self, source: Side, destination: Side, gpu: Gpu, flushes: bool) -> None:
        super().__init__(copy_program(source, destination), 1, gpu, flushes)
        self._origins = {"source": source.origin, "destination": destination.origin}

    def prepare(self, addresses: Addresses, changed: Collection[str]) -> None:
        super().prepare(self._first_elements(addresses), changed)

    def point(self, addresses: Addresses) -> None:
        super().point(self._first_elements(addresses))

    def _first_elements(self, addresses: Addresses) -> Addresses:
        return {name: start + self._sizes.of(self._origins.get(name, 0)) for name, start in addresses.items()}


class GpuLaunch:
    job_for_callers = None  # one thread enqueues all the work

    def __init__(self, passes: Sequence[GpuPass]) -> None:
        self._passes, self._gpu = passes, passes[0].gpu

    def run(self, stream: Any = None) -> None:
        with self._gpu.current(stream) as handle:
            for each in self._passes:
                each.kernel.enqueue(handle)
