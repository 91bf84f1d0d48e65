"""Joins the elementwise layers that no epilogue could take into formulas, each of which is one pass over memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from convplan.codegen.maths.postops import POST_OPS
from convplan.layouts.elements import FLOAT32, FLOAT64
from convplan.network.building.nodes import Node, Variable, count_readers
from convplan.network.fusing.chains import number_in
from convplan.problem.companions.formula import NUMBER, OPERAND_ROLES, FormulaDescriptor, Operand, Term

_MOST_POST_OPS = 256  # in one formula, which bounds the time that it takes to compile


def with_formulas(nodes: list[Node], results: Collection[Variable], trained: Collection[Variable]) -> list[Node]:
    """Each formula takes the place of its last layer, the only one whose result is read outside it."""
    readers = count_readers(nodes, results)
    places = {node.output: place for place, node in enumerate(nodes) if _can_join(node) and node.output not in trained}
    found: dict[int, Node | None] = dict(enumerate(nodes))
    for last in sorted(places.values(), reverse=True):
        if found[last] and len(group := _group(nodes, last, places, readers)) > 1:
            found |= dict.fromkeys(group)
            found[last] = _formula([nodes[place] for place in sorted(group)])
    return list(filter(None, found.values()))


def _can_join(node: Node) -> bool:
    if not node.elementwise or node.layer.tensor_scales or node.layer.zero_points:
        return False
    return len({each.element == FLOAT64 for each in (*node.reads.values(), node.output)}) == 1


def _group(nodes: list[Node], last: int, places: dict[Variable, int], readers: Counter[Variable]) -> list[int]:
    """The places of a layer, and of the layers before it whose results nothing else reads."""
    group, waiting, read = [last], [last], Counter(nodes[last].reads.values())
    post_ops, shape = len(nodes[last].post_ops), nodes[last].output.shape
    while waiting:
        for variable in nodes[waiting.pop()].reads.values():
            if variable not in places or read[variable] < readers[variable] or variable.shape != shape:
                continue
            before = nodes[places[variable]]
            is_rounded = variable.element not in (FLOAT32, FLOAT64) and variable.element != before.input.element
            has_room = len(read) < len(OPERAND_ROLES) and post_ops + len(before.post_ops) <= _MOST_POST_OPS
            if has_room and variable.element.is_float and not is_rounded:
                del read[variable]
                read.update(before.reads.values())
                post_ops += len(before.post_ops)
                group.append(places[variable])
                waiting.append(places[variable])
    return group


def _formula(group: list[Node]) -> Node:
    result, made = group[-1].output, {node.output for node in group}
    outer = list(dict.fromkeys(each for node in group for each in node.reads.values() if each not in made))
    source = min(
        (each for each in outer if each.shape == result.shape), key=lambda each: each.is_constant, default=None
    )
    assert source  # the first layer's input, if no other
    numbers = {each: number for each in outer if each is not source and (number := number_in(each)) is not None}
    others = [each for each in outer if each is not source and each not in numbers]
    values = {each: place for place, each in enumerate([source, *others])}
    terms: list[Term] = []

    def added(term: Term) -> int:
        terms.append(term)
        return len(others) + len(terms)

    values |= {each: added(Term(NUMBER, (number,))) for each, number in numbers.items()}
    for node in group:
        value = kept = values[node.input]
        for name, *parameters in node.post_ops:
            kept = value if name == "keep" else kept
            second = (
                [values[node.reads["residual"]]] if POST_OPS[name].uses_residual else [kept] * POST_OPS[name].uses_kept
            )
            value = added(Term(name, tuple(parameters), (value, *second)))
        values[node.output] = value if node.post_ops else added(Term("keep", (), (value,)))

    operands = tuple(Operand(each.shape, each.element.name) for each in others)
    desc = FormulaDescriptor.of(result.shape, source.element.name, result.element.name, operands, tuple(terms))
    reads = {"input": source, **dict(zip(OPERAND_ROLES, others, strict=False))}
    return replace(group[-1], op=desc, reads=reads, names=tuple(name for node in group for name in node.names))
