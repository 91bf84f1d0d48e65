"""Jobs, and the threads that help to run them."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.compiling.cache import cached
from convplan.codegen.cpu import jit
from convplan.codegen.runtime import limits, mailboxes, workers
from convplan.codegen.runtime.tables import TabledRun
from convplan.codegen.targets.cpu import described_cpu, host_target
from convplan.codegen.targets.topology import on_all_usable_cpus


class JobStep(NamedTuple):
    function: int
    arguments: int
    items: int
    first_image: int
    images: int
    joins: int = 0  # if 1, it does not wait for the step before, and the next step waits for both


class _Guest(threading.local):
    openmp: tuple[object, object] | None = None  # GOMP_parallel and omp_get_thread_num
    stand_in: Callable[[Job], None] | None = None  # takes the place of `Job.run`, to time work items


# A thread that sets `openmp` has its jobs run by that runtime's team, whose idle threads spin and would fight the pool.
GUEST = _Guest()


class Job:
    """Steps to run on `threads` threads, one run at a time. The job's creator keeps its code and arguments alive."""

    def __init__(
        self,
        steps: Sequence[JobStep] | np.ndarray,
        threads: int,
        flush_subnormals: bool = False,
        reports: Sequence[object] = (),
    ) -> None:
        """`reports` say what each step is part of. Only a projection reads them."""
        self.threads = self._planned = threads
        self.reports = reports
        self._limit = limits.NO_LIMIT
        self._steps = np.array(steps, np.int64)
        self._counters = np.zeros((len(steps) * (threads + workers.SHARED_COUNTERS), workers.COUNTER_WORDS), np.int64)
        self._header = header = (ctypes.c_int64 * workers.JOB_WORDS)()
        header[workers.JOB_STEP_COUNT] = len(steps)
        header[workers.JOB_THREADS] = threads
        header[workers.JOB_STEPS] = self._steps.ctypes.data
        header[workers.JOB_COUNTERS] = self._counters.ctypes.data
        header[workers.JOB_COUNTER_COUNT] = len(self._counters)
        header[workers.JOB_FLUSHES] = workers.flush_bits(host_target()) if flush_subnormals else 0
        _POOL.grow(1)

    def run(self) -> None:
        """Run on the calling thread and the pool, or the calling thread's OpenMP team."""
        if self._limit != limits.at_run_time:
            self._limit = limits.at_run_time
            self._header[workers.JOB_THREADS] = self.threads = min(self._planned, self._limit)
        if GUEST.stand_in:
            GUEST.stand_in(self)
        elif self.threads > 1 and GUEST.openmp:
            _POOL.run_openmp(self._header, *GUEST.openmp)
        else:
            if _POOL.threads < self.threads:
                _POOL.grow(self.threads)
            _POOL.run(self._header, _POOL.first_box)

    @property
    def steps(self) -> list[JobStep]:
        return [JobStep(*words) for words in self._steps.tolist()]

    def begin(self) -> None:
        """Start a run that the caller's own threads carry out through `work`."""
        _POOL.begin(self._header)

    def work(self, thread: int) -> None:
        _POOL.work(self._header, ctypes.c_int64(thread))

    def native_entry(self) -> tuple[int, int]:
        """The addresses of the runtime's `enter` and of its first argument. Afterwards only `enter` may run the job."""
        self._calls = np.zeros(self.threads * workers.COUNTER_WORDS, np.int64)
        self._header[workers.JOB_CALLS] = self._calls.ctypes.data
        self.begin()
        return _POOL.enter_at, ctypes.addressof(self._header)


class TabledJob(Job):
    """A job whose steps native code lays out at the start of each run."""

    def __init__(self, run: TabledRun, threads: int, flush_subnormals: bool) -> None:
        super().__init__(np.zeros((run.steps, workers.STEP_WORDS), np.int64), threads, flush_subnormals)
        self._run = np.array(run, np.int64)
        self._header[workers.JOB_TABLED_RUN] = self._run.ctypes.data

    @property
    def had_steps(self) -> bool:
        """Whether the latest run had any. It had none if they did not fit."""
        return bool(self._header[workers.JOB_STEP_COUNT])


def turns_function() -> int:
    """The address of the runtime's `turns`."""
    _POOL.grow(1)
    return _POOL.turns_at


def runtime_code(triple: str) -> bytes:
    """The runtime's object code, for any processor of this system or of another under Linux."""
    target = described_cpu("generic", triple)
    key = "runtime", jit.COMPILER, target
    return cached(key, lambda: jit.object_code(str(workers.runtime_module(target)), target))


def use_runtime_code(code: bytes) -> None:
    """Take what `runtime_code` gave in another process, which spares this one starting the compiler."""
    _POOL.saved_code = code


class _Pool:
    """The workers of this process. They are started on demand and never stopped, so their memory is never freed."""

    def __init__(self) -> None:
        self._library: jit.Library | None = None
        self.saved_code = b""
        self.forget_workers()

    def forget_workers(self) -> None:
        self.threads = 0
        self.first_box = ctypes.c_void_p()
        self._lock = threading.Lock()
        self._boxes: list[Any] = [None]  # by thread. The first thread is the caller

    def grow(self, threads: int) -> None:
        with self._lock:
            if not self._library:
                self._load()
            self.threads = max(self.threads, 1)
            while self.threads < threads:
                self._start_worker(self.threads)
                self.threads += 1

    def _load(self) -> None:
        target = host_target("generic")
        entries = ["begin", "work", "enter", "run_openmp", "turns", "run", "start_worker"]
        library = jit.Library(self.saved_code or runtime_code(target.triple), target, entries)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # workers run this code until the process ends
        functions = {name: ctypes.CFUNCTYPE(None)(address) for name, address in library.addresses.items()}
        self.begin = functions["begin"]
        self.work = functions["work"]
        self.enter_at = library.addresses["enter"]
        self.turns_at = library.addresses["turns"]
        self.run_openmp = functions["run_openmp"]
        self.run, self._start = functions["run"], functions["start_worker"]
        self._library = library

    def _start_worker(self, thread: int) -> None:
        box = (ctypes.c_int64 * mailboxes.BOX_WORDS)()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))  # the worker reads it until the process ends
        with on_all_usable_cpus():
            self._start(box, ctypes.c_int64(thread), self._boxes[thread // 2])
        if thread == 1:
            self.first_box.value = ctypes.addressof(box)
        else:
            self._boxes[thread - 1][mailboxes.BOX_NEXT] = ctypes.addressof(box)
        self._boxes[thread:] = [box]


_POOL = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.forget_workers)
