"""A `Program`, which a solver hands to an emitter: stages of independent work items, and when each stage runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from convplan.codegen.ir.access import Buffer, Range
from convplan.codegen.ir.index import Index, Int, index, product, unravel, variable
from convplan.codegen.ir.statements import Loop, Statement
from convplan.layouts.checks import MAX_EXTENT
from convplan.layouts.memo import cached_property

# What every stage is told at run time. The batch is not compiled in, so a new batch size can reuse code.
ITEM = variable("item", 2**56)
THREAD = variable("thread", 2**16)
FIRST_IMAGE = variable("first image", MAX_EXTENT)
IMAGES = variable("images", MAX_EXTENT + 1)
# As a parameter, the distance between two threads' copies of each private buffer. Otherwise that is the buffer's size.
THREAD_BYTES = variable("thread bytes", 2**44)

# When a stage runs: as memory is bound, at the start of a run, for each round of images, or at the end of a run.
When: TypeAlias = Literal["bind", "start", "round", "end"]


@dataclass(frozen=True)
class Stage:
    """Independent work items. Any thread may run any item; all are done before the next stage begins."""

    name: str
    items: Int
    body: Sequence[Statement]
    when: When = "round"
    is_early: bool = False  # it touches nothing that is written, so it need not wait for the stage or program before


def each_item(name: str, spans: Sequence[Range], body: Sequence[Statement], when: When = "round") -> Stage:
    """A stage with one work item for each point of `spans`."""
    counts = [span.count for span in spans]
    point = [Range(span.variable, index(1), digit) for span, digit in zip(spans, unravel(ITEM, counts), strict=True)]
    return Stage(name, product(counts), [Loop(point, body)], when)


@dataclass(frozen=True)
class Program:
    """Stages in order. The `round` stages see the batch `images_per_round` at a time, which bounds shared scratch."""

    stages: Sequence[Stage]
    images_per_round: int = MAX_EXTENT
    parameters: Sequence[Index] = ()  # variables whose values are given at run time

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """The buffers in the order of their first use, which is also the order of the kernel's arguments."""
        used: list[Buffer] = []
        for stage in self.stages:
            for statement in stage.body:
                used += [access.buffer for access in statement.accesses]
        return tuple(dict.fromkeys(used))

    @property
    def symbols(self) -> list[str]:
        """The name of each stage's function."""
        return [f"{stage.name}{number}" for number, stage in enumerate(self.stages)]

    def around(self, before: Sequence[Stage] = (), after: Sequence[Stage] = ()) -> Program:
        return replace(self, stages=[*before, *self.stages, *after])

    def in_rounds_of(self, images: int) -> Program:
        """This program with at most this many images in a round."""
        return replace(self, images_per_round=min(images, self.images_per_round))

    def schedule(self, batch: int, at_bind: bool = False) -> Iterator[tuple[int, int, int]]:
        """Yields (stage number, first image, images) for each step of one run."""
        if at_bind:
            phases = [("bind", 0, 0)]
        else:
            phases = [("start", 0, batch)]
            for first in range(0, batch, self.images_per_round):
                phases.append(("round", first, min(self.images_per_round, batch - first)))
            phases.append(("end", 0, batch))
        for when, first, images in phases:
            for number, stage in enumerate(self.stages):
                if stage.when == when:
                    yield number, first, images
