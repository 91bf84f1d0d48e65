"""A compiled model as the driver reads it. Every number is a word of `words.py`, or the place of one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from convplan.codegen.ir.index import Index, Int
from convplan.codegen.standalone.words import Words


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
