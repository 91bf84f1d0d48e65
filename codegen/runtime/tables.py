"""A compiled model as tables, from which native code makes the steps of each run.

Every number is a word of `words.py`, or the place of one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convplan.codegen.cpu.builder import LlvmFunction, LlvmValue
from convplan.codegen.ir.index import Index, Int
from convplan.codegen.runtime.words import WORD_BYTES, Words


class StageRow(NamedTuple):
    function: Int
    arguments: Int  # their address
    items: Int
    items_in_last_round: Int
    joins: Int = 0  # as in `JobStep`, in the first round


class GroupRow(NamedTuple):
    """Stages that run together for each round of images, as `Program.schedule` has them."""

    rounds: Int
    images: Int  # in a round
    images_in_last_round: Int
    first_stage: Int  # the place of its `StageRow`s
    stages: Int


class JobRow(NamedTuple):
    """A pass, or the work on constants that comes before any."""

    first_group: Int  # the place of its `GroupRow`s
    groups: Int
    steps: Int
    threads: Int  # that are worth waking
    scratch_bytes: Int  # a multiple of 128
    first_input: Int  # the place of a list of places: of the words that take the inputs' addresses
    inputs: Int
    first_output: Int
    outputs: Int


class SizeRow(NamedTuple):
    least: int
    most: int
    multiple_of: int


class SizedWords(NamedTuple):
    """Words whose first ones are the sizes that the caller gives."""

    words: Words
    disagreement: int  # the place of a word that is not zero if a size differs from its formula of the others


class Bases(NamedTuple):
    """The words that hold the addresses of the driver's own memory."""

    words: Index
    weights: Index
    prepared: Index
    scratch: Index


class Tables(NamedTuple):
    sizes: Sequence[SizeRow]
    for_runs: SizedWords
    bases: Bases
    passes: Mapping[str, int]  # for the ending of each function's name: the place of its `JobRow`
    preparations: Sequence[int]
    prepared_bytes: int
    for_shapes: SizedWords
    shapes: Sequence[int]  # for each tensor, the place of its bytes, its rank and its sizes
    threads: int
    flushes: bool


class TabledRun(NamedTuple):
    """How a job in this process finds its steps anew in each run. It has none if they would not fit."""

    words: int  # their address
    operations: int  # likewise
    operation_count: int
    job: int  # the place of its `JobRow`
    disagreement: int  # as in `SizedWords`
    scratch_bytes: int  # that there is room for
    steps: int  # likewise


def emit_lay_out(run_at: LlvmValue, step_count: LlvmValue, steps: LlvmValue) -> None:
    """Evaluate the words of a `TabledRun`. Store the job's steps, and their number."""
    fn, run = run_at.fn, read_row(TabledRun, run_at)
    words, operations = (run_at.at(position, "i64").load("ptr") for position in (0, 1))
    fn.call("evaluate", "void", 0, words, operations, run.operation_count)
    job, agrees = read_row(JobRow, words.at(run.job, "i64")), words.at(run.disagreement, "i64").load("i64").eq(0)
    fits = agrees & (job.scratch_bytes <= run.scratch_bytes) & (job.steps <= run.steps)
    step_count.store(fits.select(job.steps, 0))
    with fn.when(fits):
        fn.call("write_steps", "void", 0, words, run.job, steps)


def emit_write_steps(fn: LlvmFunction) -> None:
    """write_steps(words, the place of a `JobRow`, steps): write out the job's steps, from words that are evaluated."""
    words, place, steps = fn.arguments
    job, cursor = read_row(JobRow, words.at(place, "i64")), fn.stack(WORD_BYTES)
    cursor.store(steps)
    with fn.loop(job.groups) as groups:
        group = read_row(GroupRow, words.at(job.first_group + groups.index * len(GroupRow._fields), "i64"))
        with fn.loop(group.rounds) as rounds, fn.loop(group.stages) as stages:
            stage = read_row(StageRow, words.at(group.first_stage + stages.index * len(StageRow._fields), "i64"))
            is_last, step = (rounds.index + 1).eq(group.rounds), cursor.load("ptr")
            items = is_last.select(stage.items_in_last_round, stage.items)
            images = is_last.select(group.images_in_last_round, group.images)
            first_image, joins = rounds.index * group.images, rounds.index.eq(0).select(stage.joins, 0)
            fields = [stage.function, stage.arguments, items, first_image, images, joins]
            for position, value in enumerate(fields):
                step.at(position, "i64").store(value)
            cursor.store(step.at(len(fields), "i64"))


def read_row(kind: Any, start: LlvmValue) -> Any:
    """A row whose fields are loaded from memory."""
    return kind._make(start.at(position, "i64").load("i64") for position in range(len(kind._fields)))
