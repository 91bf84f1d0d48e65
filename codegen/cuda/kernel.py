"""A `Program` loaded on a GPU, with its arguments."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Mapping
from typing import NamedTuple

from convplan.codegen.cuda import nvrtc
from convplan.codegen.cuda.emit import emit_program
from convplan.codegen.cuda.gpu import Gpu
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.sizes import Sizes, bounds


class _KernelLaunch(NamedTuple):
    function: int
    blocks: int
    threads: int
    shared_bytes: int
    first_image: int
    images: int


class GpuKernel:
    """A program that is compiled and loaded on a GPU. Only one thread may use it at a time."""

    def __init__(self, program: Program, gpu: Gpu, batch: int, aligned: bool, flush_subnormals: bool = False) -> None:
        self._program, self._batch, self._flush_subnormals = program, batch, flush_subnormals
        self._emitted = source = emit_program(program, gpu.target, bounds(batch)[1], aligned)
        self.source = source.text
        cubin = nvrtc.cubin(source.text, source.isa, flush_subnormals)
        self._driver = gpu.driver
        self._functions = gpu.load(cubin, {name: grid.shared_bytes for name, grid in source.grids.items()})
        self._names = [buffer.name for buffer in program.buffers]
        self._take_sizes(Sizes())

    def assembly(self) -> str:
        return nvrtc.compile_source(self.source, self._emitted.isa, self._flush_subnormals).ptx

    def at(self, sizes: Sizes) -> GpuKernel:
        """The same code for other run-time sizes, with arguments of its own."""
        other = copy.copy(self)
        other._take_sizes(sizes)
        return other

    def _take_sizes(self, sizes: Sizes) -> None:
        grids = list(self._emitted.grids.values())
        self._launches = []
        for stage, first, images in self._program.schedule(sizes.of(self._batch)):
            grid, function = grids[stage], self._functions[stage]
            if blocks := self._emitted.blocks(grid, images, sizes):
                self._launches.append(_KernelLaunch(function, blocks, grid.threads, grid.shared_bytes, first, images))
        # The address of each buffer, the run-time sizes, then the first image and the number of images.
        words = [*[0] * len(self._names), *map(sizes.of, self._program.parameters), 0, 0]
        self._arguments = (ctypes.c_uint64 * len(words))(*words)
        self._parameters = ctypes.c_void_p(ctypes.addressof(self._arguments))

    def point(self, addresses: Mapping[str, int]) -> None:
        self._arguments[: len(self._names)] = [addresses[name] for name in self._names]

    @property
    def addresses(self) -> bytes:
        """The addresses that the kernel was last pointed at."""
        return bytes(self._arguments)[: 8 * len(self._names)]

    def enqueue(self, stream: int) -> None:
        """Launch every stage on `stream`. The card must be current. The driver copies the arguments at each launch."""
        parameters = ctypes.addressof(self._parameters)
        for function, blocks, threads, shared_bytes, first, images in self._launches:
            self._arguments[-2:] = [first, images]
            self._driver.launchKernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, 0)
