"""Passes and copies compiled for a GPU."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from convplan.codegen.cuda.gpu import Gpu
from convplan.codegen.cuda.kernel import GpuKernel
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.targets.gpu import VECTOR_BYTES
from convplan.execution.compiled_pass import Addresses, LayerPass
from convplan.memory.device import Card, Device
from convplan.memory.scratch import ScratchMap

_FEWEST_IN_A_GRAPH = 3  # passes; fewer launch as quickly one by one
_MOST_GRAPHS = 8  # enough for a caller that takes turns with several buffers


class GpuProgram(NamedTuple):
    """A GPU's `CodeImage`. It stays a program, because misaligned memory needs another kernel."""

    program: Program
    batch: int

    def load(self, device: Device, flushes: bool) -> GpuPass:
        assert isinstance(device, Card)
        return GpuPass(self.program, self.batch, device.gpu, flushes)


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
        return self.kernel.assembly()

    def prepare(self, addresses: Addresses, changed: Collection[str]) -> None:
        self._kernel_for(addresses)  # so that `point` need not compile

    def point(self, addresses: Addresses) -> None:
        self.kernel = self._kernel_for(addresses)
        if self.scratch_size:
            addresses = {**addresses, **self._scratch.addresses(addresses["scratch"])}
        self.kernel.point(addresses)

    @classmethod
    def chain(cls, passes: Sequence[GpuPass]) -> GpuLaunch:
        return GpuLaunch(passes)

    def _kernel_for(self, addresses: Addresses) -> GpuKernel:
        """The kernel for these addresses. Misaligned memory needs a slower one, which is compiled when first met."""
        is_aligned = True
        for buffer in self._program.buffers:
            if addresses.get(buffer.name, 0) % VECTOR_BYTES:
                is_aligned = False
        if is_aligned not in self._sized:
            if is_aligned not in self._kernels:
                self._kernels[is_aligned] = GpuKernel(self._program, self.gpu, self._batch, is_aligned, self._flushes)
            self._sized[is_aligned] = self._kernels[is_aligned].at(self._sizes)
        return self._sized[is_aligned]


class GpuLaunch:
    job_for_callers = None  # one thread enqueues all the work

    def __init__(self, passes: Sequence[GpuPass]) -> None:
        self._passes, self._gpu = passes, passes[0].gpu
        self._graphs: dict[bytes, Any] = {}  # by the memory that they work on, the latest last

    def run(self, stream: Any = None) -> None:
        with self._gpu.current(stream) as handle:
            graph = self._graph(handle) if len(self._passes) >= _FEWEST_IN_A_GRAPH else None
            if graph:
                self._gpu.runtime.graphLaunch(graph.graphExec, handle)
            else:
                self._enqueue(handle)

    def _enqueue(self, stream: int) -> None:
        for each in self._passes:
            each.kernel.enqueue(stream)

    def _graph(self, stream: int) -> Any:
        """A CUDA graph of all the kernels, from the second run on the same memory. Before that, None."""
        if self._gpu.runtime.streamIsCapturing(stream):  # the caller is making a graph of its own
            return None
        memory = b"".join([each.kernel.addresses for each in self._passes])
        has_run = memory in self._graphs
        graph = self._graphs.pop(memory, None)
        if has_run and not graph:
            graph = self._gpu.captured(self._enqueue)
        self._graphs[memory] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return graph
