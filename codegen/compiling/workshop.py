"""Makes many entries of the cache at once, with the help of other processes.

Threads would not do: planning and emitting hold Python's lock, and llvmlite has one of its own. A helper is a new
interpreter that imports only convplan. So, unlike with `multiprocessing`, it never runs the user's script again, and a
daemon process may have one. Helpers only save time: whatever one fails to make is made when it is asked for.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Self, TypeAlias, TypeVar

from convplan.codegen.compiling import cache
from convplan.codegen.compiling.progress import show_progress

T = TypeVar("T")
# A recipe is pickled, and the helper computes its key again. So a helper that imports another version gets another key.
Recipe: TypeAlias = Callable[[], cache.Entry]
_Job: TypeAlias = tuple[Recipe, Future[None]]

JOBS_PER_HELPER = 6  # with fewer jobs, this process finishes them before a helper has started
_MOST_HELPERS = 7
_QUIET_SECONDS = 1.0
_OBJECTS_PER_COLLECTION = 100_000  # a helper makes many objects, and frees nearly all without the collector
_START = "import sys; sys.path[:] = sys.argv[2:]; from convplan.codegen.compiling.workshop import serve; serve()"
_READY = b"convplan is ready\n"


class Workshop:
    """A pool of helper processes. Inside its context, `cache.cached` finds what they made even with no disk cache."""

    def __init__(self, processes: int, modules: Sequence[str] = ()) -> None:
        """`processes` is the most that work at once, this one included. A helper imports `modules` as it starts."""
        self._modules = modules
        self._most_helpers = min(processes - 1, _MOST_HELPERS) if can_start_python() else 0
        self._helpers: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._waiting: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._ordered: dict[str, Future[None]] = {}  # by the digests of their keys
        self._start_time = time.monotonic()
        self._has_shown_progress = False
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._made = self._exits.enter_context(cache.in_memory())
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exits:
            for process, _ in self._helpers:
                process.kill()
                self._waiting.put(None)
            for process, thread in self._helpers:
                if thread.ident:
                    thread.join()
                self._exits.enter_context(process)  # leaving it closes the pipes, and waits for the process
            if self._has_shown_progress:
                show_progress("")

    def order(self, recipes: Iterable[Recipe]) -> None:
        """Start the helpers on the recipes that are not in the cache."""
        for name, recipe in {cache.digest(recipe().key): recipe for recipe in recipes}.items():
            if (data := cache.stored(name)) is not None:
                self._made[name] = data
            elif name not in self._ordered:
                self._ordered[name] = Future()
                self._waiting.put((recipe, self._ordered[name]))
        self.expect(len(self._ordered))

    def expect(self, jobs: int) -> None:
        """Start the helpers that so many jobs need. Called well before `order`, it has them ready in time."""
        while len(self._helpers) < min(self._most_helpers, jobs // JOBS_PER_HELPER):
            try:
                self._start_helper()
            except (OSError, RuntimeError):  # the system allows no more processes or threads
                self._most_helpers = 0

    def finish(self, activity: str) -> None:
        """Work on the orders too, until all are done. If that takes long, a terminal shows progress on `activity`."""
        with contextlib.suppress(queue.Empty):
            while job := self._waiting.get_nowait():
                self._report(activity)
                recipe, done = job
                cache.cached(*recipe())
                done.set_result(None)
        for done in self._ordered.values():
            done.result()
        self._ordered.clear()

    def _report(self, activity: str) -> None:
        if time.monotonic() - self._start_time > _QUIET_SECONDS:
            self._has_shown_progress = True
            count = sum(done.done() for done in self._ordered.values())
            show_progress(f"convplan: {activity}, {count} of {len(self._ordered)} done")

    def _start_helper(self) -> None:
        process = start_helper(subprocess.PIPE, subprocess.PIPE, self._modules)
        thread = threading.Thread(target=self._feed, args=[process], name="convplan helper", daemon=True)
        self._helpers.append((process, thread))
        thread.start()

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        """Pass jobs to one helper. It gets none until it is ready, so a slow start delays nothing."""
        assert process.stdin
        # If the job itself failed, the caller meets the same error when it asks for the entry.
        with contextlib.suppress(Exception), process.stdin:
            is_ready = _greet(process)
            while is_ready and (job := self._waiting.get()):
                recipe, done = job
                try:
                    self._made.update([_ask(process, functools.partial(made, recipe))])
                finally:
                    done.set_result(None)


class Helper:
    """A process for one long call. It starts now, and imports `modules` while the caller gets the call ready."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if can_start_python():
            with contextlib.suppress(OSError):  # the system allows no more processes
                self._process = start_helper(subprocess.PIPE, subprocess.PIPE, modules)
        self._end = weakref.finalize(self, _end, self._process, os.getpid())

    def result_of(self, call: Callable[[], T]) -> T | None:
        """None if the call or the helper fails. Use this once, from a thread that was made for it."""
        try:
            return _ask(self._process, call) if self._process and _greet(self._process) else None
        except Exception:
            return None
        finally:
            self._end()


def _end(process: subprocess.Popen[bytes] | None, parent: int) -> None:
    if process and parent == os.getpid():
        with contextlib.suppress(OSError), process:
            process.kill()


def _greet(process: subprocess.Popen[bytes]) -> bool:
    """Wait until a helper is ready, and say whether it is. This thread may then write to it."""
    assert process.stdout
    if hasattr(signal, "pthread_sigmask"):  # in some programs, writing to a helper that has died would be fatal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    return any(line.endswith(_READY) for line in process.stdout)


def _ask(process: subprocess.Popen[bytes], call: Callable[[], T]) -> T:
    assert process.stdin and process.stdout
    pickle.dump(call, process.stdin)
    process.stdin.flush()
    reply: T = pickle.load(process.stdout)
    return reply


def start_helper(orders: IO[bytes] | int, replies: int, modules: Sequence[str] = ()) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", _START, " ".join(modules), *map(str, sys.path)],
        stdin=orders,
        stdout=replies,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # NumPy would start threads that it never needs
    )


def serve() -> None:
    """A helper's main loop, which replies to pickled calls. It ends when its input closes, as when its parent exits."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    for module in sys.argv[1].split():
        importlib.import_module(module)
    replies.write(_READY)
    with cache.in_memory():
        while True:
            replies.flush()
            pickle.dump(pickle.load(sys.stdin.buffer)(), replies)


def made(recipe: Recipe) -> tuple[str, bytes]:
    """The digest of a recipe's key, and its entry."""
    entry = recipe()
    return cache.digest(entry.key), cache.cached(*entry)


def can_start_python() -> bool:
    """Whether `sys.executable` is Python. In a frozen or embedding application it is that application."""
    return not getattr(sys, "frozen", False) and Path(sys.executable or "").name.lower().startswith("python")
