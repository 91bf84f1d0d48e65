"""What the operating system offers, and what it says about the processor."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from convplan.codegen.compiling.headroom import require_headroom
from convplan.codegen.targets import topology, windows_cpus


class _ArmFlag(NamedTuple):
    linux: tuple[int, int]  # an entry of the auxiliary vector, and a bit in it
    macos: str


# LLVM does not detect these features on Arm.
ARM_FLAGS = {
    "dotprod": _ArmFlag((16, 20), "hw.optional.arm.FEAT_DotProd"),
    "i8mm": _ArmFlag((26, 13), "hw.optional.arm.FEAT_I8MM"),
    "bf16": _ArmFlag((26, 14), "hw.optional.arm.FEAT_BF16"),
}
_SKYLAKE = {"has_slow_l2": True, "has_few_fill_buffers": True, "shares_ports": True}
# Ports are as the vendors' optimisation guides give them. All processors that are not named have two of each kind.
_WIDE_ARM = {"fma_ports": 4, "load_ports": 3}
_ZEN = {"has_fast_l3": True}
_QUIRKS: Mapping[str, Mapping[str, Any]] = {
    **dict.fromkeys(("znver2", "znver3", "znver5"), _ZEN),
    "znver4": {**_ZEN, "datapath_bytes": 32},
    **dict.fromkeys(("skylake-avx512", "cascadelake", "cooperlake"), _SKYLAKE),
    **dict.fromkeys(("neoverse-v1", "neoverse-v2", "apple-m1", "apple-m2", "apple-m3", "apple-m4"), _WIDE_ARM),
    "neoverse-n2": {"load_ports": 3},
}
# Linux's system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
TILE_REQUEST = 158, 0x1023, 18
_SMALLEST_CACHE, _LARGEST_CACHE = 8 << 10, 4 << 30  # virtual machines report all sorts of sizes


@functools.cache
def c_function(name: str) -> Any:
    """A function of a POSIX system's C library, or None."""
    return None if sys.platform == "win32" else getattr(ctypes.CDLL(None), name, None)


def triple() -> str:
    require_headroom("start the compiler")
    return str(llvm.get_process_triple())


def feature_flags(arm: bool) -> set[str]:
    """The features that the processor has and the system has enabled, by LLVM's names."""
    try:
        flags = {name for name, on in llvm.get_host_cpu_features().items() if on}
    except RuntimeError:
        flags = set()
    if arm:
        flags |= {name for name, flag in ARM_FLAGS.items() if _is_set(flag)}
    return flags


def quirks() -> Mapping[str, Any]:
    """The target's fields that no feature flag gives. They follow the CPU's name: a wrong one only misleads costs."""
    return _QUIRKS.get(cpu_name(), {})


def cpu_name() -> str:
    """LLVM's name for this family of processors, such as "znver4"."""
    return str(llvm.get_host_cpu_name())


def permit_tiles() -> bool:
    """Ask Linux to let every thread of this process use AMX. Until it agrees, a tile instruction is illegal."""
    words = map(ctypes.c_long, TILE_REQUEST)
    return sys.platform == "linux" and not c_function("syscall")(*words)


def cache_sizes(root: Path = Path("/"), cpus: Collection[int] | None = None) -> dict[str, int]:
    """Bytes of `l1`, `l2` and `l3`, as far as they are known, for these CPUs or the usable ones.

    Cores that share an L2 each get their part of it. Where cores differ the smallest counts, since any may get an item.
    """
    cores = topology.one_for_each_core(topology.usable_cpus() if cpus is None else cpus, root)
    found = list(_macos_caches())
    for core in cores:
        found += [*_linux_caches(topology.folder_of(core, root)), *_windows_caches(core)]
    believed = [(level, size) for level, size in found if level <= 3 and _SMALLEST_CACHE <= size <= _LARGEST_CACHE]
    sizes = {f"l{level}": size for level, size in sorted(believed, reverse=True)}
    if "l2" in sizes:
        sizes.setdefault("l3", 4 * sizes["l2"])
    return sizes


def _is_set(flag: _ArmFlag) -> bool:
    if getauxval := c_function("getauxval"):
        entry, bit = flag.linux
        return bool(getauxval(ctypes.c_ulong(entry)) >> bit & 1)
    return bool(_sysctl(flag.macos))


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    if read := c_function("sysctlbyname"):
        read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _macos_caches() -> Iterator[tuple[int, int]]:
    for level, name in enumerate(("l1dcachesize", "l2cachesize", "l3cachesize"), 1):
        sharers = _sysctl("hw.perflevel0.cpusperl2") if level == 2 else 1  # level 0 is the fastest kind of core
        yield level, _own_part(_sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}"), sharers)


def _windows_caches(cpu: int) -> Iterator[tuple[int, int]]:
    for level, size, cores in windows_cpus.data_caches(cpu):
        yield level, _own_part(size, cores if level == 2 else 1)


def _linux_caches(cpu: Path) -> Iterator[tuple[int, int]]:
    for cache in cpu.glob("cache/index*"):
        try:
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            cores = 1
            if level == "2":
                cores = _cpus(cache / "shared_cpu_map") // _cpus(cpu / "topology/thread_siblings")
            if kind != "Instruction":
                yield int(level), _own_part(int(size.removesuffix("K")) << 10, cores)
        except (OSError, ValueError):
            continue


def _own_part(size: int, cores: int) -> int:
    """A core's part of a shared cache. No real core gets under 256 KiB, but a VM may say that all cores share one."""
    return max(size // max(cores, 1), min(size, 256 << 10))


def _cpus(mask: Path) -> int:
    """How many CPUs a file with a hexadecimal mask names. At least one."""
    if not mask.exists():
        return 1
    bits = int(mask.read_text().replace(",", ""), 16)
    return max(bits.bit_count(), 1)
