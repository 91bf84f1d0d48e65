"""Plans and compiles every step of a schedule, and writes down where each operand lies."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convplan.codegen.compiling.workshop import Recipe, Workshop
from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import round_up
from convplan.codegen.ir.sizes import typical
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.compiled_layer import copy_image, pass_image
from convplan.execution.compiled_pass import CodeImage
from convplan.execution.cpu_bands import BandsImage, Part
from convplan.execution.cpu_pass import image_entry, kernel_for
from convplan.execution.garbage import note_passes_for_ranges
from convplan.layouts.errors import UnsupportedError
from convplan.memory.readable import readable
from convplan.network.building.graph import SAVED, Graph
from convplan.network.building.nodes import DerivedFilter, Node, Variable
from convplan.network.building.states import free_name
from convplan.network.building.zero_points import located, zero_points_in_inputs
from convplan.network.compiling import explanation
from convplan.network.compiling.request import Request, graph_constants
from convplan.network.compiling.sharing import in_one_job
from convplan.network.fusing.density import densities
from convplan.network.running.image import (
    CONSTANTS,
    Choice,
    ConstantImage,
    ConstantSource,
    Derivation,
    NetworkImage,
    Packing,
    PassImage,
    StepImage,
)
from convplan.network.running.stream_image import ENDS, LENGTH, PAST, StreamImage
from convplan.network.scheduling import arena, bands, partial
from convplan.network.scheduling.passes import Fusing
from convplan.network.scheduling.places import Block, Place
from convplan.network.scheduling.schedule import Schedule, schedule
from convplan.network.scheduling.steps import NetworkStep
from convplan.network.streaming.schedule import stream_schedule
from convplan.planning.decisions import BY_HEURISTICS, Heuristic, decide
from convplan.planning.layer_planner import LayerPlanner, planner_for
from convplan.planning.planner import PassPlanner
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.solvers.cost.cpu import Costs

_FILTER_PREFETCHES = {"prefetch", "panel_prefetch"}  # knobs
_FOR_HELPERS = ("convplan.execution.compiled_layer", "convplan.solvers.registry", "convplan.codegen.cpu.emit")


class Question(NamedTuple):
    """Everything that decides one layer's plan. Layers with equal questions are planned once."""

    descriptor: Any
    pass_name: str
    threads: int
    algorithm: str = "auto"
    constant_filter: bool = False
    input_density: float | None = None
    precision: str = "highest"
    reproducible: bool = False
    cut_from: Any = None

    @property
    def planned(self) -> str:
        """As in a layer, bwd and upd together take bwd's knobs."""
        return "bwd" if self.pass_name == "bwdupd" else self.pass_name

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of `create_layer`."""
        own = ("threads", "algorithm", "constant_filter", "input_density", "precision", "reproducible")
        return {"passes": self.planned, **{name: getattr(self, name) for name in own}}


def open_workshop(threads: int) -> Workshop:
    return Workshop(threads, _FOR_HELPERS)


def network_images(
    graphs: Sequence[Graph], request: Request, workshop: Workshop, heuristic: Heuristic | None = None
) -> list[NetworkImage]:
    """Compile several graphs. The workshop's helpers share the planning of all, and then the compiling."""
    compilers = []
    for graph in graphs:
        compilers.append(NetworkCompiler(graph, request, heuristic))
        workshop.order(compilers[-1].plan_recipes())
    workshop.finish("planning layers")
    kernels = [recipe for compiler in compilers for recipe in compiler.decide()]
    workshop.order(kernels)
    for compiler in compilers:
        compiler.compile_copies()
    workshop.finish("compiling kernels")
    images = [compiler.image() for compiler in compilers]
    if any(image.ranges for image in images):
        note_passes_for_ranges(len(kernels))
    return images


class NetworkCompiler:
    def __init__(self, graph: Graph, request: Request, heuristic: Heuristic | None) -> None:
        self._graph, self._request, self._heuristic = graph, request, heuristic
        self._target, self._threads = request.target, request.threads
        self._zero_points = zero_points_in_inputs(graph)
        if self._zero_points and request.streaming:
            raise UnsupportedError(
                f"{', '.join(self._zero_points)} holds a zero point; for a stream, make it a constant"
            )
        self._own_bases: dict[Block, str] = {}
        self._densities = densities(graph._builder.nodes)
        self._schedule, self._stream = _scheduled(graph, request)
        self._steps = [step for steps in self._schedule.steps.values() for step in steps]
        reads = [place for step in self._steps for place in step.reads.values()]
        self._constant_places = {place.block: place for place in reads if place.block.constant}
        self._constants = arena.side_by_side(self._constant_places)
        questions = dict.fromkeys(question for step in self._steps for question in self._questions(step))
        self._layers = {question: self._planner(question) for question in questions}

    def plan_recipes(self) -> list[Recipe]:
        planners = [each for layer in self._layers.values() for each in layer.passes.values()]
        return [each.plan_entry for each in planners] if self._heuristic is None else []

    def decide(self) -> list[Recipe]:
        """Choose each layer's plan, and return the recipes of the kernels."""
        self._plans = {question: self._plan(question, layer) for question, layer in self._layers.items()}
        is_cached = isinstance(self._target, CpuTarget)
        return [functools.partial(image_entry, *plan) for plan in self._plans.values()] if is_cached else []

    def estimated_cycles(self) -> dict[Question, float]:
        """The time that each distinct layer takes in all its steps together, by the cost model."""
        uses = Counter(question for step in self._steps for question in self._questions(step))
        planners = {question: self._layers[question].passes[question.planned] for question in uses}
        return {question: count * planners[question].choices()[0].cycles for question, count in uses.items()}

    def explain(self) -> str:
        sizes = self._stream or self._graph._ranges
        return explanation.explain(self._schedule, self._target, sizes, self._constants.size, self._plan_of)

    def compile_copies(self) -> None:
        self._copies = {step: self._copy(step) for step in self._steps if not (step.chain or step.node)}
        on_cpu = self._constant_places if isinstance(self._target, CpuTarget) else {}
        self._packings = {block: self._packing(place) for block, place in on_cpu.items()}

    def image(self) -> NetworkImage:
        found, ranges = self._schedule, [PAST, LENGTH, ENDS] if self._stream else self._graph._ranges
        passes = {name: self._pass(steps, found.arenas[name]) for name, steps in found.steps.items()}
        numbers = {variable: number for number, variable in enumerate(graph_constants(self._graph))}
        constants = [
            ConstantImage(
                _source(block.constant, numbers),
                self._constants.offsets[block],
                place.form.side,
                self._packings.get(block),
            )
            for block, place in self._constant_places.items()
        ]
        return NetworkImage(
            passes=passes,
            constants=constants,
            constant_bytes=self._constants.size,
            roles=found.roles,
            ranges=ranges,
            zero_points={name: located(each, found.roles[name]) for name, each in self._zero_points.items()},
            reach=found.reach,
            saved_layout=found.saved_layout,
            target=self._target,
            threads=self._threads,
            explanation=self.explain(),
            stream=self._stream,
        )

    def _pass(self, steps: Sequence[NetworkStep], temporary: arena.Arena) -> PassImage:
        arena_size, images = round_up(temporary.size, CACHE_LINE), []
        codes = [self._code(step) for step in steps]
        if isinstance(self._target, CpuTarget):
            codes = in_one_job(codes, [step.joins for step in steps])
        for step, code in zip(steps, codes, strict=True):
            operands = {role: self._located(place, temporary) for role, place in step.places.items()}
            for role, side in step.copy_sides.items():  # a copy takes the addresses of the first elements
                base, offset = operands[role]
                operands[role] = base, offset + side.origin
            report = explanation.report(step, self._plan_of(step), self._target)
            images.append(
                StepImage(code, {**operands, "scratch": ("scratch", arena_size)}, report, step.runs_if, step.columns)
            )
        choices = {
            self._base_of(block): Choice(other.applies, ("scratch", offset), (str(other.block.role), other.offset))
            for block, offset in temporary.offsets.items()
            if (other := block.elsewhere)
        }
        return PassImage(list(temporary.offsets.values()), arena_size, images, choices)

    def _base_of(self, block: Block) -> str:
        """The name of a block that has a base of its own. It must not be a role's."""
        return self._own_bases.setdefault(block, free_name(self._graph, f"line {len(self._own_bases)} start"))

    def _located(self, place: Place, temporary: arena.Arena) -> tuple[str, int]:
        """The base and the offset of a place."""
        block, saved = place.block, self._schedule.saved
        if block.role is not None:
            return block.role, place.offset
        if block.elsewhere:
            return self._base_of(block), place.offset
        if block.constant:
            return CONSTANTS, self._constants.offsets[block] + place.offset
        if block in saved.offsets:
            return SAVED, saved.offsets[block] + place.offset
        return "scratch", temporary.offsets[block] + place.offset

    def _code(self, step: NetworkStep) -> CodeImage:
        if step.chain:
            return self._bands(step)
        if plan := self._plan_of(step):
            return pass_image(*plan)
        return self._copies[step]

    def _copy(self, step: NetworkStep) -> CodeImage:
        return copy_image(step.copy_sides["source"], step.copy_sides["destination"], self._target, self._threads)

    def _packing(self, place: Place) -> Packing:
        assert place.block.constant
        _, source = readable(place.block.constant.data, "a constant", may_be_unaligned=True)
        return Packing(source, copy_image(source, place.form.side, self._target, self._threads))

    def _bands(self, step: NetworkStep) -> BandsImage:
        pieces, private_size = bands.pieces(step)
        numbers: dict[tuple[int, Question], int] = {}  # equal layers of one chain stay apart: each prepares a filter
        items = []
        for band in pieces:
            keys = enumerate(map(self._question_of_piece, band))
            kernels = [numbers.setdefault(key, len(numbers)) for key in keys]
            items.append([Part(kernel, piece.operands) for kernel, piece in zip(kernels, band, strict=True)])
        images = [kernel_for(*self._plans[question]) for _, question in numbers]
        return BandsImage(images, items, list(step.places), private_size, self._threads)

    def _plan_of(self, step: NetworkStep) -> explanation.StepPlan | None:
        return self._plans[self._question(step.node)] if step.node else None

    def _questions(self, step: NetworkStep) -> list[Question]:
        if step.chain:
            return [self._question_of_piece(piece) for band in bands.pieces(step)[0] for piece in band]
        return [self._question(step.node)] if step.node else []

    def _question_of_piece(self, piece: bands.BandPiece) -> Question:
        question = self._question(piece.node)._replace(threads=1)
        if question.reproducible:
            return question._replace(cut_from=piece.whole)
        return question._replace(algorithm="local") if piece.is_local and question.algorithm == "auto" else question

    def _question(self, node: Node) -> Question:
        request = self._request
        precision = node.precision or request.precision
        question = Question(
            node.op, node.pass_name, self._threads, precision=precision, reproducible=request.reproducible
        )
        if not node.convolution:
            return question
        return question._replace(
            algorithm=request.algorithm if node.algorithm == "auto" else node.algorithm,
            constant_filter=all(each.is_constant for role, each in node.reads.items() if role.startswith("filter")),
            input_density=self._densities.get(node.multiplies or node.input) if "input" in node.reads else None,
        )

    def _planner(self, question: Question) -> LayerPlanner:
        desc, _, *options = question
        return planner_for(desc, self._target, question.planned, *options)  # type: ignore[arg-type]

    def _plan(self, question: Question, layer: LayerPlanner) -> explanation.StepPlan:
        decided, (planned,) = decide(layer, None, self._heuristic), layer.passes
        knobs = dict(decided.plan.knobs(planned))
        if question.constant_filter and decided.origins[planned] == BY_HEURISTICS:
            knobs |= dict.fromkeys(self._prefetches(question.descriptor, knobs), True)
        return PassPlanner(layer.operation, question.pass_name, layer.options), knobs

    def _prefetches(self, desc: ConvDescriptor, knobs: Mapping[str, Any]) -> set[str]:
        """The prefetch knobs to turn on. A layer's plan expects its filter in cache, but a large network evicts it."""
        target, constant_bytes = self._target, self._constants.size
        if not (isinstance(target, CpuTarget) and Costs(target, self._threads).comes_from_memory(constant_bytes)):
            return set()
        keeps_up = target.has_fast_l3 and target.vector_bytes < CACHE_LINE  # with loads of half a line
        if keeps_up and constant_bytes <= target.l3 // 2:  # then most filters do stay in L3
            return set()
        names = knobs.keys() & _FILTER_PREFETCHES
        pixels = typical(math.prod(desc.output_shape)) // desc.output_shape[1]
        if keeps_up and "block" in knobs and math.prod(knobs["block"]) < pixels:
            names.discard("prefetch")  # only the first block of pixels would gain, and the others would lose
        return names


def _scheduled(graph: Graph, request: Request) -> tuple[Schedule, StreamImage | None]:
    target, threads, algorithm, precision, reproducible, only_outputs, streaming = request
    if streaming:
        return stream_schedule(graph, Fusing(target, algorithm, precision, reproducible), threads, streaming)
    whole = schedule(graph, target, threads, algorithm, precision, reproducible)
    return whole if only_outputs is None else partial.bwd_from(whole, only_outputs, target), None


def _source(variable: Variable | None, numbers: Mapping[Variable, int]) -> ConstantSource:
    assert variable and variable.data is not None
    if isinstance(variable, DerivedFilter):
        return Derivation(variable.function, [_source(operand, numbers) for operand in variable.operands])
    return numbers.get(variable, variable.data)
