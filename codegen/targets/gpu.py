"""What the planner and the emitters know about a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from convplan.layouts.elements import Element
from convplan.layouts.stored import stored

OLDEST_CAPABILITY = 80
INSTALL = "run pip install 'convplan[cuda13]', or 'convplan[cuda12]' for a CUDA 12 driver"
# By compute capability: multiprocessors of a typical card, KiB of shared memory for one block, MiB of L2.
_TYPICAL = {
    80: (108, 163, 40),
    86: (82, 99, 6),
    89: (128, 99, 72),
    90: (132, 227, 50),
    100: (148, 227, 126),
    120: (170, 99, 96),
}
_MODEST = _TYPICAL[86]  # stands for the other capabilities: no card from Ampere on has less shared memory
# With "sm_90a" in place of "sm_90", the heuristics also propose the instructions that only those cards have.
GPU_ISAS = (*(f"sm_{capability}" for capability in _TYPICAL), "sm_90a")
VECTOR_BYTES = 16  # the widest access


def lanes_for(*elements: Element) -> int:
    """How many neighbours one thread takes, so that the widest of these types fills an access."""
    return VECTOR_BYTES // max(element.size for element in elements)


@stored("describe_target GPU")
@dataclass(frozen=True)
class GpuTarget:
    isa: str  # such as "sm_90"
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may have
    l2: int
    registers: int = 255  # the registers of one thread

    # A heuristic may ask any target for these, and saved tuning is keyed by them.
    features: ClassVar[frozenset[str]] = frozenset()
    vector_bytes: ClassVar[int] = 16
    l3: ClassVar[int] = 0

    @property
    def l1(self) -> int:
        return self.shared_memory

    @property
    def busy_threads(self) -> int:
        """The rough number of threads that it takes to hide the latency of memory."""
        return 1024 * self.multiprocessors

    def __str__(self) -> str:
        return (
            f"{self.isa}, {self.multiprocessors} multiprocessors, "
            f"{self.shared_memory >> 10} KiB of shared memory, L2 {self.l2 >> 20} MiB"
        )


def capability_of(isa: str) -> int:
    return int(isa.removeprefix("sm_").removesuffix("a"))


def typical_gpu(isa: str) -> GpuTarget:
    """A common card with `isa`, or a modest one if that is not in `GPU_ISAS`."""
    multiprocessors, shared_memory, l2 = _TYPICAL.get(capability_of(isa), _MODEST)
    return GpuTarget(isa, multiprocessors, shared_memory << 10, l2 << 20)
