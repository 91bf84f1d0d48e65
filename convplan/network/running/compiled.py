"""A network's machine code and constants, without any bound memory. `Network` adds checked binding to it."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from convplan.codegen.compiling.workshop import Workshop
from convplan.codegen.ir.program import CACHE_LINE
from convplan.codegen.ir.sizes import Sizes, typical
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.compiled_layer import compile_copy, compile_pass
from convplan.execution.cpu_bands import CpuBands, Part
from convplan.execution.cpu_pass import CpuPass, image_entry
from convplan.execution.garbage import note_passes_for_ranges
from convplan.layouts.checks import flag, one_of
from convplan.layouts.errors import DescriptorError
from convplan.memory.device import open_device
from convplan.network.building.graph import Graph
from convplan.network.building.nodes import Node
from convplan.network.building.zero_points import zero_points_in_inputs
from convplan.network.fusing.density import densities
from convplan.network.running.launch import CompiledStep
from convplan.network.running.network_pass import Constants, NetworkPass
from convplan.network.scheduling import bands, partial
from convplan.network.scheduling.schedule import Schedule, schedule
from convplan.network.scheduling.steps import Step
from convplan.planning.decisions import BY_HEURISTICS, Heuristic, decide
from convplan.planning.explore import target_of
from convplan.planning.layer_planner import LayerPlanner, checked_threads, planner_for
from convplan.planning.planner import ALGORITHMS, PassPlanner
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.roles import roles_at
from convplan.solvers.cost.cpu import Costs

_FILTER_PREFETCHES = {"prefetch", "panel_prefetch"}  # knobs
_MOST_PARTIAL = 16  # sets of outputs whose bwd a network keeps


class _Question(NamedTuple):
    """What a plan is made for."""

    descriptor: Any
    pass_name: str
    threads: int
    algorithm: str = "auto"
    constant_filter: bool = False
    input_density: float | None = None


class CompiledNetwork:
    def __init__(
        self,
        graph: Graph,
        device: str = "cpu",
        threads: int | None = None,
        isa: str | None = None,
        algorithm: str = "auto",
        flush_subnormals: bool = False,
        heuristic: Heuristic | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise DescriptorError(f"graph is a {type(graph).__name__}; pass a convplan.Graph")
        self.zero_points = zero_points_in_inputs(graph)
        self.device = open_device(device)
        self.target = target_of(device, isa)
        self.threads = checked_threads(threads, self.target)
        self._algorithm = one_of(algorithm, "algorithm", ALGORITHMS)
        self._flushes = flag(flush_subnormals, "flush_subnormals")
        self._heuristic = heuristic

        self.ranges = graph._ranges
        self._densities = densities(graph._builder.nodes)
        self._build(schedule(graph, self.target, self.threads, self._algorithm))

    def _build(self, found: Schedule) -> None:
        self.schedule, self.roles = found, found.roles
        self._general: CompiledNetwork | None = None  # of which this is one size, if it is
        self._partial: dict[frozenset[str], CompiledNetwork] = {}
        all_steps = [step for steps in found.steps.values() for step in steps]
        questions = dict.fromkeys(question for step in all_steps for question in self._questions(step))
        layers = {question: self._planner(question) for question in questions}  # equal layers are planned once

        with Workshop(self.threads) as workshop:
            if self._heuristic is None:
                workshop.order(each.plan_entry for layer in layers.values() for each in layer.passes.values())
            constants = Constants(all_steps, self.device, self.threads)
            self.constant_bytes = constants.memory.nbytes
            workshop.finish("planning layers")
            self._plans = {question: self._plan(question, layer) for question, layer in layers.items()}
            if isinstance(self.target, CpuTarget):
                workshop.order(functools.partial(image_entry, *plan) for plan in self._plans.values())
                workshop.finish("compiling kernels")
            compiled = {name: [self._compile(step) for step in steps] for name, steps in found.steps.items()}
        self.passes = {
            name: NetworkPass(steps, found.arenas[name], found.saved, constants) for name, steps in compiled.items()
        }
        if self.ranges:
            note_passes_for_ranges(len(self._plans))

    @property
    def scratch_size(self) -> int:
        return max(each.scratch_size for each in self.passes.values())

    def at(self, sizes: Sizes) -> CompiledNetwork:
        """The same code and constants, for other run-time sizes."""
        other = copy.copy(self)
        other.passes = {name: each.at(sizes) for name, each in self.passes.items()}
        other.roles = roles_at(self.roles, sizes)
        other._general, other._partial = self, {}
        return other

    def bwd_from(self, outputs: frozenset[str]) -> CompiledNetwork:
        """One whose bwd follows this one's fwd, and takes the gradients of these outputs alone."""
        if all(reached <= outputs for reached in self.schedule.reach.of_inputs.values()):
            return self
        other = self._partial.get(outputs)
        if other is None:
            if self._general:
                other = self._general.bwd_from(outputs).at(self.passes["bwd"].sizes)
            else:
                other = copy.copy(self)
                other._build(partial.bwd_from(self.schedule, outputs, self.target))
            self._partial = {**dict(list(self._partial.items())[1 - _MOST_PARTIAL :]), outputs: other}
        return other

    def _compile(self, step: Step) -> CompiledStep:
        if step.chain:
            return self._compile_chain(step)
        if step.node:
            planner, knobs = self._plans[self._question(step.node)]
            return CompiledStep(step, compile_pass(planner, knobs, self.device, self._flushes), planner, knobs)
        source, destination = step.source or step.reads["source"].form.side, step.writes["destination"].form.side
        return CompiledStep(step, compile_copy(source, destination, self.device, self.threads, self._flushes))

    def _compile_chain(self, step: Step) -> CompiledStep:
        @functools.cache  # `number` keeps equal layers apart, since each prepares its own filter
        def compile_piece(number: int, question: _Question) -> CpuPass:
            code = compile_pass(*self._plans[question], self.device, self._flushes)
            assert isinstance(code, CpuPass)
            return code

        def part(number: int, piece: bands.Piece) -> Part:
            return Part(compile_piece(number, self._question_of_piece(piece)), piece.operands)

        pieces, private_size = bands.pieces(step)
        items = [[part(number, piece) for number, piece in enumerate(band)] for band in pieces]
        return CompiledStep(step, CpuBands(items, list(step.places), private_size, self.threads, self._flushes))

    def _questions(self, step: Step) -> list[_Question]:
        if step.chain:
            return [self._question_of_piece(piece) for band in bands.pieces(step)[0] for piece in band]
        return [self._question(step.node)] if step.node else []

    def _question_of_piece(self, piece: bands.Piece) -> _Question:
        question = self._question(piece.node)._replace(threads=1)
        return question._replace(algorithm="local") if piece.is_local and question.algorithm == "auto" else question

    def _question(self, node: Node) -> _Question:
        question = _Question(node.op, node.pass_name, self.threads)
        if not isinstance(node.op, ConvDescriptor):
            return question
        return question._replace(
            algorithm=self._algorithm if node.algorithm == "auto" else node.algorithm,
            constant_filter=all(each.is_constant for role, each in node.reads.items() if role.startswith("filter")),
            input_density=self._densities.get(node.multiplies or node.input) if "input" in node.reads else None,
        )

    def _planner(self, question: _Question) -> LayerPlanner:
        desc, pass_name, *options = question
        planned = "bwd" if pass_name == "bwdupd" else pass_name  # as in a layer, the two together take bwd's knobs
        return planner_for(desc, self.target, planned, *options)  # type: ignore[arg-type]

    def _plan(self, question: _Question, layer: LayerPlanner) -> tuple[PassPlanner, Mapping[str, Any]]:
        decided, (planned,) = decide(layer, None, self._heuristic), layer.passes
        knobs = dict(decided.plan.knobs(planned))
        if question.constant_filter and decided.origins[planned] == BY_HEURISTICS:
            knobs |= dict.fromkeys(self._prefetches(question.descriptor, knobs), True)
        return PassPlanner(layer.operation, question.pass_name, layer.options), knobs

    def _prefetches(self, desc: ConvDescriptor, knobs: Mapping[str, Any]) -> set[str]:
        """A layer's own plan counts on finding its filter in cache. In a large network the other layers push it out."""
        target = self.target
        if not (isinstance(target, CpuTarget) and Costs(target, self.threads).comes_from_memory(self.constant_bytes)):
            return set()
        keeps_up = target.has_fast_l3 and target.vector_bytes < CACHE_LINE  # with loads of half a line
        if keeps_up and self.constant_bytes <= target.l3 // 2:  # then most do stay there
            return set()
        names = knobs.keys() & _FILTER_PREFETCHES
        pixels = typical(math.prod(desc.output_shape)) // desc.output_shape[1]
        if keeps_up and "block" in knobs and math.prod(knobs["block"]) < pixels:
            names.discard("prefetch")  # only the first block of pixels would gain, and the others lose
        return names
