"""Dropout, from random numbers that follow from a seed, the number of the run and each element's index."""

from __future__ import annotations

from convplan.layouts.checks import whole_number
from convplan.network.building.arithmetic import Arithmetic, with_rank
from convplan.network.building.graph import Value
from convplan.network.building.states import input_names
from convplan.problem.companions.formula import NUMBER, RANDOM, FormulaDescriptor, Operand, Term
from convplan.training.arguments import counter, graph_of_float, number_below

_COUNTER = "dropout.runs"


def dropout(x: Value, rate: float, *, seed: int = 0) -> Value:
    """Set a share `rate` of the elements to zero, and scale the others to keep the mean. Each run draws anew."""
    graph, rate = graph_of_float(x, "x"), number_below(rate, "rate", 1)
    seed = whole_number(seed, "seed", 0, 2**31 - 1)
    if not rate:
        return x
    earlier_dropouts = sum(name.startswith(_COUNTER) for name in input_names(graph).values())
    keys = float(seed), float(earlier_dropouts)
    shape = with_rank(x.shape, 2)
    runs = graph.reshape(counter(graph, _COUNTER), (1,) * len(shape))
    # The values are the input, the counter, a uniform number, the rate, and whether to keep the element.
    terms = Term(RANDOM, keys), Term(NUMBER, (1 - rate,)), Term("less_than", (), (2, 3))
    drawing = FormulaDescriptor.of(shape, x.dtype, x.dtype, (Operand(runs.shape, "float64"),), terms)
    source = graph.reshape(graph.stop_gradient(x), shape)
    # Not by `graph.add`, which would run it on a permuted value as that lies, where the elements have other indices.
    reads = {"input": graph._realised(source, "x"), "operand1": graph._realised(runs, "x")}
    kept = graph._value(graph._builder.layer(drawing, reads, ("dropout",)))
    return Arithmetic(graph).binary("selects", graph.reshape(kept, x.shape), x) * (1 / (1 - rate))
