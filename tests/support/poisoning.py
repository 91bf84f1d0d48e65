"""Runs networks step by step, and before each step fills with NaN all of the arena that should be dead."""

import ctypes
import functools
import itertools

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
        self.joins = [step.joins for step in steps]
        self.uses = arena.lives(steps, set(offsets), sizes)
        self.offsets = {block: sizes.of(offset) for block, offset in offsets.items()}

    def _in_any_order(self, steps):
        """Steps that share a barrier run last to first. Only the first to run has a number, and poison before it."""
        starts = [number for number, joins in enumerate(self.joins) if not joins]
        for start, stop in itertools.pairwise([*starts, len(steps)]):
            yield from zip([start, *[None] * (stop - start - 1)], reversed(steps[start:stop]), strict=True)

    def run(self, stream=None):
        network, scratch = self.network, self.network._pointed_at["scratch"]
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * network.scratch_size).from_address(scratch))
        memory = memory[round_up(scratch, 64) - scratch :]
        for number, each in self._in_any_order(network.steps):
            is_dead = np.full(memory.size, number is not None)
            for block, uses in self.uses.items():
                for start, stop, first, last in uses:
                    if number is not None and first < number <= last:
                        is_dead[self.offsets[block] :][start:stop] = False
            memory[is_dead] = 255
            each.chain([each]).run()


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
