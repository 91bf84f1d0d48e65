"""What a stream needs beside its network's image. Like that, it is a plain value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from convplan.codegen.ir.sizes import SizeRange, Sizes

LONGEST_CHUNK = 1 << 20  # of one native call
VAST = 1 << 58  # beyond any count or offset, and safe to add up in 64 bits

TIME = SizeRange("time", 0, 1 << 50, 1, 1)  # how much of the signal has come
# The sizes of one push: the time before it, the length of its chunk, and whether it ends the signal.
PAST = TIME._replace(name="past")
LENGTH = SizeRange("length", 0, LONGEST_CHUNK, 0, 1)
ENDS = SizeRange("ends", 0, 1, 0, 1)
COLUMNS = "columns"  # what every layer calls the size that counts its new columns, so that equal ones share a kernel


class Streaming(NamedTuple):
    """How a graph is to be streamed."""

    axis: str  # the name of the size that is time
    others: tuple[tuple[str, int], ...]  # the value of each other size
    chunk: int | None  # the length to plan for
    shortest: int  # signal
    names: tuple[tuple[str, str], ...]  # for messages: what the user calls each role


class Clock(NamedTuple):
    """How far a tensor has been computed along its axis of time, in columns. Both counts are formulas of `TIME`."""

    so_far: int  # while the signal goes on
    start: int  # the time of the first column. Before it the count is zero, whatever the formula gives
    total: int  # if the signal ends

    def count_at(self, sizes: Sizes) -> int:
        return sizes.of(self.so_far) if sizes.given[TIME.name] >= self.start else 0

    def times(self, factor: int) -> Clock:
        return Clock(self.so_far * factor, self.start, self.total * factor)


class StreamPort(NamedTuple):
    shape: tuple[int, ...]  # in one push, as formulas of its sizes
    axis: int | None  # of time. An input such as a speaker's embedding has none
    clock: Clock | None


class StreamImage(NamedTuple):
    inputs: Mapping[str, StreamPort]
    outputs: Mapping[str, StreamPort]
    definitions: Mapping[str, int]  # of the names in the clocks, as formulas of `TIME` and of earlier names
    sizes: Sequence[tuple[str, int]]  # those in the steps, as formulas of the push's sizes and of earlier ones
    multiple_of: int  # a whole signal's length
    margin: int  # a formula of `TIME`, which is negative if a signal that ends then is too short for some layer
    refusal: int  # a formula of the push's sizes, which is not zero if it breaks one of those two rules


def sizes_at(definitions: Mapping[str, int], time: int) -> Sizes:
    values = {TIME.name: time}
    sizes = Sizes(values)
    for name, formula in definitions.items():
        values[name] = sizes.of(formula)
    return sizes
