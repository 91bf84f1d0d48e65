"""What the companions' solvers share: their knobs, and how those are proposed and estimated."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.program import IMAGES, Program, Stage
from convplan.codegen.ir.sizes import bounds, may_be, smaller, typical
from convplan.codegen.ir.views import View
from convplan.codegen.maths.postops import POST_OPS
from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import CpuTarget
from convplan.codegen.targets.gpu import GpuTarget, lanes_for
from convplan.layouts.checks import MAX_EXTENT
from convplan.layouts.layout import default_block
from convplan.problem.companions.base import CompanionPass
from convplan.solvers.base import Solver
from convplan.solvers.companions.space import CHANNEL, IMAGE, Space
from convplan.solvers.companions.tensors import ACTIVATIONS, Tensors, activations, with_joined_pixels
from convplan.solvers.cost.cpu import Costs
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.gpu.rates import INSTRUCTIONS_PER_CYCLE, rates_of
from convplan.solvers.knobs import require_choice, require_count

_MOST_PARTS, _MOST_GPU_PARTS = 1024, 16384
_LEAST_PART = 32  # the fewest terms of a sum that are worth a part
_ITEM_VECTORS = 1024  # enough to hide the cost of taking an item
_ITEMS_PER_THREAD = 8  # so that the threads end together
_LEAST_BAND = 32  # vectors in a row in memory
_ROUND_SUMS = 1 << 18  # bounds scratch where each image has sums of its own
_LIGHT_INSTRUCTIONS, _HEAVY_INSTRUCTIONS = 2, 30  # the instructions of a post-op


@dataclass(frozen=True)
class CompanionKnobs:
    lanes: str
    item_vectors: int
    parts: int
    fused: bool
    prefetch: bool
    streams: bool
    threads: int


class CompanionSolver(Solver[CompanionKnobs]):
    """The base of the solvers for pooling, norms and the rest. A subclass records its `stages` as routines."""

    problem_type = CompanionPass
    problem: CompanionPass
    knob_type = CompanionKnobs
    lane_choices: ClassVar[tuple[str, ...]] = ("channels", "pixels")
    sum_knobs: tuple[str, ...] = ("lanes", "parts")
    joins_pixels = False  # set if results do not depend on where a pixel lies, so that spatial axes may be merged

    def __init__(self, problem: CompanionPass, target: Target, threads: int) -> None:
        super().__init__(problem, target, threads)
        self.descriptor: Any = problem.descriptor
        self.is_forward = problem.passes == ("fwd",)
        self.views = self.arranged(activations(problem))
        # The work is cut up as this tensor lies in memory.
        self.leader = next(self.views[role] for role in self._leaders if role in self.views)
        self.on_gpu = isinstance(target, GpuTarget)
        self.has_private_scratch = not self.on_gpu
        self.batch = self.leader.axes[IMAGE].size

    @abstractmethod
    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]: ...

    def arranged(self, views: dict[str, View]) -> dict[str, View]:
        """The activations, with their axes as this solver walks them."""
        return with_joined_pixels(views) if self.joins_pixels else views

    @property
    def summed(self) -> Collection[int]:
        """The axes over which this pass makes `Sums`, if any."""
        return ()

    @property
    def can_fuse(self) -> bool:
        """Whether a work item can use its sums itself, while its data is in cache."""
        return False

    @property
    def instructions(self) -> float:
        """The rough number of instructions for each vector."""
        post_ops = getattr(self.descriptor, "post_ops", ())
        return 8 + sum(_LIGHT_INSTRUCTIONS if POST_OPS[name].light else _HEAVY_INSTRUCTIONS for name, *_ in post_ops)

    def block(self, space: Space, knobs: CompanionKnobs) -> list[int]:
        """The steps of a work item by axis, in the stage with fewest items. `parts` then divides the summed axes."""
        sizes = space.block_of(knobs.item_vectors)
        return [space.steps[axis] if axis in self.summed else size for axis, size in enumerate(sizes)]

    def most_parts(self, fused: bool) -> int:
        if not self.summed:
            return 1
        return _MOST_GPU_PARTS if self.on_gpu else _MOST_PARTS

    def cached_vectors(self, space: Space, knobs: CompanionKnobs) -> int:
        """How many vectors of each tensor a fused item reads before it comes back to the first."""
        return math.prod(self.block(space, knobs))

    def candidates(self) -> Iterator[CompanionKnobs]:
        for lanes in self._lanes_to_try():
            space = self._space(lanes)
            if isinstance(self.target, GpuTarget):
                threads, items, item_vectors = 1, self.target.busy_threads, 1
                prefetch = streams = False
            else:
                costs = Costs(self.target, self.threads)
                threads = costs.useful_threads(self._arithmetic(space) + costs.fetch(self._bytes, self._bytes))
                items = 1 if threads == 1 else _ITEMS_PER_THREAD * threads
                item_vectors = min(ceil_div(math.prod(space.steps), items), _ITEM_VECTORS)
                prefetch = self._bytes > self.target.l2 * threads
                streams = self._bytes > self.target.l3 and not self.target.has_few_fill_buffers
            runs = ceil_div(math.prod(space.steps[axis] for axis in self.summed), _LEAST_PART)
            for fused in (False, True) if self.can_fuse and isinstance(self.target, CpuTarget) else (False,):
                knobs = CompanionKnobs(lanes, item_vectors, 1, fused, prefetch, streams, threads)
                parts = ceil_div(items, space.blocks(self.block(space, knobs)))
                yield replace(knobs, parts=min(parts, runs, self.most_parts(fused)))

    def check(self, knobs: CompanionKnobs) -> None:
        require_choice("lanes", knobs.lanes, self.lane_choices)
        require_count("item_vectors", knobs.item_vectors, MAX_EXTENT)
        require_choice("fused", knobs.fused, (False, True) if self.can_fuse else (False,))
        require_count("parts", knobs.parts, self.most_parts(knobs.fused))
        require_choice("prefetch", knobs.prefetch, (False, True))
        require_choice("streams", knobs.streams, (False, True))

    def estimate(self, knobs: CompanionKnobs) -> Estimate:
        space = self._space(knobs.lanes)
        items = space.blocks(self.block(space, knobs)) * knobs.parts * ceil_div(max(self.batch, 1), space.steps[IMAGE])
        scattered = sum(view.elements for view in self.views.values() if _is_scattered(view, space))
        if isinstance(self.target, GpuTarget):
            traffic = (self._bytes + 32 * scattered) / rates_of(self.target).memory
            blocks = ceil_div(items, 256)
            return Estimate(self._arithmetic(space), 0, traffic, blocks, self.target.multiprocessors)
        costs = Costs(self.target, knobs.threads)
        copying, traffic = costs.copy(scattered, space.width, "scattered"), costs.fetch(self._bytes, self._bytes)
        if self.can_fuse:  # such a pass reads its operands twice
            between = self._bytes * self.cached_vectors(space, knobs) / math.prod(space.steps)
            traffic *= 1 + 0.5 * (costs.overflow(between) if knobs.fused else 1)
            copying += 0 if knobs.fused else 2 * costs.barrier(knobs.threads)
        return costs.estimate(self._arithmetic(space), copying, traffic, items, knobs.threads)

    def lower(self, knobs: CompanionKnobs) -> Program:
        tensors = Tensors(self.problem, self.views, knobs.prefetch, knobs.streams)
        space = self._space(knobs.lanes)
        if not self.summed and self.has_private_scratch:
            bands = ceil_div(knobs.threads, max(typical(self.batch), 1))
            has_long_bands = typical(math.prod(space.steps[CHANNEL + 1 :])) >= bands * _LEAST_BAND
            space = replace(space, bands=bands if has_long_bands else 1)
        return Program(self.stages(space, tensors, knobs), bounds(space.steps[IMAGE])[1])

    def reasons(self, knobs: CompanionKnobs) -> list[str]:
        space = self._space(knobs.lanes)
        lines = [f"vectors: {space.width} {knobs.lanes} at a time, in {self.problem.working.name}"]
        if scattered := [role for role, view in self.views.items() if _is_scattered(view, space)]:
            lines.append(f"layouts: the lanes of {', '.join(scattered)} lie apart, and are moved one by one")
        if self.summed:
            where = "used at once by the item that made them" if knobs.fused else "made in a stage of their own"
            lines.append(f"sums: in {knobs.parts} part{'s' * (knobs.parts > 1)}, {where}")
        return lines

    def _lanes_to_try(self) -> Sequence[str]:
        """Reproducible sums need a choice that follows from the layout alone, whichever axis holds the batch."""
        if not self.problem.reproducible:
            return self.lane_choices
        return [min(self.lane_choices, key=lambda lanes: _is_scattered(self.leader, self._space(lanes)))]

    @property
    def _leaders(self) -> tuple[str, ...]:
        return ("output",) if self.is_forward else ("grad_input", "input")

    @property
    def _bytes(self) -> int:
        return sum(view.bytes for role, view in self.problem.views.items() if role in ACTIVATIONS)

    @property
    def _images_per_round(self) -> int:
        if not self.summed or IMAGE in self.summed:
            return MAX_EXTENT
        kept = [placement.size for axis, placement in enumerate(self.leader.axes) if axis not in (IMAGE, *self.summed)]
        return max(_ROUND_SUMS // typical(math.prod(kept)), 1)

    def _arithmetic(self, space: Space) -> float:
        """The cycles of arithmetic in the whole pass."""
        instructions = self.instructions * math.prod(space.steps[CHANNEL:]) * self.batch
        if isinstance(self.target, GpuTarget):
            return instructions * space.width / INSTRUCTIONS_PER_CYCLE
        registers = ceil_div(space.width * self.problem.working.size, self.target.vector_bytes)
        return instructions * registers * self.target.vector_cycles / 2

    def _space(self, lanes: str) -> Space:
        axes = self.leader.axes
        lane_axis = CHANNEL if lanes == "channels" else len(axes) - 1
        most = 16
        if isinstance(self.target, GpuTarget):
            most = lanes_for(self.problem.working)
        for view in self.views.values():  # a vector must not cross from one block into the next
            *outer, (extent, _) = view.axes[lane_axis].factors
            if outer and extent > 1 and may_be(extent < view.axes[lane_axis].size):
                most = math.gcd(most, extent)
        sizes = (smaller(self.batch, self._images_per_round), *(axis.size for axis in axes[CHANNEL:]))
        order = sorted(range(CHANNEL, len(axes)), key=lambda axis: -typical(axes[axis].stride))
        return Space(sizes, IMAGES, (IMAGE, *order), lane_axis, default_block(typical(sizes[lane_axis]), most))


def _is_scattered(view: View, space: Space) -> bool:
    strides = [stride for extent, stride in view.axes[space.lane_axis].factors if extent > 1]
    return space.width > 1 and bool(strides) and strides[-1] > 1
