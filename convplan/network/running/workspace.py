"""Scratch that networks share, for a front end that runs them one after another."""

from __future__ import annotations

import numpy as np

from convplan.execution.compiled_pass import Addresses, CompiledPass
from convplan.memory.arrays import address, allocate


class Workspace:
    """A scratch buffer that grows to the most that any pass has needed. Its owner serialises the callers."""

    def __init__(self) -> None:
        self._memory = allocate((0,), np.dtype("uint8"), zeroed=False)
        self._address = address(self._memory)

    def run(self, code: CompiledPass, addresses: Addresses) -> None:
        if self._memory.size < code.scratch_size:
            memory = allocate((code.scratch_size,), np.dtype("uint8"), zeroed=False)
            self._memory, self._address = memory, address(memory)
        code.run_at({**addresses, "scratch": self._address})
