"""Has a helper process put entries in the cache on disk, for a caller that will want them later and does not wait."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import subprocess
import tempfile
import threading

from convplan.codegen import cache, workshop


class _Background:
    """At most one helper runs. It ends when it has made all that was ordered before it began."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[workshop.Recipe] = []
        self._helper: subprocess.Popen[bytes] | None = None

    def order(self, recipe: workshop.Recipe) -> None:
        if cache.limit() and workshop.can_start_python():
            with self._lock:
                self._waiting.append(recipe)

    def attend(self) -> None:
        """Collect a helper that has ended, and start the next if anything is waiting."""
        with self._lock:
            if self._helper and self._helper.poll() is None:
                return
            self._helper, recipes, self._waiting = None, self._waiting, []
            if recipes:
                with contextlib.suppress(OSError), tempfile.TemporaryFile() as orders:
                    orders.writelines(map(pickle.dumps, recipes))
                    orders.seek(0)
                    self._helper = workshop.start_helper(orders, subprocess.DEVNULL)

    def stop(self) -> None:
        if helper := self._helper:
            helper.kill()
            helper.wait()


BACKGROUND = _Background()
atexit.register(BACKGROUND.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BACKGROUND.forget)  # the helper is the parent's
