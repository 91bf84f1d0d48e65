"""How many threads this process should use."""

from __future__ import annotations

import math
from pathlib import Path

from convplan.codegen.runtime import limits
from convplan.codegen.targets.topology import one_for_each_core, usable_cpus
from convplan.layouts.checks import whole_number

MAX_THREADS = 1024


def thread_count(threads: int | None) -> int:
    """A user's `threads` argument, checked."""
    return default_threads() if threads is None else whole_number(threads, "threads", 1, MAX_THREADS)


def default_threads() -> int:
    return min(usable_cores(), limits.from_environment(), limits.at_run_time)


def usable_cores() -> int:
    """The physical cores that this process may use: those of its affinity, capped by its control group's quota."""
    return min(len(one_for_each_core(usable_cpus())), cgroup_quota(), MAX_THREADS)


def cgroup_quota(root: Path = Path("/")) -> int:
    """The tightest CPU quota, in cores, of this process's control groups and their ancestors."""
    cores = MAX_THREADS
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for part in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / part
            version1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            words = (_read(folder / "cpu.max") or version1).split()
            if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
                quota, period = map(int, words)
                cores = min(cores, math.ceil(quota / period))
    return cores


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
