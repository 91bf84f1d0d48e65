"""Which CPUs this process may use, and which of them share a core."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from convplan.codegen.targets import windows_cpus

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_LIBRARY = re.compile(r"/.*/lib[gi]?omp[^/\n]*$", re.MULTILINE)


def usable_cpus() -> set[int]:
    """The calling thread's CPUs. If OpenMP has bound that thread to one of its places, the CPUs of all its places."""
    if not hasattr(os, "sched_getaffinity"):
        return windows_cpus.affinity() or set(range(os.cpu_count() or 1))
    own = os.sched_getaffinity(0)
    for places in _openmp_places() if any(map(os.environ.get, _BINDING)) else ():
        if own in places:
            return own.union(*places)
    return own


def one_for_each_core(cpus: Collection[int], root: Path = Path("/")) -> list[int]:
    """The first of these CPUs on each physical core. Two threads of one core share its multipliers."""
    return sorted({_core_of(cpu, root): cpu for cpu in sorted(cpus, reverse=True)}.values())


def folder_of(cpu: int, root: Path) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


@contextlib.contextmanager
def on_all_usable_cpus() -> Iterator[None]:
    """A thread that is started in this context may run on every usable CPU, even if the caller is bound to one."""
    if not hasattr(os, "sched_getaffinity") or (own := os.sched_getaffinity(0)) == (usable := usable_cpus()):
        yield
        return
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, usable)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, own)


@functools.cache
def _core_of(cpu: int, root: Path) -> str:
    if mask := windows_cpus.core_of(cpu):
        return f"{mask:x}"
    try:
        return (folder_of(cpu, root) / "topology/thread_siblings").read_text()
    except OSError:
        return f"CPU {cpu}"


def _openmp_places() -> Iterator[list[set[int]]]:
    """The places of each OpenMP runtime that is loaded. Importing PyTorch loads one, which then binds the thread."""
    with contextlib.suppress(OSError, AttributeError):
        for path in dict.fromkeys(_OPENMP_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))):
            library, places = ctypes.CDLL(path), []
            for place in range(library.omp_get_num_places()):
                cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cpus)
                places.append(set(cpus))
            yield places
