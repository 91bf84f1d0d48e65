"""Scratch that networks share, for a front end that runs them one after another."""

from __future__ import annotations

from convplan.execution.compiled_pass import Addresses, CompiledPass
from convplan.layouts.elements import UINT8
from convplan.memory.arrays import address, allocate

_ROOM_TO_GROW = 4  # times what is needed. A page costs nothing until it is touched, and touching new pages is slow


class Workspace:
    """A scratch buffer that grows to the most that any pass has needed. Its owner serialises the callers."""

    def __init__(self) -> None:
        self._allocate(0)

    def run(self, code: CompiledPass, addresses: Addresses) -> None:
        if self._memory.size < code.scratch_size:
            self._allocate(0)
            try:
                self._allocate(code.scratch_size * _ROOM_TO_GROW)
            except MemoryError:
                self._allocate(code.scratch_size)
        code.run_at({**addresses, "scratch": self._address})

    def _allocate(self, size: int) -> None:
        memory = allocate((size,), UINT8.dtype, zeroed=False)
        self._memory, self._address = memory, address(memory)
