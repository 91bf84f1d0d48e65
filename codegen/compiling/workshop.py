"""Makes many entries of the cache at once, with the help of other processes.

Threads would not do: planning and emitting hold Python's lock, and llvmlite has one of its own. A helper is a new
interpreter that imports only convplan. So, unlike with `multiprocessing`, it never runs the user's script again, and a
daemon process may have one. Helpers only save time: whatever one fails to make is made when it is asked for.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Self, TypeAlias

from convplan.codegen.compiling import cache
from convplan.codegen.compiling.progress import show_progress

# It is pickled, and a helper works the key out again. One that has found another version's source gets another key.
Recipe: TypeAlias = Callable[[], cache.Entry]
_Job: TypeAlias = tuple[Recipe, Future[None]]

JOBS_PER_HELPER = 6  # fewer are done by the time that it has started
_MOST_HELPERS = 7
_QUIET_SECONDS = 1.0
_OBJECTS_PER_COLLECTION = 100_000  # in a helper, which makes many and frees nearly all without the collector
_START = "import sys; sys.path[:] = sys.argv[1:]; from convplan.codegen.compiling.workshop import serve; serve()"
_READY = b"convplan is ready\n"


class Workshop:
    """Inside this context, `cache.cached` finds what has been made here even if there is no cache on disk."""

    def __init__(self, processes: int) -> None:
        """`processes` is the most that work at once, this one included."""
        self._most_helpers = min(processes - 1, _MOST_HELPERS) if can_start_python() else 0
        self._helpers: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._waiting: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._ordered: list[Future[None]] = []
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
                self._exits.enter_context(process)  # which closes its pipes, and waits for it
            if self._has_shown_progress:
                show_progress("")

    def order(self, recipes: Iterable[Recipe]) -> None:
        """Have the helpers begin on those that are not in the cache."""
        for name, recipe in {cache.digest(recipe().key): recipe for recipe in recipes}.items():
            if (data := cache.stored(name)) is not None:
                self._made[name] = data
            else:
                self._ordered.append(Future())
                self._waiting.put((recipe, self._ordered[-1]))
        while len(self._helpers) < min(self._most_helpers, len(self._ordered) // JOBS_PER_HELPER):
            try:
                self._start_helper()
            except (OSError, RuntimeError):  # the system allows no more processes or threads
                self._most_helpers = 0

    def finish(self, activity: str) -> None:
        """Join in, until all that was ordered is done. A terminal is told of the `activity` if that takes long."""
        with contextlib.suppress(queue.Empty):
            while job := self._waiting.get_nowait():
                self._report(activity)
                recipe, done = job
                cache.cached(*recipe())
                done.set_result(None)
        for done in self._ordered:
            done.result()
        self._ordered.clear()

    def _report(self, activity: str) -> None:
        if time.monotonic() - self._start_time > _QUIET_SECONDS:
            self._has_shown_progress = True
            count = sum(done.done() for done in self._ordered)
            show_progress(f"convplan: {activity}, {count} of {len(self._ordered)} done")

    def _start_helper(self) -> None:
        process = start_helper(subprocess.PIPE, subprocess.PIPE)
        thread = threading.Thread(target=self._feed, args=[process], name="convplan helper", daemon=True)
        self._helpers.append((process, thread))
        thread.start()

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        """A helper takes no job until it is ready, so a slow start delays nothing."""
        assert process.stdin and process.stdout
        if hasattr(signal, "pthread_sigmask"):  # in some programs, writing to a helper that has died would be fatal
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        # The caller will meet an error again, if it was the job's own.
        with contextlib.suppress(Exception), process.stdin:
            is_ready = any(line.endswith(_READY) for line in process.stdout)
            while is_ready and (job := self._waiting.get()):
                recipe, done = job
                try:
                    process.stdin.write(pickle.dumps(recipe))
                    process.stdin.flush()
                    self._made.update([pickle.load(process.stdout)])
                finally:
                    done.set_result(None)


def start_helper(orders: IO[bytes] | int, replies: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", _START, *map(str, sys.path)],
        stdin=orders,
        stdout=replies,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # NumPy would start threads that it never needs
    )


def serve() -> None:
    """All that a helper does. It ends with its input, and so with its parent."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    replies.write(_READY)
    with cache.in_memory():
        while True:
            replies.flush()
            entry = pickle.load(sys.stdin.buffer)()
            pickle.dump((cache.digest(entry.key), cache.cached(*entry)), replies)


def can_start_python() -> bool:
    """In a frozen or embedding application, the executable is that application."""
    return not getattr(sys, "frozen", False) and Path(sys.executable or "").name.lower().startswith("python")
