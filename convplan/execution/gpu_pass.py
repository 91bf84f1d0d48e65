"""One pass compiled for a GPU."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from convplan.codegen.cuda import nvrtc
from convplan.codegen.cuda.gpu import Gpu
from convplan.codegen.cuda.kernel import GpuKernel
from convplan.codegen.cuda.statements import VECTOR_BYTES
from convplan.codegen.program import Program
from convplan.memory.scratch import ScratchMap


class GpuPass:
    def __init__(self, program: Program, gpu: Gpu, batch: int, flush_subnormals: bool) -> None:
        self._program, self._gpu, self._batch = program, gpu, batch
        self._kernel = GpuKernel(program, gpu, batch, True, flush_subnormals)
        self._kernels = {True: self._kernel}  # by whether all bound memory is aligned to vectors
        self._scratch = ScratchMap(program.buffers, 1)
        self.scratch_size = self._scratch.size

    def source(self) -> str:
        return self._kernel.source

    def assembly(self) -> str:
        return nvrtc.compile_source(self.source(), self._gpu.target).ptx

    def prepare(self, bound: Mapping[str, int], changed: Collection[str], flush_subnormals: bool) -> None:
        """Memory that is aligned only to its elements needs slower code, which is compiled on first need."""
        if not self._is_aligned(bound) and False not in self._kernels:
            self._kernels[False] = GpuKernel(self._program, self._gpu, self._batch, False, flush_subnormals)

    def point(self, bound: Mapping[str, int], scratch: int) -> None:
        self._kernel = self._kernels[self._is_aligned(bound)]
        self._kernel.point({**bound, **self._scratch.addresses(scratch)})

    def enqueue(self, stream: int) -> None:
        self._kernel.enqueue(stream)

    def _is_aligned(self, bound: Mapping[str, int]) -> bool:
        return not any(bound.get(buffer.name, 0) % VECTOR_BYTES for buffer in self._program.buffers)
