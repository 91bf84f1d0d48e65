"""One compiled pass, with the places of its scratch buffers and the memory of its prepared ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from convplan.arrays import address, allocate
from convplan.codegen.cpu.kernel import Call, Kernel
from convplan.codegen.cpu.pool import Job
from convplan.codegen.program import CACHE_LINE, Program
from convplan.codegen.target import Target

_BYTE = np.dtype("uint8")


class CompiledPass:
    def __init__(self, program: Program, target: Target, threads: int, useful_threads: int) -> None:
        """Up to `threads` may work on it, but it is worth waking only `useful_threads`."""
        self.call, self.threads = Call(Kernel(program, target)), min(threads, useful_threads)
        self._offsets, size = {}, 0
        for buffer in program.buffers:
            if buffer.home in ("shared", "private"):
                self._offsets[buffer.name] = size
                size += buffer.bytes * (threads if buffer.home == "private" else 1)
        self.scratch_size = size and size + CACHE_LINE - 1  # with room to align it
        prepared = [buffer for buffer in program.buffers if buffer.home == "prepared"]
        self._prepared = {buffer.name: allocate((buffer.bytes,), _BYTE, zeroed=False) for buffer in prepared}
        at_bind = Program([stage for stage in program.stages if stage.when == "bind"])
        self._prepared_from = {buffer.name for buffer in at_bind.buffers if buffer.home == "bound"}

    def point(self, bound: Mapping[str, int], scratch: int) -> None:
        """Give the kernel the addresses of its roles and of its scratch."""
        scratch += -scratch % CACHE_LINE
        own = {name: scratch + offset for name, offset in self._offsets.items()}
        self.call.point({**bound, **own, **{name: address(array) for name, array in self._prepared.items()}})

    def prepare(self, bound: Mapping[str, int], changed: Collection[str], flush_subnormals: bool) -> None:
        """Make again what is derived from a constant filter, if its roles are all bound and one has changed."""
        if self._prepared_from <= bound.keys() and not self._prepared_from.isdisjoint(changed):
            scratch = np.empty(self.scratch_size, _BYTE)  # bound scratch may be shared with a layer that is running
            self.point(bound, address(scratch))
            Job(self.call.steps(0, at_bind=True), self.threads, flush_subnormals).run()
