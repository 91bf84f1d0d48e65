"""The IR of the calls into the system's threads: POSIX's, or those of Windows."""

from __future__ import annotations

import signal
from abc import ABC, abstractmethod

from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.targets.cpu import CpuTarget

_SIGNAL_SET_BYTES = 256  # room for any platform's
_NO_TIME_LIMIT = -1  # Windows' INFINITE


class SystemThreads(ABC):
    # The names of functions. The first takes no argument, the next two a mutex, and the last a condition.
    give_way: str
    lock: str
    unlock: str
    wake: str

    @abstractmethod
    def initialise(self, mutex: LlvmValue, condition: LlvmValue) -> None: ...

    @abstractmethod
    def sleep(self, mutex: LlvmValue, condition: LlvmValue) -> None:
        """Let go of the mutex until the condition is woken."""

    @abstractmethod
    def start(self, function: LlvmValue, argument: LlvmValue, handle: LlvmValue) -> LlvmValue:
        """Start a thread, store its handle, and give whether the system allowed it."""


def system_threads(target: CpuTarget) -> SystemThreads:
    return _Windows() if target.is_windows else _Posix(target)


class _Posix(SystemThreads):
    give_way, lock, unlock, wake = "sched_yield", "pthread_mutex_lock", "pthread_mutex_unlock", "pthread_cond_signal"

    def __init__(self, target: CpuTarget) -> None:
        self._is_linux = "linux" in target.triple

    def initialise(self, mutex: LlvmValue, condition: LlvmValue) -> None:
        mutex.fn.call("pthread_mutex_init", "i32", 0, mutex, mutex.fn.null)
        mutex.fn.call("pthread_cond_init", "i32", 0, condition, mutex.fn.null)

    def sleep(self, mutex: LlvmValue, condition: LlvmValue) -> None:
        mutex.fn.call("pthread_cond_wait", "i32", 0, condition, mutex)

    def start(self, function: LlvmValue, argument: LlvmValue, handle: LlvmValue) -> LlvmValue:
        # A worker takes no signal but its own faults: the others are for the program's threads.
        fn, (set_mask, faults) = function.fn, self._signal_numbers()
        blocked, before = fn.stack(_SIGNAL_SET_BYTES), fn.stack(_SIGNAL_SET_BYTES)
        fn.call("sigfillset", "i32", 0, blocked)
        for fault in faults:
            fn.call("sigdelset", "i32", 0, blocked, fn.constant("i32", fault))
        fn.call("pthread_sigmask", "i32", 0, fn.constant("i32", set_mask), blocked, before)
        failure = fn.call("pthread_create", "i32", 0, handle, fn.null, function, argument)
        fn.call("pthread_sigmask", "i32", 0, fn.constant("i32", set_mask), before, fn.null)
        return failure.eq(0)

    def _signal_numbers(self) -> tuple[int, list[int]]:
        """SIG_SETMASK; and SIGILL, SIGBUS, SIGFPE and SIGSEGV. Only for Linux is code compiled on another system."""
        if self._is_linux:
            return 2, [4, 7, 8, 11]
        return signal.SIG_SETMASK, [signal.SIGILL, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV]


class _Windows(SystemThreads):
    give_way, lock, unlock = "SwitchToThread", "AcquireSRWLockExclusive", "ReleaseSRWLockExclusive"
    wake = "WakeConditionVariable"

    def initialise(self, mutex: LlvmValue, condition: LlvmValue) -> None:
        mutex.fn.call("InitializeSRWLock", "void", 0, mutex)
        mutex.fn.call("InitializeConditionVariable", "void", 0, condition)

    def sleep(self, mutex: LlvmValue, condition: LlvmValue) -> None:
        time_limit, flags = mutex.fn.constant("i32", _NO_TIME_LIMIT), mutex.fn.constant("i32", 0)
        mutex.fn.call("SleepConditionVariableSRW", "i32", 0, condition, mutex, time_limit, flags)

    def start(self, function: LlvmValue, argument: LlvmValue, handle: LlvmValue) -> LlvmValue:
        fn = function.fn
        usual_stack, flags = fn.constant("i64", 0), fn.constant("i32", 0)
        thread = fn.call("CreateThread", "i64", 0, fn.null, usual_stack, function, argument, flags, fn.null)
        handle.store(thread)
        return thread.ne(0)
