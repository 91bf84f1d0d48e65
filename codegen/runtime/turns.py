"""A step of a job whose every work item runs whole steps of other kernels in turn, on one thread."""

from __future__ import annotations

import copy
import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from convplan.codegen.runtime import workers
from convplan.codegen.runtime.pool import JobStep, turns_function


class Slot(NamedTuple):
    """An argument of a kernel: the address of `base`, if any, plus `offset`, plus `per_thread` times the thread."""

    base: str | None
    offset: int
    per_thread: int = 0


class Turn(NamedTuple):
    step: JobStep  # its `arguments` are ignored; `slots` replace them
    slots: Sequence[Slot]


def tables_of_turns(items: Sequence[Sequence[Turn]], bases: Sequence[str]) -> list[list[int]]:
    """The words of the three tables that are the first arguments of `turns`. The bases follow, after a zero."""
    numbers = {name: number for number, name in enumerate([None, *bases])}
    turns, slots = list[int](), list[int]()
    for step, own in (turn for item in items for turn in item):
        assert len(own) <= workers.MOST_SLOTS
        turns += [*step._replace(arguments=len(slots) // workers.SLOT_WORDS), len(own)]
        slots += [word for base, offset, per_thread in own for word in (numbers[base], offset, per_thread)]
    return [list(itertools.accumulate(map(len, items), initial=0)), turns, slots]


class Turns:
    """A list of turns for each work item. It has the `point` and `steps` of a `Call`, and runs as one does."""

    def __init__(self, items: Sequence[Sequence[Turn]], bases: Sequence[str]) -> None:
        self._tables = [np.array(table, np.int64) for table in tables_of_turns(items, bases)]
        self._bases, self._items = bases, len(items)
        self._arguments = (ctypes.c_int64 * (workers.TURNS_BASES + 1 + len(bases)))()
        self._arguments[: workers.TURNS_BASES] = [table.ctypes.data for table in self._tables]

    def twin(self) -> Turns:
        other = copy.copy(self)
        other._arguments = type(self._arguments)(*self._arguments)
        return other

    def slots(self) -> list[Slot]:
        """Its own arguments."""
        fixed = self._arguments[: workers.TURNS_BASES + 1]
        return [Slot(None, each) for each in fixed] + [Slot(name, 0) for name in self._bases]

    def point(self, addresses: Mapping[str, int]) -> None:
        self._arguments[workers.TURNS_BASES + 1 :] = [addresses[name] for name in self._bases]

    def steps(self, batch: int) -> list[JobStep]:
        return [JobStep(turns_function(), ctypes.addressof(self._arguments), self._items, 0, batch)]
