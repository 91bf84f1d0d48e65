"""A compiled network as a value: machine code, a table of steps, and where each constant comes from.

It holds no planner, schedule or address, so it can be stored. Offsets may be formulas of the run-time sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from convplan.codegen.ir.sizes import SizeRange
from convplan.codegen.targets import Target
from convplan.execution.compiled_pass import CodeImage
from convplan.execution.encoding import decoded
from convplan.execution.zero_points import ZeroPoints
from convplan.memory.arrays import Array
from convplan.memory.sides import Side
from convplan.network.running.stream_image import StreamImage
from convplan.problem.roles import Role

CONSTANTS = ""  # the base address of the constants. No role can have this name


class StepReport(NamedTuple):
    """What `explain` and profiles say about a step. Running it needs none of this."""

    work: str  # such as "conv 3x3 64>128 at 56x56, relu"
    names: str  # the user's names for the nodes in it
    solver: str
    encoded_layers: bytes  # so that a warm start imports no descriptors
    traffic: int  # the bytes of its operands
    target: Target

    @property
    def layers(self) -> list[tuple[str, Any]]:
        """The pass and the descriptor of each layer in it."""
        return list(decoded(self.encoded_layers))


class StepImage(NamedTuple):
    code: CodeImage
    # For each role of the code: a base (a role of the network, "scratch" or CONSTANTS) and an offset in bytes.
    operands: Mapping[str, tuple[str, int]]
    report: StepReport
    runs_if: int = 1  # these two as in `NetworkStep`
    columns: str = ""


class Choice(NamedTuple):
    """A base address that is one of two, each a base and an offset."""

    takes_second: int  # a formula that is 0 or 1
    first: tuple[str, int]
    second: tuple[str, int]


class PassImage(NamedTuple):
    # The offsets in the arena, lowest first. Each is a formula of those before it, so evaluating or encoding them in
    # this order never recurses deeply.
    offsets: Sequence[int]
    arena_size: int  # the steps' own scratch begins here
    steps: Sequence[StepImage]
    choices: Mapping[str, Choice] = {}  # more bases, which only a stream has


class Derivation(NamedTuple):
    function: Callable[..., Array]
    operands: Sequence[ConstantSource]


# The number of one of the graph's constants, how to compute a filter from others, or the values themselves.
ConstantSource: TypeAlias = "int | Derivation | Array"


class Packing(NamedTuple):
    """The copy that puts a constant in its place if it lies as `source`, so that loading compiles nothing."""

    source: Side
    code: CodeImage


class ConstantImage(NamedTuple):
    source: ConstantSource
    offset: int
    side: Side  # the type and layout that its kernel reads
    packing: Packing | None = None


class Reach(NamedTuple):
    """The names of the outputs that depend on each trained input, and on each trained convolution."""

    of_inputs: dict[str, frozenset[str]]
    of_convolutions: set[frozenset[str]]


class NetworkImage(NamedTuple):
    passes: Mapping[str, PassImage]
    constants: Sequence[ConstantImage]
    constant_bytes: int
    roles: Mapping[str, Role]
    ranges: Sequence[SizeRange]
    zero_points: Mapping[str, Sequence[ZeroPoints]]  # those in inputs, for `bind` to check
    reach: Reach
    saved_layout: Sequence[tuple[int, str]]  # the offset and layout of each tensor that fwd saves for bwd
    target: Target
    threads: int
    explanation: str
    stream: StreamImage | None = None
