"""A `Program` loaded on a GPU, with its arguments."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import NamedTuple

from convplan.codegen.cuda import nvrtc
from convplan.codegen.cuda.emit import emit_program
from convplan.codegen.cuda.gpu import Gpu
from convplan.codegen.program import Program


class _Launch(NamedTuple):
    function: int
    blocks: int
    threads: int
    shared_bytes: int
    first_image: int
    images: int


class GpuKernel:
    """One caller at a time."""

    def __init__(self, program: Program, gpu: Gpu, batch: int, aligned: bool, flush_subnormals: bool = False) -> None:
        source = emit_program(program, gpu.target, batch, aligned)
        self.source = source.text
        self._driver = gpu.driver
        cubin = nvrtc.cubin(source.text, gpu.target, flush_subnormals)
        functions = gpu.load(cubin, {name: grid.shared_bytes for name, grid in source.grids.items()})
        grids = list(source.grids.values())
        self._launches = []
        for stage, first, images in program.schedule(batch):
            grid = grids[stage]
            if blocks := source.blocks(grid, images):
                self._launches.append(_Launch(functions[stage], blocks, grid.threads, grid.shared_bytes, first, images))
        self._names = [buffer.name for buffer in program.buffers]
        # The address of each buffer, then the first image and the number of images.
        self._arguments = (ctypes.c_uint64 * (len(self._names) + 2))()
        self._parameters = ctypes.c_void_p(ctypes.addressof(self._arguments))

    def point(self, addresses: Mapping[str, int]) -> None:
        self._arguments[:-2] = [addresses[name] for name in self._names]

    def enqueue(self, stream: int) -> None:
        """The card must be current. The driver copies the arguments at each launch."""
        parameters = ctypes.addressof(self._parameters)
        for function, blocks, threads, shared_bytes, first, images in self._launches:
            self._arguments[-2:] = [first, images]
            self._driver.launchKernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, 0)
