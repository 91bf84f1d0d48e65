"""Differentiates a network: derives the nodes of bwd from the nodes of fwd."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from convplan.layouts.elements import Element
from convplan.layouts.errors import UnsupportedError
from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Node, Variable, constant, count_readers, needed, roles_of
from convplan.network.building.rearrangements import Fill
from convplan.network.running.image import Reach
from convplan.network.scheduling.gradient_types import gradient_types
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.operation import Operation
from convplan.problem.passes import PARTS

# Their slopes can be told from their results, so a convolution that is trained can keep one as its post-op.
_TOLD_FROM_RESULTS = ((("relu",),),)


def downstream(nodes: Iterable[Node], sources: Iterable[Variable]) -> set[Variable]:
    """`sources`, and the outputs whose gradients reach them."""
    found = set(sources)
    for node in nodes:
        is_stopped = node.rearrangement and not node.rearrangement.passes_gradients
        if not (is_stopped or found.isdisjoint(node.reads.values())):
            found.add(node.output)
    return found


def reach(nodes: list[Node], inputs: Mapping[str, Variable], outputs: Mapping[str, Variable]) -> Reach:
    """Which outputs depend on what is trained. `inputs` are the trained inputs."""
    trained, found = downstream(nodes, inputs.values()), defaultdict[Variable, frozenset[str]](frozenset)
    for name, variable in outputs.items():
        found[variable] |= {name}
    nodes = [node for node in nodes if node.writes.get("output") in trained]
    for node in reversed(nodes):
        for variable in trained.intersection(node.reads.values()):
            found[variable] |= found[node.output]
    convolutions = [node.output for node in nodes if node.convolution]
    return Reach({name: found[each] for name, each in inputs.items()}, {found[each] for each in convolutions})


def can_differentiate(node: Node) -> bool:
    return "bwd" in _without_activation(node).layer.passes


def backward(
    nodes: list[Node], seeds: Iterable[tuple[Variable, Variable]], wanted: Collection[Variable]
) -> tuple[list[Node], dict[Variable, Variable]]:
    """The nodes of bwd, and the gradient of each of `wanted`. `seeds` pairs each output with its gradient."""
    walk = Backward(gradient_types(nodes, downstream(nodes, wanted)))
    for output, gradient in seeds:
        walk.contribute(output, gradient)
    for node in reversed(nodes):
        walk.differentiate(node)
    gradients = {variable: walk.total(variable) or walk.zeros(variable, variable.shape[1:2]) for variable in wanted}
    return _accumulating(needed(walk.builder.nodes, gradients.values()), gradients.values()), gradients


class Backward:
    def __init__(self, types: Mapping[Variable, Element]) -> None:
        """`types` has the type of the gradient for each variable that is trained."""
        self.builder = Builder()
        self._types = types
        self._sums: dict[Variable, Variable] = {}  # of the gradients so far
        self._of_slices: dict[Variable, list[tuple[int, Variable]]] = defaultdict(list)  # with their first channels

    def contribute(self, variable: Variable, gradient: Variable) -> None:
        if variable in self._types:
            self._sums[variable] = self._added(
                self._sums.get(variable), self.builder.cast(gradient, self._types[variable])
            )

    def contribute_slice(self, variable: Variable, start: int, gradient: Variable) -> None:
        self._of_slices[variable].append((start, gradient))

    def total(self, variable: Variable) -> Variable | None:
        if pieces := self._of_slices.pop(variable, None):
            self.contribute(variable, self._assembled(variable, pieces))
        return self._sums.get(variable)

    def zeros(self, variable: Variable, channels: tuple[int, ...]) -> Variable:
        shape = (*variable.shape[:1], *channels, *variable.shape[2:])
        return self.builder.rearranged(Fill(), constant(np.zeros(1), self._types[variable]), shape)

    def differentiate(self, node: Node) -> None:
        gradient = self.total(node.output)
        if gradient is None:
            return
        if node.rearrangement:
            node.rearrangement.differentiate(node, gradient, self)
        elif _passes_gradients_on(node):
            for variable in node.reads.values():
                self.contribute(variable, gradient)
        else:
            self._layer(node, gradient)

    def _layer(self, node: Node, gradient: Variable) -> None:
        label = " + ".join(node.names) or repr(node.op)
        if not can_differentiate(node):
            raise UnsupportedError(
                f"{label} lies between a value that needs a gradient and a result, but "
                f"{node.layer.why_fewer_passes}; give the post-ops a layer of their own, or use floats"
            )
        bare = _without_activation(node)
        if bare is not node:
            activation = ElementwiseDescriptor(node.output.shape, node.post_ops, dtype=gradient.element.name)
            on_result = Node(activation, {"input": node.output}, {}, node.names)
            gradient = self._run(on_result, "bwd", gradient)["grad_input"]
        wanted = {role: self._types[variable] for role, variable in node.reads.items() if variable in self._types}
        passes = _passes(bare.layer, wanted, label)
        node = replace(node, op=bare.layer.with_gradient_types(wanted, gradient.element))
        found: dict[str, Variable] = {}
        for pass_name in passes:
            found |= self._run(node, pass_name, gradient)
        for role in wanted:
            self.contribute(node.reads[role], found[f"grad_{role}"])

    def _run(self, node: Node, pass_name: str, gradient: Variable) -> dict[str, Variable]:
        """Append one pass of a layer, and return what it writes."""
        roles, parts = roles_of(node.layer), set(PARTS[pass_name])
        known = {**node.reads, **node.writes, "grad_output": gradient}
        reads = {
            name: self.builder.cast(known[name], role.element)
            for name, role in roles.items()
            if parts & set(role.read_by)
        }
        writes = {
            name: Variable(role.shape, role.element) for name, role in roles.items() if parts & set(role.written_by)
        }
        self.builder.nodes.append(replace(node, reads=reads, writes=writes, pass_name=pass_name))
        return writes

    def _assembled(self, variable: Variable, pieces: list[tuple[int, Variable]]) -> Variable:
        """A variable's gradient, from the gradients of its slices. They may overlap or leave gaps."""
        cuts = {0, variable.shape[1]}
        for start, piece in pieces:
            cuts |= {start, start + piece.shape[1]}
        stretches = []
        for low, high in itertools.pairwise(sorted(cuts)):
            total = None
            for start, piece in pieces:
                if start <= low < start + piece.shape[1]:
                    total = self._added(total, self.builder.channels(piece, low - start, high - start))
            stretches.append(total or self.zeros(variable, (high - low,)))
        return self.builder.concat(stretches)

    def _added(self, total: Variable | None, term: Variable) -> Variable:
        if total is None:
            return term
        return self.builder.reshape(self.builder.arithmetic("add", self._rows(term), self._rows(total)), term.shape)

    def _rows(self, variable: Variable) -> Variable:
        """The variable with at least two axes, which a layer needs."""
        return variable if len(variable.shape) > 1 else self.builder.reshape(variable, (1, *variable.shape))


def _passes_gradients_on(node: Node) -> bool:
    """Whether the operands' gradients equal the result's, as for a cast or a sum that broadcasts nothing."""
    desc = node.elementwise
    if not desc or not can_differentiate(node):
        return False
    return not desc.post_ops or (desc.post_ops == (("add",),) and desc.residual_shape == desc.input_shape)


def _without_activation(node: Node) -> Node:
    if node.convolution and node.post_ops in _TOLD_FROM_RESULTS:
        return replace(node, op=node.layer.changed(post_ops=()))
    return node


def _passes(layer: Operation, wanted: Iterable[str], label: str) -> list[str]:
    """The passes that write these roles' gradients. upd comes first, while the output's gradient is in cache."""
    roles, names = roles_of(layer), set[str]()
    for role in wanted:
        if f"grad_{role}" not in roles:
            raise UnsupportedError(f"{label} has no gradient for {role}; give it an input without gradient=True")
        names.update(roles[f"grad_{role}"].written_by)
    return ["bwdupd"] if len(names) == 2 and layer.joins_gradients else sorted(names, reverse=True)


def _accumulating(nodes: list[Node], results: Iterable[Variable]) -> list[Node]:
    """Fuse the sum of two gradients into the convolution that computes one of them, with `accumulate`."""
    readers = count_readers(nodes, results)
    convolutions: Mapping[Variable, Node] = {
        node.writes["grad_input"]: node
        for node in nodes
        if node.convolution and node.pass_name == "bwd" and readers[node.writes["grad_input"]] == 1
    }
    replacements: dict[Node, Node | None] = {}
    for node in nodes:
        is_sum = node.pass_name == "fwd" and node.post_ops == (("add",),)
        if is_sum and (conv := convolutions.get(node.input)):
            reads = {**conv.reads, "grad_input": node.reads["residual"]}
            desc = conv.layer.changed(accumulate="bwd")
            replacements |= {conv: None, node: replace(conv, op=desc, reads=reads, writes={"grad_input": node.output})}
    return [kept for node in nodes if (kept := replacements.get(node, node))]
