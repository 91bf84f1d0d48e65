"""Cuts a contraction into Winograd tiles.

Along each axis the layer is first made dense. A stride becomes phases of the wide tensor, which act as more of its
channels under a shorter filter. A dilation becomes interleaved tiles. A filter that is still too long is cut into
segments of three or four taps, which also act as more channels, and so share one output transform.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from convplan.codegen.ir.access import Access, Guard, Range, whole
from convplan.codegen.ir.index import (
    Index,
    Int,
    Term,
    Whole,
    assign,
    ceil_div,
    clamp,
    index,
    lookup,
    maximum,
    minimum,
    product,
    ravel,
    unravel,
)
from convplan.codegen.ir.sizes import smaller, typical, varies
from convplan.codegen.ir.statements import Matrix, Mixing
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Axis, Contraction
from convplan.solvers.common.blocking import describe_block
from convplan.solvers.common.windows import padded_position
from convplan.solvers.winograd.toom_cook import filtering, most_products, phase_by_phase

Side: TypeAlias = Literal["inputs", "outputs", "taps"]
Bounds: TypeAlias = "tuple[Int, Int]"  # the first position along an axis, and the one after the last
Digits: TypeAlias = tuple[Index, Index, Index]  # along one axis: the tile, the source phase and the result phase

# In float32 the relative L2 error is up to about 1.5e-7 times a tiling's amplification. This keeps it under 1e-5.
MAX_AMPLIFICATION = 48
_MAX_UNSLICED_POINTS = 12
_SEGMENT_TAPS = (3, 4)


class AxisTiling:
    """The tiles along one axis: their matrices, phases and positions."""

    def __init__(self, problem: Contraction, axis: Axis, size: int, may_be_local: bool = True) -> None:
        """`size` is the number of outputs of one tile, in one phase."""
        self.axis = axis
        self.size = size
        self.backward = problem.is_backward
        self.has_phases_as_points = size <= 2 and _can_have_phases_as_points(problem, axis)
        if self.has_phases_as_points:
            self.segments, self.taps, self.phases = 1, axis.taps, 1
            self.matrices = phase_by_phase(size, axis.taps, axis.stride)
        else:
            self.segments, self.taps = filter_segments(problem, axis)  # the segments of one phase, and the taps in each
            self.phases = axis.stride if self.backward else min(axis.stride, axis.taps)
            is_integer = not problem.total.is_float
            self.matrices = filtering(size, self.taps, is_integer, with_zero=may_be_local and axis.local and size == 2)
        self.source_phases = self.segments * (1 if self.backward else self.phases)
        self.result_phases = self.phases if self.backward else 1
        self.points = len(self.matrices.inputs)
        self.step = axis.stride if self.has_phases_as_points else 1  # output o meets tap t in input o * step + t
        # Whether an output is made from inputs outside its window too, which cancel only up to rounding.
        lacks_zero = size == 2 and self.points % 2 == 1 and not (may_be_local and axis.local)
        self.mixes_windows = lacks_zero or not keeps_windows_apart(problem, axis, size)
        if self.backward:  # outputs that lie wholly in the low padding are left out
            self._first = axis.pad // axis.stride
            outputs = (axis.wide - 1 + axis.pad) // axis.stride + 1 - self._first
        else:
            self._first = 0
            outputs = axis.narrow
        # A run of `size * dilation` outputs is covered by `dilation` interleaved tiles.
        whole_runs, rest = divmod(outputs, size * axis.dilation)
        self.count = whole_runs * axis.dilation + smaller(rest, axis.dilation)

    def plain(self, side: Side) -> int:
        """How many elements one side of a tile has."""
        return len(self.matrix(side)[0])

    def matrix(self, side: Side) -> Matrix:
        return {"inputs": self.matrices.inputs, "outputs": self.matrices.outputs, "taps": self.matrices.taps}[side]

    def position(
        self, side: Side, tile: Index, i: Index, source_phase: Index, result_phase: Index
    ) -> tuple[Index, int]:
        """Where element `i` of one side of a tile lies along its tensor's axis, and the size of that axis."""
        axis = self.axis
        if side == "taps":
            return self._tap(i, source_phase, result_phase), axis.taps
        if side == "inputs" and self.has_phases_as_points:
            return tile * self.size * axis.stride + i - axis.pad, axis.wide
        segment, phase = self._segment_and_phase(source_phase, result_phase)
        run, residue = divmod(tile, axis.dilation)
        if side == "inputs":
            i += 1 - (segment + 1) * self.taps if self.backward else segment * self.taps
        point = (run * self.size + i) * axis.dilation + residue + self._first
        narrow_side = "inputs" if self.backward else "outputs"
        if side == narrow_side:
            return point, axis.narrow
        return point * axis.stride + phase - axis.pad, axis.wide

    def clipped(self, side: Side, span: Range, digits: Digits, bounds: Bounds | None = None) -> Range:
        """The part of `span`, the elements of one side of a tile, that lies in the tensor or between `bounds`."""
        tile, source_phase, result_phase = digits
        first, size = self.position(side, tile, index(0), source_phase, result_phase)
        step = (self.position(side, tile, index(1), source_phase, result_phase)[0] - first).constant
        low, high = bounds or (0, size)
        if step < 0:  # mirror the axis
            first, step, low, high = -first, -step, 1 - index(high), 1 - index(low)
        start, stop = (clamp(ceil_div(index(bound) - first, step), 0, span.count) for bound in (low, high))
        return Range(span.variable, stop - start, start)

    @property
    def fewest_taps(self) -> int:
        """The fewest taps that the first source phase has in any result phase that has some."""
        if not self.backward:
            return self.taps
        return min(self.taps, max(self.axis.taps // self.axis.stride, 1))

    @cached_property
    def has_products(self) -> list[bool]:
        """A flag for each point, source phase and result phase. False if it sees only a short phase's zero fill."""
        found = []
        phases = list(itertools.product(range(self.source_phases), range(self.result_phases)))
        for row, (source, result) in itertools.product(self.matrices.taps, phases):
            found.append(any(self._tap(i, source, result) < self.axis.taps for i, weight in enumerate(row) if weight))
        return found

    def _tap(self, i: Whole, source_phase: Whole, result_phase: Whole) -> Whole:
        if self.has_phases_as_points:
            return i
        segment, phase = self._segment_and_phase(source_phase, result_phase)
        tap = segment * self.taps + (self.taps - 1 - i if self.backward else i)
        return tap * self.axis.stride + phase

    def _segment_and_phase(self, source_phase: Whole, result_phase: Whole) -> tuple[Whole, Whole]:
        if self.backward:
            return source_phase, result_phase
        return source_phase // self.phases, source_phase % self.phases


class Tiling:
    """The tiles along all axes for one choice of sizes, with the variables that the transforms run over."""

    def __init__(self, problem: Contraction, sizes: Sequence[int]) -> None:
        self.problem = problem
        self.sizes = tuple(sizes)
        self.axes = [AxisTiling(problem, axis, size) for axis, size in zip(problem.axes, sizes, strict=True)]
        # A local transform magnifies errors more. Where that is too much, a user's own plan gets the usual one.
        if any(axis.local for axis in problem.axes) and self.amplification > MAX_AMPLIFICATION:
            self.axes = [AxisTiling(problem, each.axis, each.size, may_be_local=False) for each in self.axes]
        self.points = math.prod(axis.points for axis in self.axes)
        self.source_phases = math.prod(axis.source_phases for axis in self.axes)  # with the segments
        self.result_phases = math.prod(axis.result_phases for axis in self.axes)
        self.phases = self.source_phases * self.result_phases
        self.per_image = math.prod(axis.count for axis in self.axes)
        self.divisor = math.prod(axis.matrices.divisor for axis in self.axes)
        self.point = whole("point", self.points)
        self.mixes_windows = any(axis.mixes_windows for axis in self.axes)

    @property
    def amplification(self) -> float:
        return math.prod(axis.matrices.amplification for axis in self.axes)

    @property
    def slices(self) -> int:
        """The number of parts of a filter that is transformed per item: in a large tile, one per point of axis 0."""
        return self.axes[0].points if self.points > _MAX_UNSLICED_POINTS else 1

    @cached_property
    def share_with_products(self) -> float:
        """The share of (point, phase) pairs that have products. fwd and bwd leave out the others."""
        return math.prod(sum(axis.has_products) / len(axis.has_products) for axis in self.axes)

    def has_products(self, source_phase: Index, result_phase: Index) -> Index:
        """1 if `point` has any products in this phase, and else 0."""
        points = unravel(self.point.variable, [axis.points for axis in self.axes])
        sources = unravel(source_phase, [axis.source_phases for axis in self.axes])
        results = unravel(result_phase, [axis.result_phases for axis in self.axes])
        found = index(1)
        for axis, *digits in zip(self.axes, points, sources, results, strict=True):
            place = ravel(digits, [axis.points, axis.source_phases, axis.result_phases])
            found = minimum(found, lookup(list(map(int, axis.has_products)), place))
        return found

    def __str__(self) -> str:
        taps = [axis.taps for axis in self.axes]
        return f"F({describe_block(self.sizes)}, {describe_block(taps)})"

    @property
    def gain(self) -> float:
        """The ratio of a direct plan's products to this tiling's, at the typical sizes."""
        direct = math.prod(typical(axis.narrow) * axis.taps for axis in self.problem.axes)
        gain = direct / (typical(self.per_image) * self.points * self.phases)
        return gain if self.problem.result == "filter" else gain / self.share_with_products

    def summary(self) -> str:
        phases = f" in {self.phases} phases or segments" if self.phases > 1 else ""
        error = f"{self.amplification:.0f} times the rounding error" if self.amplification else "exact"
        return f"{self}{phases}: {self.gain:.2f} times fewer products, and {error}"

    def elements(self, side: Side) -> list[Range]:
        """The ranges over the elements of one side of a tile, one for each axis."""
        return [mixing.inputs for mixing in self.mixings(side)]

    def input_at(self, outputs: Sequence[Int], taps: Sequence[Int]) -> dict[Term, Index]:
        """The substitution that gives the input of a tile that this output multiplies by this tap."""
        places = zip(self.axes, self.elements("inputs"), outputs, taps, strict=True)
        return assign((span.variable, index(output) * axis.step + tap) for axis, span, output, tap in places)

    def outputs_for_taps(self, tile: Index, phase: Index) -> list[Range]:
        """In a filter gradient, the outputs of a tile for which the current tap does not fall in padding."""
        found = []
        places = self.clipped("outputs", tile), self.clipped("inputs", tile, phase), self.elements("taps")
        for outputs, inputs, taps in zip(*places, strict=True):
            start = maximum(inputs.start - taps.variable, 0)
            stop = minimum(inputs.start + inputs.count - taps.variable, outputs.count)
            found.append(Range(outputs.variable, minimum(stop - start, outputs.count.high), start))
        return found

    def inputs_for_taps(self, tile: Index) -> list[Range]:
        """In a filter gradient, the inputs of a tile that the current tap multiplies by an output of any tile."""
        found = []
        places = self.axes, self.elements("inputs"), self.elements("taps"), self._digits(tile, 0, 0)[1]
        for axis, inputs, taps, digits in zip(*places, strict=True):
            shift = taps.variable * axis.axis.dilation
            found.append(axis.clipped("outputs", inputs, digits, (shift, shift + axis.axis.narrow)))
        return found

    def has_taps(self, result_phase: Index) -> Index:
        """1 if this phase of the result has any taps, and else 0."""
        phases = unravel(result_phase, [axis.result_phases for axis in self.axes])
        return product(clamp(axis.axis.taps - phase, 0, 1) for axis, phase in zip(self.axes, phases, strict=True))

    def clipped(
        self, side: Side, tile: Index, source_phase: Int = 0, result_phase: Int = 0, bounds: Sequence[Bounds] = ()
    ) -> list[Range]:
        """Along each axis, the elements of one side of a tile that lie in their tensor, or between `bounds`."""
        if side == "inputs" and self.problem.padding_mode != "zeros":
            return self.elements(side)
        _, digits = self._digits(tile, source_phase, result_phase)
        places = itertools.zip_longest(self.axes, self.elements(side), digits, bounds)
        return [axis.clipped(side, span, digit, limits) for axis, span, digit, limits in places]

    def mixings(self, side: Side, inverse: bool = False) -> list[Mixing]:
        """The matrices that transform one side of a tile to its points or, with `inverse`, back."""
        found = []
        for i, axis in enumerate(self.axes):
            matrix = axis.matrix(side)
            plain = whole(f"{side} {i}", axis.plain(side))
            points = whole(f"point {i}", axis.points)
            if inverse:
                transposed = tuple(zip(*matrix, strict=True))
                found.append(Mixing(transposed, points, plain))
            else:
                found.append(Mixing(matrix, plain, points))
        return found

    def by_axis(self, access: Access) -> Access:
        """Rewrite an access that uses the flat `point` to use the point along each axis."""
        spans = [mixing.outputs for mixing in self.mixings("inputs")]
        flat = ravel([span.variable for span in spans], [span.count for span in spans])
        return access.where(assign([(self.point.variable, flat)]))

    def positions(
        self, side: Side, tile: Index, source_phase: Int = 0, result_phase: Int = 0
    ) -> tuple[list[Index], list[Guard]]:
        """Where the elements of one side of a tile lie, and the guards that keep them inside their tensor.

        For activations the image comes first. `tile` counts through the images.
        """
        image, digits = self._digits(tile, source_phase, result_phase)
        guards = []
        for axis, span, (along, *phases) in zip(self.axes, self.elements(side), digits, strict=True):
            position, size = axis.position(side, along, span.variable, *phases)
            mode = self.problem.padding_mode if side == "inputs" else "zeros"
            guards.append(Guard(padded_position(position, size, mode), size))
        positions = [guard.position for guard in guards]
        if side != "taps":
            positions.insert(0, image)
        return positions, guards

    def plain(self, side: Side) -> int:
        """How many elements one side of a tile has."""
        return math.prod(axis.plain(side) for axis in self.axes)

    def work(self, side: Side) -> int:
        """Vectors written by the passes of one transform between a side and the points, in either direction."""
        shape = [axis.plain(side) for axis in self.axes]
        written = 0
        for i, axis in enumerate(self.axes):  # each pass turns one more axis into points
            shape[i] = axis.points
            if axis.points > 1:
                written += math.prod(shape)
        return written

    def is_local(self) -> bool:
        """Whether each result depends only on its own window, along the axes that are marked `local`."""
        local = [axis for axis in self.axes if axis.axis.local and self.problem.total.is_float]
        if not (local and self.mixes_windows):
            return True
        # One input can send a whole tile to the direct kernel, which rounds otherwise. In upd all taps share the tile.
        return self.problem.result != "filter" and all(axis.size == 1 and not axis.mixes_windows for axis in local)

    @cached_property
    def headroom(self) -> float:
        """A power of two that divides the inputs and multiplies the outputs, so that no finite input overflows.

        Tiles that mix windows need none, because a screen keeps huge values from them.
        """
        if self.mixes_windows or self.problem.trusts_data or not self.problem.total.is_float:
            return 1.0
        return 4 * 2.0 ** math.ceil(math.log2(self.growth("inputs")))  # a part of a sum may exceed the whole

    def _digits(self, tile: Index, source_phase: Int, result_phase: Int) -> tuple[Index, list[Digits]]:
        """The image of a tile, and its digits along each axis."""
        counts = [axis.count for axis in self.axes]
        if varies(self.per_image) and self.problem.batch == 1:  # this spares a division by a run-time size
            image, tiles = index(0), unravel(tile, counts)
        else:
            image, *tiles = unravel(tile, [(tile // self.per_image).high + 1, *counts])
        source_phases = unravel(index(source_phase), [axis.source_phases for axis in self.axes])
        result_phases = unravel(index(result_phase), [axis.result_phases for axis in self.axes])
        return image, list(zip(tiles, source_phases, result_phases, strict=True))

    def growth(self, side: Side) -> float:
        """The most that the transform of one side can multiply a magnitude by."""
        return math.prod(max(sum(map(abs, row)) for row in axis.matrix(side)) for axis in self.axes)


def filter_segments(problem: Contraction, axis: Axis) -> tuple[int, int]:
    """Returns (segments in one phase of the filter, taps in each). Zeros fill up the last segment."""
    taps = ceil_div(axis.taps, axis.stride)
    products = most_products(integer=not problem.total.is_float)
    if taps < products:
        return 1, taps

    def cost(length: int) -> tuple[bool, float]:
        reads_too_far = axis.local and taps % length > 0
        return reads_too_far, ceil_div(taps, length) / (products + 1 - length)

    length = min(_SEGMENT_TAPS, key=cost)
    return ceil_div(taps, length), length


def keeps_windows_apart(problem: Contraction, axis: Axis, size: int) -> bool:
    """Whether each output of a tile of `size` reads only its own window, given zero among the interpolation points."""
    if problem.result == "filter":
        return size == 1  # the taps are the results, and any larger tile mixes them
    if _can_have_phases_as_points(problem, axis):
        return size <= 2
    # Zeros fill up the phases that have fewer taps than the first, and would be multiplied by what lies beyond.
    segments, taps = filter_segments(problem, axis)
    return size <= 2 and not _has_short_phases(problem, axis) and segments * taps == ceil_div(axis.taps, axis.stride)


def _has_short_phases(problem: Contraction, axis: Axis) -> bool:
    return axis.taps % axis.stride > 0 and (problem.is_backward or axis.taps > axis.stride)


def _can_have_phases_as_points(problem: Contraction, axis: Axis) -> bool:
    """Whether each stride phase may get points of its own. That keeps short phases local, but takes more points."""
    is_forward = problem.result == "narrow" and problem.total.is_float
    has_room = axis.taps + axis.stride <= most_products(integer=False) and len(problem.axes) <= 3
    return axis.local and is_forward and has_room and _has_short_phases(problem, axis)
