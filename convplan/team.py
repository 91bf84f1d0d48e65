"""Lets the caller's own threads carry out a pass together."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

from convplan.codegen.cpu.pool import Job
from convplan.layouts.errors import BindError


@dataclass
class _Round:
    number: int
    pass_name: str
    job: Job
    inside: int = 0


class Team:
    """The n-th call with each index belongs to round n.

    Callers take work from each other, so a round never waits for one that has not arrived: a latecomer finds it over.
    """

    def __init__(self, threads: int, layer_lock: threading.Lock) -> None:
        self._layer_lock = layer_lock  # held from a round's first arrival to its last departure
        self._changed = threading.Condition(threading.Lock())
        self._calls, self._finished = [0] * threads, 0
        self._active: set[int] = set()
        self._round: _Round | None = None

    def execute(self, pass_name: str, thread: int, ready: Callable[[], Job]) -> None:
        current = self._join(pass_name, thread, ready)
        if current is None:
            return
        try:
            current.job.work(thread)
        finally:
            with self._changed:
                self._active.discard(thread)
                self._finished = current.number + 1
                current.inside -= 1
                if not current.inside:
                    self._round = None
                    self._layer_lock.release()
                    self._changed.notify_all()

    def _join(self, pass_name: str, thread: int, ready: Callable[[], Job]) -> _Round | None:
        with self._changed:
            number = self._calls[thread]
            self._changed.wait_for(lambda: not self._round or self._round.number >= number)
            if thread in self._active or number != self._calls[thread]:
                raise BindError(f"thread={thread} is already executing this layer; give each caller its own index")
            if number < self._finished:
                self._calls[thread] += 1
                return None
            if not self._round:
                self._layer_lock.acquire()
                try:
                    job = ready()
                    job.begin()
                except BaseException:
                    self._layer_lock.release()
                    raise
                self._round = _Round(number, pass_name, job)
            if self._round.pass_name != pass_name:
                raise BindError(
                    f"thread={thread} asks for {pass_name} while others run {self._round.pass_name}; "
                    "all must call the same passes in the same order"
                )
            self._calls[thread] += 1
            self._active.add(thread)
            self._round.inside += 1
            return self._round
