"""Lets the caller's own threads carry out a pass together."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from convplan.codegen.runtime.pool import Job
from convplan.layouts.errors import BindError

_PATIENCE_SECONDS = 60  # how long finished callers wait for one that has not arrived


@dataclass
class _Round:
    pass_name: str
    job: Job | None  # None once the pass is complete
    arrived: set[int] = field(default_factory=set)
    working: int = 0
    failure: str = ""


class CallerThreads:
    """Callers start work as they arrive, but none returns before all have: that keeps their calls in step."""

    def __init__(self, threads: int, layer_lock: threading.Lock) -> None:
        self._threads = threads
        self._layer_lock = layer_lock  # held while any caller works
        self._changed = threading.Condition(threading.Lock())
        self._round: _Round | None = None

    def execute(self, pass_name: str, thread: int, ready: Callable[[], Job]) -> None:
        with self._changed:
            current = self._join(pass_name, thread, ready)
            job = current.job
            if job:
                current.working += 1
        try:
            if job:
                job.work(thread)
        finally:
            self._leave(current, worked=job is not None)
        if current.failure:
            raise BindError(current.failure)

    def _join(self, pass_name: str, thread: int, ready: Callable[[], Job]) -> _Round:
        self._changed.wait_for(lambda: not (self._round and self._round.failure))
        if not self._round:
            self._layer_lock.acquire()
            try:
                job = ready()
                job.begin()
            except BaseException:
                self._layer_lock.release()
                raise
            self._round = _Round(pass_name, job)
        current = self._round
        if thread in current.arrived or pass_name != current.pass_name:
            current.failure = (
                f"thread={thread} asked for {pass_name!r} while threads {sorted(current.arrived)} ran "
                f"{current.pass_name}; each caller needs its own index, and all the same pass"
            )
            self._settle(current)
            raise BindError(current.failure)
        current.arrived.add(thread)
        return current

    def _leave(self, current: _Round, worked: bool) -> None:
        with self._changed:
            if worked:
                current.working -= 1
                if not current.working:
                    current.job = None
                    self._layer_lock.release()
            self._settle(current)
            try:
                self._changed.wait_for(lambda: self._round is not current, _PATIENCE_SECONDS)
            finally:
                if self._round is current and not current.failure:
                    current.failure = (
                        f"only threads {sorted(current.arrived)} called execute; with thread=, all {self._threads} "
                        "callers must run concurrently"
                    )
                    self._settle(current)

    def _settle(self, current: _Round) -> None:
        """End the round and wake its callers, if none is working and no more are expected."""
        expects_more = not current.failure and len(current.arrived) != self._threads
        if self._round is current and not current.working and not expects_more:
            self._round = None
            self._changed.notify_all()
