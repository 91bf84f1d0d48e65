"""The arguments of all of a pass's kernels as one table, so that a new size or address costs little on a CPU.

Resizing the steps one by one would take milliseconds, and leave so many objects that the garbage collector would stall
a call now and then.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.runtime.pool import Job
from convplan.codegen.runtime.workers import STEP_WORDS
from convplan.execution.cpu_pass import CpuCode
from convplan.memory.arrays import address
from convplan.network.running.image import PassImage


class StepTable:
    """Each argument is the sum of a base address, the offset of an operand from that, and an offset of its own."""

    def __init__(self, image: PassImage, codes: Sequence[CpuCode]) -> None:
        self.codes = codes
        self.starts: list[int] = []  # the first argument of each step
        self.scratch_sizes: set[int] = set()
        formulas: dict[int, int] = {}  # with the number of each
        bases: dict[str | None, int] = {None: 0}
        rows: list[tuple[int, ...]] = []
        for step, code in zip(image.steps, codes, strict=True):
            signature = code.signature()
            self.starts.append(len(rows))
            self.scratch_sizes.add(signature.scratch_size)
            for role, own_offset, _ in signature.slots:
                base, offset = step.operands.get(role or "", (None, 0))
                offsets = [formulas.setdefault(each, len(formulas)) for each in (offset, own_offset)]
                rows.append((bases.setdefault(base, len(bases)), *offsets))
        self.formulas, self.bases = list(formulas), [each for each in bases if each is not None]
        self.rows = np.array(rows, np.intp).reshape(-1, 3)


class TableJob:
    """A table at one size. It serves one caller at a time."""

    def __init__(self, table: StepTable, sizes: Sizes) -> None:
        self._table, codes = table, table.codes
        self._offsets = np.array(sizes.all_of(table.formulas), np.int64)[table.rows[:, 1:]].sum(axis=1)
        self._arguments = np.zeros_like(self._offsets)
        self._bases: list[int] = []
        first, words = address(self._arguments), list[int]()
        reports: list[object] = []
        for code, start in zip(codes, table.starts, strict=True):
            for step in code.steps_at(sizes, first + start * self._arguments.itemsize):
                words += step
                reports.append(code.report)
        steps = np.array(words, np.int64).reshape(-1, STEP_WORDS)
        self._job = Job(steps, max(each.useful_threads for each in codes), codes[0].flushes, reports)

    def run(self, bases: Mapping[str, int]) -> None:
        wanted = [0, *(bases[name] for name in self._table.bases)]
        if wanted != self._bases:
            self._bases = []  # so that an interruption leaves nothing half done
            np.add(np.array(wanted, np.int64)[self._table.rows[:, 0]], self._offsets, out=self._arguments)
            self._bases = wanted
        self._job.run()
