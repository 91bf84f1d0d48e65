"""Writes a program's steps as tables.

The kernels are bound as they are in Python, by `CpuPass` and `CpuBands`. Here the addresses that they get are formulas.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from convplan.codegen.cpu.kernel import KernelOutline
from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import Index, Int, ceil_div, index, maximum, minimum, round_up
from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.sizes import Sizes, ranges_in
from convplan.codegen.runtime.tables import Bases, GroupRow, JobRow, SizedWords, SizeRow, StageRow, Tables
from convplan.codegen.runtime.turns import tables_of_turns
from convplan.codegen.runtime.words import WORD_BYTES, Words
from convplan.execution.cpu_bands import BandsImage, CpuBands
from convplan.execution.cpu_pass import CpuPass, KernelImage, Linker
from convplan.native.program import NativePass, NativeProgram, NativeStep, NativeTensor, function_ending
from convplan.network.running.image import CONSTANTS

Addresses = Mapping[str, Index]  # by role, and of "scratch"


class _Scheduled(NamedTuple):
    stage: Stage
    function: Index
    joins: bool


class TableWriter(Linker):
    """Once it is made, `tables` are complete, and `objects` has the kernels' code by the prefixes of their names."""

    def __init__(self, program: NativeProgram) -> None:
        self.objects: dict[str, bytes] = {}
        self.functions: dict[str, tuple[KernelImage, int]] = {}  # the kernel and the stage of each name in the words
        self._kernels: dict[bytes, KernelOutline] = {}
        self._program, self._prepared_bytes = program, 0
        for_runs, for_shapes = _sized_words(program), _sized_words(program)
        self._words = words = for_runs.words
        self._own = Bases(*(words.given() for _ in Bases._fields))
        self._turns = words.given("turns")
        self.addresses = {each: words.given() for each in program.tensors}
        self._bases = {tensor.role: address for tensor, address in self.addresses.items() if tensor.role}
        self._bases |= {CONSTANTS: self._own.weights, "scratch": self._own.scratch}
        self._preparing: dict[int, list[GroupRow]] = {}  # by the threads that may share it
        self._most_scratch = index(0)
        passes = {function_ending(name): self._pass(each) for name, each in program.passes.items()}
        self.tables = Tables(
            sizes=[SizeRow(each.least, each.most, each.multiple_of) for each in program.sizes],
            for_runs=for_runs,
            bases=self._own,
            passes=passes,
            preparations=[
                self._job(groups, threads, self._most_scratch) for threads, groups in self._preparing.items()
            ],
            prepared_bytes=self._prepared_bytes,
            for_shapes=for_shapes,
            shapes=[for_shapes.words.row([each.bytes, len(each.shape), *each.shape]) for each in program.tensors],
            threads=program.threads,
            flushes=program.flushes,
        )

    def kernel(self, image: KernelImage) -> KernelOutline:
        if image.code not in self._kernels:
            found = self._kernels[image.code] = KernelOutline(image.code)
            prefix = f"kernel{len(self.objects)}."
            self.objects[prefix] = found.object_code
            self.functions |= {prefix + symbol: (image, number) for number, symbol in enumerate(found.outline.symbols)}
            found.functions = [self._words.given(prefix + symbol) for symbol in found.outline.symbols]
        return self._kernels[image.code]

    def memory(self, size: int) -> Index:
        start = round_up(self._prepared_bytes, CACHE_LINE)
        self._prepared_bytes = start + size
        return self._own.prepared + start

    def _pass(self, whole: NativePass) -> int:
        for offset in whole.offsets:  # in this order, no formula is followed deeply
            self._words.place(offset)
        for name, (takes_second, *both) in whole.choices.items():
            first, second = (self._bases[base] + offset for base, offset in both)
            self._bases[name] = self._words.named(first + self._words.named(second - first) * takes_second)
        groups, threads, most = [], 1, index(0)
        for step in whole.steps:
            code = (CpuBands if isinstance(step.code, BandsImage) else CpuPass)(step.code, self._program.flushes, self)
            addresses = self._addresses_of(step)
            if isinstance(code, CpuBands):
                groups.append(self._bands(code, addresses, step))
                most = self._larger(most, code.scratch_size)
            else:
                groups += self._kernel_groups(code, addresses, step)
                most = self._larger(most, step.outside(code.signature().scratch_size))
            threads = max(threads, code.useful_threads)
        scratch = most + whole.arena_size
        self._most_scratch = self._larger(self._most_scratch, scratch)
        return self._job(groups, threads, scratch, whole.inputs, whole.outputs)

    def _larger(self, first: Index, second: Int) -> Index:
        """The result is a word of its own, so that a long chain of these stays a short formula."""
        return self._words.named(maximum(first, second))

    def _addresses_of(self, step: NativeStep) -> Addresses:
        return {role: self._bases[base] + offset for role, (base, offset) in step.operands.items()}

    def _kernel_groups(self, code: CpuPass, addresses: Addresses, step: NativeStep) -> list[GroupRow]:
        arguments = self._arguments(code, addresses, step)
        self._prepare(code, arguments, step)
        batch = step.outside(code.image.batch)
        per_round = code.kernel.outline.images_per_round
        rounds = ceil_div(batch, per_round)
        in_rounds = rounds, minimum(batch, per_round), batch - maximum(rounds - 1, 0) * per_round
        groups = []
        for when, stages in itertools.groupby(_stages_of(code), key=lambda each: each.stage.when):
            counts = in_rounds if when == "round" else (1, batch, batch)
            groups.append(self._group(code, arguments, step, stages, *counts))
        return groups

    def _prepare(self, code: CpuPass, arguments: Index, step: NativeStep) -> None:
        if stages := _stages_of(code, at_bind=True):
            group = self._group(code, arguments, step._replace(runs_if=1), stages, 1, 0, 0)
            self._preparing.setdefault(code.most_threads, []).append(group)

    def _group(
        self,
        code: CpuPass,
        arguments: Index,
        step: NativeStep,
        stages: Iterable[_Scheduled],
        rounds: Int,
        images: Int,
        last: Int,
    ) -> GroupRow:
        """Stages that run together in each round, on this many `images`, or on `last` in the last round.

        A stage that does not run stays, with no items, so that the stages that join it still wait for those before it.
        """

        def items(stage: Stage, in_round: Int) -> Index:
            count = step.outside(code.in_sizes(stage.items, in_round))
            return count if step.runs_if == 1 else self._words.named(count) * step.runs_if

        rows = [
            StageRow(function, arguments, items(stage, images), items(stage, last), int(joins))
            for stage, function, joins in stages
        ]
        return GroupRow(rounds, images, last, self._rows(rows), len(rows))

    def _arguments(self, code: CpuPass, addresses: Addresses, step: NativeStep) -> Index:
        slots = code.signature().slots
        return self._table([addresses.get(base or "", 0) + step.outside(offset) for base, offset, _ in slots])

    def _bands(self, code: CpuBands, addresses: Addresses, step: NativeStep) -> GroupRow:
        for kernel, operands in code.operands.items():
            own = {role: addresses[name] for role, (name, _) in operands.items() if name in addresses}
            self._prepare(kernel, self._arguments(kernel, {**own, "scratch": addresses["scratch"]}, step), step)
        turns = code.turns
        tables = [self._table(each) for each in tables_of_turns(turns, code.bases)]
        arguments = self._table([*tables, 0, *(addresses[name] for name in code.bases)])
        stage = StageRow(self._turns, arguments, len(turns), len(turns), int(code.joins))
        return GroupRow(1, 1, 1, self._rows([stage]), 1)

    def _job(
        self,
        groups: Sequence[GroupRow],
        threads: int,
        scratch: Index,
        inputs: Sequence[NativeTensor] = (),
        outputs: Sequence[NativeTensor] = (),
    ) -> int:
        words = self._words
        steps = sum((index(each.rounds) * each.stages for each in groups), index(0))
        first_input, first_output = (
            words.row([words.place(self.addresses[x]) for x in side]) for side in (inputs, outputs)
        )
        counts = len(groups), steps, threads, round_up(scratch, 2 * CACHE_LINE)
        return words.row(JobRow(self._rows(groups), *counts, first_input, len(inputs), first_output, len(outputs)))

    def _rows(self, rows: Iterable[Sequence[Any]]) -> int:
        return self._words.row([value for row in rows for value in row])

    def _table(self, values: Sequence[Int]) -> Index:
        """The address of words with these values."""
        return self._own.words + WORD_BYTES * self._words.row(values)


def _stages_of(code: CpuPass, at_bind: bool = False) -> list[_Scheduled]:
    """The stages that a run in Python would have for one image, in the same order and with the same joins."""
    outline = code.kernel.outline
    numbers = [number for number, _, _ in outline.schedule(1, at_bind)]
    found = [_Scheduled(outline.stages[n], code.kernel.functions[n], outline.stages[n].is_early) for n in numbers]
    if not at_bind and (place := code.joining_step(each.joins for each in found)) is not None:
        found[place] = found[place]._replace(joins=True)
    return found


def _sized_words(program: NativeProgram) -> SizedWords:
    """Until a caller gives any, the sizes are their least, at which the constants are prepared."""
    words, sizes = Words(), program.sizes
    ranges = ranges_in(tuple(each.formula for each in sizes))
    least = Sizes({each.name: each.least for each in ranges})
    given = [words.given(least.of(each.formula)) for each in sizes]
    formulas = [each.formula for each in sizes]
    words.sizes = {each.name: given[formulas.index(each.size)] for each in ranges}
    gaps = [value - formula for value, formula in zip(given, formulas, strict=True)]
    if program.stream:
        for name, formula in program.stream.sizes:
            words.sizes[name] = words.named(formula)
        gaps.append(index(program.stream.refusal))
    return SizedWords(words, words.place(sum((maximum(gap, -gap) for gap in gaps), index(0))))
