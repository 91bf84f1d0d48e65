"""Fills the disk cache in a helper process, for a caller that wants the entries later and does not wait for them."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import subprocess
import tempfile
import threading

from convplan.codegen.compiling import cache, workshop


class _Background:
    """The queue of orders. A thread waits for the one running helper, and starts another if more was ordered."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[workshop.Recipe] = []
        self._helper: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None

    def order(self, recipe: workshop.Recipe) -> None:
        if cache.limit() and workshop.can_start_python():
            with self._lock, contextlib.suppress(RuntimeError):  # no thread can start
                self._waiting.append(recipe)
                if self._thread is None:
                    thread = threading.Thread(target=self._attend, name="convplan helper", daemon=True)
                    thread.start()
                    self._thread = thread

    def stop(self) -> None:
        with self._lock:
            self._waiting = []
            if self._helper:
                self._helper.kill()
                self._helper.wait()

    def _attend(self) -> None:
        while helper := self._next_helper():
            helper.wait()

    def _next_helper(self) -> subprocess.Popen[bytes] | None:
        with self._lock:
            self._helper, recipes, self._waiting = None, self._waiting, []
            if recipes:
                with contextlib.suppress(OSError), tempfile.TemporaryFile() as orders:
                    orders.writelines(pickle.dumps(functools.partial(workshop.made, each)) for each in recipes)
                    orders.seek(0)
                    self._helper = workshop.start_helper(orders, subprocess.DEVNULL)
            if self._helper is None:
                self._thread = None
            return self._helper


BACKGROUND = _Background()
atexit.register(BACKGROUND.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BACKGROUND.forget)  # the helper belongs to the parent
