"""Runs networks step by step, and before each step fills with NaN all of the arena that should be dead."""

import ctypes

import numpy as np
import pytest

from convplan.codegen.ir.index import round_up
from convplan.network.running.network_pass import NetworkPass
from convplan.network.scheduling import arena


class PoisonedLaunch:
    def __init__(self, passes):
        (self.network,) = passes
        sizes, offsets = self.network.sizes, self.network.arena.offsets
        self.uses = arena.lives([each.step for each in self.network.steps], set(offsets), sizes)
        self.offsets = {block: sizes.of(offset) for block, offset in offsets.items()}

    def run(self, stream=None):
        network, scratch = self.network, self.network._pointed_at["scratch"]
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * network.scratch_size).from_address(scratch))
        memory = memory[round_up(scratch, 64) - scratch :]
        for number, each in enumerate(network.steps):
            is_dead = np.ones(memory.size, bool)
            for block, uses in self.uses.items():
                for start, stop, first, last in uses:
                    if first < number <= last:
                        is_dead[self.offsets[block] :][start:stop] = False
            memory[is_dead] = 255
            each.code.chain([each.code]).run()


@pytest.fixture
def poisoned_arena(monkeypatch):
    monkeypatch.setattr(NetworkPass, "chain", staticmethod(PoisonedLaunch))
