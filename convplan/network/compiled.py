"""A network's machine code and constants, without any bound memory. `Network` adds checked binding to it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from convplan.execution.compiled_layer import compile_copy, compile_pass
from convplan.layouts.checks import flag, one_of
from convplan.layouts.errors import DescriptorError
from convplan.memory.device import open_device
from convplan.network.density import densities
from convplan.network.graph import Graph
from convplan.network.launch import CompiledStep
from convplan.network.network_pass import Constants, NetworkPass
from convplan.network.nodes import Node
from convplan.network.places import permuted_side
from convplan.network.schedule import schedule
from convplan.network.steps import Step
from convplan.planning.decide import Heuristic, decide
from convplan.planning.explore import target_of
from convplan.planning.layer_planner import checked_threads, planner_for
from convplan.planning.planner import ALGORITHMS, PassPlanner
from convplan.problem.conv_descriptor import ConvDescriptor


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
        self.device = open_device(device)
        self.target = target_of(device, isa)
        self.threads = checked_threads(threads, self.target)
        self._algorithm = one_of(algorithm, "algorithm", ALGORITHMS)
        self._flushes = flag(flush_subnormals, "flush_subnormals")
        self._heuristic = heuristic

        found = schedule(graph, self.target)
        self.roles = found.roles
        self._densities = densities(found.forward_nodes)
        decided = functools.cache(self._decided)  # equal layers are planned once
        compiled = {name: [self._compile(step, decided) for step in steps] for name, steps in found.steps.items()}
        constants = Constants([step for steps in found.steps.values() for step in steps], self.device, self.threads)
        self.constant_bytes = constants.memory.nbytes
        self.passes = {
            name: NetworkPass(steps, found.arenas[name], found.saved, constants) for name, steps in compiled.items()
        }

    @property
    def scratch_size(self) -> int:
        return max(each.scratch_size for each in self.passes.values())

    def _compile(self, step: Step, decided: Any) -> CompiledStep:
        if step.node is None:
            source, destination = step.reads["source"].form.side, step.writes["destination"].form.side
            source = permuted_side(source, step.order) if step.order else source
            return CompiledStep(step, compile_copy(source, destination, self.device, self.threads, self._flushes))
        planner, knobs = decided(step.node.op, step.node.pass_name, *self._options(step.node))
        return CompiledStep(step, compile_pass(planner, knobs, self.device, self._flushes), planner, knobs)

    def _options(self, node: Node) -> tuple[str, bool, float | None]:
        """`create_layer`'s algorithm, constant_filter and input_density."""
        if not isinstance(node.op, ConvDescriptor):
            return "auto", False, None
        weights = [variable for role, variable in node.reads.items() if role.startswith("filter")]
        algorithm = self._algorithm if node.algorithm == "auto" else node.algorithm
        density = self._densities.get(node.input) if "input" in node.reads else None
        return algorithm, all(variable.is_constant for variable in weights), density

    def _decided(self, desc: Any, pass_name: str, *options: Any) -> tuple[PassPlanner, Mapping[str, Any]]:
        planned = "bwd" if pass_name == "bwdupd" else pass_name  # as in a layer, the two together take bwd's knobs
        layer = planner_for(desc, self.target, planned, self.threads, *options)
        knobs = decide(layer, None, self._heuristic).plan.knobs(planned)
        return PassPlanner(layer.operation, pass_name, layer.options), knobs
