"""`EntryPoint`: a pass as a native function, for threads that are not Python's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convplan.codegen.runtime.pool import Job
from convplan.execution.compiled_pass import Addresses, CompiledPass
from convplan.execution.cpu_pass import CpuCode
from convplan.layouts.errors import UnsupportedError


class EntryPoint:
    """To run the pass once, call `void function(void *argument, int64_t thread)` with each thread below `threads`.

    It keeps alive the code, and the memory that was bound when it was made.
    """

    def __init__(self, passes: Sequence[CompiledPass], addresses: Addresses, memory: object) -> None:
        calls, steps = [], []
        for each in passes:
            for code, own_addresses in each.parts(addresses):
                assert isinstance(code, CpuCode)
                calls.append(code.new_call(own_addresses))
                steps += code.joined(calls[-1].steps(code.batch))
                threads, flushes = code.most_threads, code.flushes
        self._job = Job(steps, threads, flushes)
        self._function, self._argument = self._job.native_entry()
        self._held = passes, calls, memory

    @property
    def function(self) -> int:
        return self._function

    @property
    def argument(self) -> int:
        return self._argument

    @property
    def threads(self) -> int:
        return self._job.threads

    def __reduce__(self) -> Any:
        raise UnsupportedError("an EntryPoint holds addresses and cannot be copied; ask the layer for another")
