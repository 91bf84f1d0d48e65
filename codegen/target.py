"""What the planner and the emitters know about a processor, and how the host's is found."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from convplan.layouts.errors import DescriptorError, UnsupportedError


@dataclass(frozen=True)
class Isa:
    vector_bytes: int
    registers: int
    needs: tuple[str, ...]
    may_use: tuple[str, ...] = ()


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
# Best first.
ISAS = {
    "avx512": Isa(64, 32, (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"), ("avx512vnni", "avx512bf16")),
    "avx2": Isa(32, 16, _AVX2, ("avxvnni",)),
    "neon": Isa(16, 32, ("neon",)),
    "generic": Isa(16, 16, ()),
}


@dataclass(frozen=True)
class Target:
    isa: str
    triple: str
    features: frozenset[str]
    vector_bytes: int
    registers: int
    l1: int = 32 << 10  # bytes of data cache, per core
    l2: int = 512 << 10
    l3: int = 8 << 20  # shared

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def pointer_registers(self) -> int:
        """How many addresses an inner loop can hold beside its counters."""
        return 10 if self.is_x86 else 20

    @property
    def converts_half(self) -> bool:
        return "f16c" in self.features or self.is_arm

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


def host_target(isa: str | None = None) -> Target:
    """This machine, held to `isa` or at its best."""
    targets = host_targets()
    if isa is None:
        return next(iter(targets.values()))
    if isa not in (*ISAS, "amx"):
        raise DescriptorError(f"isa={isa!r} is not an instruction set; this machine has {', '.join(targets)}")
    if isa not in targets:
        raise UnsupportedError(f"isa={isa!r} is not available here; use one of {', '.join(targets)}")
    return targets[isa]


@functools.cache
def host_targets() -> dict[str, Target]:
    """Every instruction set that this machine can run, best first."""
    triple = llvm.get_process_triple()
    try:
        present = {name for name, on in llvm.get_host_cpu_features().items() if on}
    except RuntimeError:
        present = set()
    if triple.startswith(("aarch64", "arm64")):
        present.add("neon")  # part of the architecture, and not every system lists it
    caches = _cache_sizes()
    return {
        name: Target(name, triple, frozenset({*i.needs, *i.may_use} & present), i.vector_bytes, i.registers, **caches)
        for name, i in ISAS.items()
        if present.issuperset(i.needs)
    }


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in ("1", "2", "3") and (kib := int(size.removesuffix("K"))) >= 8:
                sizes["l" + level] = kib << 10
        except (OSError, ValueError):
            continue
    return sizes
