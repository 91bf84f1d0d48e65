"""A program's tables, loaded into this process. This does in Python what a C object's driver does when it opens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from convplan.codegen.cpu.kernel import Kernel
from convplan.codegen.runtime.pool import TabledJob, turns_function
from convplan.codegen.runtime.tables import JobRow, TabledRun
from convplan.codegen.runtime.words import OPERATION_WORDS
from convplan.layouts.elements import UINT8
from convplan.memory.arrays import address, allocate
from convplan.native.program import NativeProgram
from convplan.native.tables import TableWriter


class LoadedProgram:
    """It runs the program's fwd. Any number of threads may do so at once, each in a lane of its own."""

    def __init__(self, program: NativeProgram) -> None:
        writer = TableWriter(program)
        self.tables, self.flushes = writer.tables, program.flushes
        words = self.tables.for_runs.words
        self._kernels = {image.code: Kernel(image.code, image.target) for image, _ in writer.functions.values()}
        functions = {name: self._kernels[image.code].functions[at] for name, (image, at) in writer.functions.items()}
        functions["turns"] = turns_function()
        self._memory = (
            np.frombuffer(program.constants, UINT8.dtype),
            allocate((self.tables.prepared_bytes,), UINT8.dtype, zeroed=False),
        )
        self.operations = np.array(words.operations, np.int64)
        self.words = np.array([functions[each] if isinstance(each, str) else each for each in words.initial], np.int64)
        for base, memory in zip((self.tables.bases.weights, self.tables.bases.prepared), self._memory, strict=True):
            self.words[words.place(base)] = address(memory)
        for job in self.tables.preparations:
            _Lane(self, job).run()
        # The words that take the sizes, and then the address of each tensor.
        self._given = np.array([*range(len(program.sizes)), *map(words.place, writer.addresses.values())])
        self._lanes: list[_Lane] = []

    def run(self, given: Sequence[int]) -> None:
        """`given` has the sizes and then the tensors' addresses, which are trusted. On a `MemoryError` nothing ran."""
        try:
            lane = self._lanes.pop()
        except IndexError:
            lane = _Lane(self, self.tables.passes["run"])
        lane.words[self._given] = given
        lane.run()
        self._lanes.append(lane)


class _Lane:
    """The words, the scratch and the steps of one caller. They grow to the most that a run has needed."""

    def __init__(self, program: LoadedProgram, job: int) -> None:
        self._tables, self._operations, self._flushes = program.tables, program.operations, program.flushes
        self._place, self.words = job, program.words.copy()
        self.words[self._tables.for_runs.words.place(self._tables.bases.words)] = address(self.words)
        self._make_room(0, self._needs.steps)

    def run(self) -> None:
        self._job.run()
        if not self._job.had_steps:
            self._make_room(self._needs.scratch_bytes, self._needs.steps)
            self._job.run()

    @property
    def _needs(self) -> Any:
        """The job's row, as the latest run evaluated it."""
        return JobRow._make(self.words[self._place :][: len(JobRow._fields)].tolist())

    def _make_room(self, scratch_bytes: int, steps: int) -> None:
        """Twice what is needed, so that chunks that grow slowly seldom allocate. Untouched pages cost nothing."""
        for_runs, operations = self._tables.for_runs, self._operations
        self._scratch = allocate((2 * scratch_bytes,), UINT8.dtype, zeroed=False)
        self.words[for_runs.words.place(self._tables.bases.scratch)] = address(self._scratch)
        counted = address(operations), len(operations) // OPERATION_WORDS
        run = TabledRun(
            address(self.words), *counted, self._place, for_runs.disagreement, self._scratch.size, 2 * steps
        )
        self._job = TabledJob(run, self._needs.threads, self._flushes)
