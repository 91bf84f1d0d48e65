"""Runs networks step by step, and before each step fills with NaN all of the arena that should be dead."""

import ctypes
import functools

import numpy as np
import pytest

from convplan.codegen.ir.index import round_up
from convplan.network.compiling import cached
from convplan.network.compiling.compiler import NetworkCompiler
from convplan.network.running.network_pass import NetworkPass
from convplan.network.scheduling import arena


class PoisonedLaunch:
    def __init__(self, schedules, passes):
        (self.network,) = passes
        steps, temporary = next(schedule for image, *schedule in schedules if image is self.network.image)
        sizes, offsets = self.network.sizes, temporary.offsets
        self.uses = arena.lives(steps, set(offsets), sizes)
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
    """An image does not know the lives of its blocks, so they are noted as it is compiled."""
    schedules, compile_pass = [], NetworkCompiler._pass

    def noting(compiler, steps, temporary):
        schedules.append((compile_pass(compiler, steps, temporary), steps, temporary))
        return schedules[-1][0]

    monkeypatch.setattr(cached, "image_for_cpu", cached._compiled)
    monkeypatch.setattr(NetworkCompiler, "_pass", noting)
    monkeypatch.setattr(NetworkPass, "chain", staticmethod(functools.partial(PoisonedLaunch, schedules)))
