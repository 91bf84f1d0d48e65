"""One compiled pass, with the places of its scratch buffers and the memory of its prepared ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from convplan.codegen.cache import cached
from convplan.codegen.cpu import jit
from convplan.codegen.cpu.emit import emit_program
from convplan.codegen.cpu.kernel import Call, Kernel, kernel_image
from convplan.codegen.cpu.pool import Job
from convplan.codegen.cpu.target import Target
from convplan.codegen.program import Program
from convplan.memory.arrays import address, allocate
from convplan.memory.scratch import ScratchMap

_BYTE = np.dtype("uint8")


class CompiledPass:
    def __init__(
        self, key: Sequence[object], lower: Callable[[], Program], target: Target, threads: int, useful_threads: int
    ) -> None:
        """Up to `threads` may work on it, but it is worth waking only `useful_threads`.

        `key` stands for the program that `lower` returns, so a pass that is in the cache is never lowered.
        """
        kernel = Kernel(cached(("pass", jit.COMPILER, key), lambda: kernel_image(lower(), target)), target)
        self.call, self.threads = Call(kernel), min(threads, useful_threads)
        self._lower, self._target = lower, target
        self._scratch = ScratchMap(kernel.buffers, threads)
        self.scratch_size = self._scratch.size
        prepared = [buffer for buffer in kernel.buffers if buffer.home == "prepared"]
        self._prepared = {buffer.name: allocate((buffer.bytes,), _BYTE, zeroed=False) for buffer in prepared}
        self._prepared_at = {name: address(array) for name, array in self._prepared.items()}
        self._prepared_from = {b.name for b in kernel.buffers if b.home == "bound" and b.is_used_at_bind}

    def source(self) -> str:
        return emit_program(self._lower(), self._target)

    def assembly(self) -> str:
        return jit.assembly(self.source(), self._target)

    def point(self, bound: Mapping[str, int], scratch: int) -> None:
        """Give the kernel the addresses of its roles and of its scratch."""
        self.call.point({**bound, **self._scratch.addresses(scratch), **self._prepared_at})

    def prepare(self, bound: Mapping[str, int], changed: Collection[str], flush_subnormals: bool) -> None:
        """Make again what is derived from a constant filter, if its roles are all bound and one has changed."""
        if self._prepared_from <= bound.keys() and not self._prepared_from.isdisjoint(changed):
            scratch = np.empty(self.scratch_size, _BYTE)  # bound scratch may be shared with a layer that is running
            self.point(bound, address(scratch))
            Job(self.call.steps(0, at_bind=True), self.threads, flush_subnormals).run()
