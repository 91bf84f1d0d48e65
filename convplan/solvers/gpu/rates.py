"""What one multiprocessor does in a cycle. The numbers come from data sheets; none was fitted to a card."""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.targets.gpu import GpuTarget, capability_of

L1_BYTES_PER_CYCLE = 128
PORT_BYTES_PER_CYCLE = 56  # from L2 to a multiprocessor, while few others ask
INSTRUCTIONS_PER_CYCLE = 96
LAUNCH_CYCLES = 5000


class Rates(NamedTuple):
    memory: float  # bytes, while all multiprocessors ask
    l2: float  # likewise
    mma: float  # multiplies the `per_cycle` of the atoms that one warp runs on tensor cores


# By compute capability. A card that is not listed counts as the one before it.
_RATES = {
    80: Rates(memory=11, l2=32, mma=1),
    86: Rates(memory=6, l2=20, mma=0.5),
    89: Rates(memory=3, l2=18, mma=0.5),
    90: Rates(memory=13, l2=40, mma=1.25),
    100: Rates(memory=25, l2=40, mma=1),
    120: Rates(memory=4, l2=20, mma=0.5),
}


def rates_of(target: GpuTarget) -> Rates:
    return _RATES[max(listed for listed in _RATES if listed <= capability_of(target.isa))]
