"""What the planner and the emitters know about a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from convplan.codegen.cpu.target import Target

OLDEST_CAPABILITY = 80
INSTALL = "run pip install 'convplan[cuda13]', or 'convplan[cuda12]' for a CUDA 12 driver"
# By compute capability: multiprocessors of a typical card, KiB of shared memory for one block, MiB of L2.
_TYPICAL = {80: (108, 163, 40), 86: (82, 99, 6), 89: (128, 99, 72), 90: (132, 227, 50), 100: (148, 227, 126)}
GPU_ISAS = tuple(f"sm_{capability}" for capability in _TYPICAL)


@dataclass(frozen=True)
class GpuTarget(Target):
    multiprocessors: int = 1

    @property
    def shared_memory(self) -> int:
        """The most bytes that one block may have."""
        return self.l1

    @property
    def busy_threads(self) -> int:
        """About as many as hide the latency of memory."""
        return 1024 * self.multiprocessors

    def __str__(self) -> str:
        return (
            f"{self.isa}, {self.multiprocessors} multiprocessors, "
            f"{self.shared_memory >> 10} KiB of shared memory, L2 {self.l2 >> 20} MiB"
        )


def gpu_target(capability: int, multiprocessors: int, shared_memory: int, l2: int) -> GpuTarget:
    return GpuTarget(f"sm_{capability}", "nvptx64", frozenset(), 16, 255, shared_memory, l2, 0, multiprocessors)


def typical_gpu(isa: str) -> GpuTarget:
    """A common card of one of `GPU_ISAS`."""
    capability = int(isa.removeprefix("sm_"))
    multiprocessors, shared_memory, l2 = _TYPICAL[capability]
    return gpu_target(capability, multiprocessors, shared_memory << 10, l2 << 20)
