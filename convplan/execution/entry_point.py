"""`EntryPoint`: a pass as a native function, for threads that are not Python's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convplan.codegen.cpu.pool import Job
from convplan.execution.compiled_pass import Addresses
from convplan.execution.cpu_pass import CpuPass
from convplan.layouts.errors import UnsupportedError


class EntryPoint:
    """To run the pass once, call `void function(void *argument, int64_t thread)` with each thread below `threads`.

    It keeps alive the code, and the memory that was bound when it was made.
    """

    def __init__(self, passes: Sequence[CpuPass], addresses: Addresses, memory: object) -> None:
        calls = [each.new_call(addresses) for each in passes]
        steps = [step for each, call in zip(passes, calls, strict=True) for step in call.steps(each.batch)]
        self._job = Job(steps, passes[0].most_threads, passes[0].flushes)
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
