"""What the planner and the emitters know about a processor, and how the host's is found."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from convplan.codegen.targets import system
from convplan.layouts.errors import DescriptorError, UnsupportedError, shown
from convplan.layouts.stored import stored


@dataclass(frozen=True)
class Isa:
    vector_bytes: int
    registers: int
    needs: tuple[str, ...]
    may_use: tuple[str, ...] = ()


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_DOTS = ("avx512vnni", "avx512bf16")
# Best first.
ISAS = {
    "amx": Isa(64, 32, (*_AVX512, *_AVX512_DOTS, "amx-tile", "amx-bf16", "amx-int8")),
    "avx512": Isa(64, 32, _AVX512, _AVX512_DOTS),
    "avx2": Isa(32, 16, _AVX2, ("avxvnni",)),
    "neon": Isa(16, 32, ("neon",), ("dotprod", "i8mm", "bf16")),
    "generic": Isa(16, 16, ()),
}
# What every general-purpose CPU of an architecture has. Without these, LLVM calls helpers even for plain arithmetic.
_BASELINES = {
    "x86_64": ("sse2",),
    "aarch64": ("neon",),
    "arm64": ("neon",),
    "riscv64": ("m", "a", "f", "d"),
    "loongarch64": ("f", "d"),
}
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# The triple, optional features and KiB of L1, L2 and L3 of a common CPU with each instruction set.
_TYPICAL = {
    "amx": (_X86, (), (48, 2048, 60 << 10)),
    "avx512": (_X86, _AVX512_DOTS, (32, 1024, 32 << 10)),
    "avx2": (_X86, (), (32, 512, 32 << 10)),
    "neon": (_ARM, ("dotprod", "i8mm", "bf16"), (64, 1024, 32 << 10)),
    "generic": (_X86, (), (32, 512, 8 << 10)),
}


@stored("describe_target CPU")
@dataclass(frozen=True)
class CpuTarget:
    isa: str
    triple: str
    features: frozenset[str]
    vector_bytes: int
    registers: int
    l1: int = 32 << 10  # bytes of data cache, per core
    l2: int = 512 << 10
    l3: int = 8 << 20  # shared
    fma_ports: int = 2  # multiply-adds that a core starts in a cycle
    load_ports: int = 2  # loads that it starts in a cycle
    l3_bytes_per_cycle: float = 22  # for each core, while all are busy
    memory_bytes_per_cycle: float = 4
    total_l3_bytes_per_cycle: float = 512  # for all cores together, as on a server's socket
    total_memory_bytes_per_cycle: float = 64
    gigahertz: float = 3  # only turns estimates into seconds
    datapath_bytes: int = 64  # a wider vector takes several cycles in each unit
    has_slow_l2: bool = False  # L2 cannot keep a register tile fed
    has_fast_l3: bool = False  # even a depthwise layer hardly waits for L3
    has_few_fill_buffers: bool = False  # streaming stores and bursts of prefetches hold up its loads
    shares_ports: bool = False  # scalar instructions and branches take turns with the multiply-adds
    fitted: tuple[tuple[str, float], ...] = ()  # the cost model's factors, where they are not the built-in ones
    numbers_from: str = "built in"  # where the fitted numbers came from, for `explain`

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def vector_cycles(self) -> int:
        """The cycles for which an instruction on a whole vector occupies its unit."""
        return max(self.vector_bytes // self.datapath_bytes, 1)

    @property
    def pointer_registers(self) -> int:
        """How many addresses an inner loop can hold beside its counters."""
        return 10 if self.is_x86 else 20

    @property
    def converts_half(self) -> bool:
        return "f16c" in self.features or self.is_arm

    @property
    def speeds(self) -> str:
        """The clock, ports and bandwidths, as text for `explain`."""
        return (
            f"{self.gigahertz:.2g} GHz; in a cycle {self.fma_ports} multiply-adds, {self.load_ports} loads, "
            f"{self.l3_bytes_per_cycle:.3g} bytes from L3 and {self.memory_bytes_per_cycle:.2g} from memory"
        )

    def has_register(self, size: int) -> bool:
        """Whether `size` bytes are exactly one vector register."""
        if size == 16:
            return self.is_x86 or "neon" in self.features
        return {32: "avx", 64: "avx512f"}.get(size) in self.features

    def __str__(self) -> str:
        return (
            f"{self.isa}, {self.registers} registers of {self.vector_bytes} bytes, "
            f"L1 {self.l1 >> 10} KiB, L2 {self.l2 >> 10} KiB, L3 {self.l3 >> 10} KiB"
        )


def described_cpu(isa: str, triple: str, optional: Iterable[str] = (), **sizes: Any) -> CpuTarget:
    """A CPU that has `isa`, and uses those of the `optional` features that go with it."""
    spec = ISAS[isa]
    features = {*_baseline(triple), *spec.needs, *set(spec.may_use).intersection(optional)}
    return CpuTarget(isa, triple, frozenset(features), spec.vector_bytes, spec.registers, **sizes)


def typical_cpu(isa: str) -> CpuTarget:
    """A common CPU with this instruction set, to plan and compile for. This machine may be unable to run its code."""
    if not isinstance(isa, str) or isa not in ISAS:
        raise DescriptorError(f"isa={shown(isa)} is not an instruction set; use one of {', '.join(ISAS)}")
    triple, optional, (l1, l2, l3) = _TYPICAL[isa]
    return described_cpu(isa, triple, optional, l1=l1 << 10, l2=l2 << 10, l3=l3 << 10)


def host_target(isa: str | None = None) -> CpuTarget:
    """This machine's target for `isa`, or for its best instruction set."""
    targets = host_targets()
    if isa is None:
        return next(iter(targets.values()))
    if not isinstance(isa, str) or isa not in ISAS:
        raise DescriptorError(f"isa={shown(isa)} is not an instruction set; this machine has {', '.join(targets)}")
    if isa not in targets:
        raise UnsupportedError(f"isa={shown(isa)} is not available here; use one of {', '.join(targets)}")
    return targets[isa]


@functools.cache
def host_targets() -> dict[str, CpuTarget]:
    """Every instruction set that this machine can run, best first."""
    if sys.maxsize < 2**32:
        raise UnsupportedError("this is a 32-bit Python; convplan's kernels need a 64-bit one")
    triple = system.triple()
    if "windows" in triple and not triple.startswith("x86_64"):
        # For Arm, LLVM emits offsets that reach only 4 GB whatever the code model, and aborts on a large frame.
        raise UnsupportedError("convplan cannot load Arm code on Windows; use an x86-64 Python, which Windows emulates")
    sizes = {**system.cache_sizes(), **system.quirks()}
    present = {*_baseline(triple), *system.feature_flags(arm="neon" in _baseline(triple))}
    targets = {}
    for isa, spec in ISAS.items():
        if present.issuperset(spec.needs):
            target = described_cpu(isa, triple, present, **sizes)
            if isa != "amx" or _tiles_work(target):
                targets[isa] = target
    return targets


def _tiles_work(target: CpuTarget) -> bool:
    from convplan.codegen.cpu.known_answers import gives_known_answers  # the emitters import this module

    if not system.permit_tiles():
        return False
    passed = gives_known_answers(target)
    if not passed:
        warnings.warn("convplan's AMX kernels failed their known-answer test, so it will not use AMX", stacklevel=1)
    return passed


def _baseline(triple: str) -> tuple[str, ...]:
    return _BASELINES.get(triple.partition("-")[0], ())
