"""What scaling to 16-bit integers and back costs, in cycles."""

from __future__ import annotations

from convplan.solvers.cost.cpu import Costs


def scaling_rows(model: Costs, elements: float, row_length: float) -> float:
    per_vector = model.factors.word_row_vector * model.target.vector_cycles
    return _vectors(model, elements) * per_vector + model.factors.word_row * elements / row_length


def scaling_columns(model: Costs, elements: float) -> float:
    return _vectors(model, elements) * model.factors.word_column_vector * model.target.vector_cycles


def scaling_filter(model: Costs, elements: float, footprint: float, threads: int) -> float:
    """Two stages read the floats, and the second writes half as many bytes."""
    moving = model.fetch(model.factors.word_filter_traffic * elements * 4, footprint)
    return 1.5 * scaling_columns(model, elements) + moving + 2 * model.barrier(threads)


def converting(model: Costs, sums: float, adds_on_stack: bool) -> float:
    per_vector = model.factors.word_sum + (model.factors.word_stacked_sum if adds_on_stack else 0)
    return _vectors(model, sums) * per_vector * model.target.vector_cycles


def describe(terms: str) -> str:
    return f"precision: operands are scaled to 16-bit integers, {terms} at a time"


def _vectors(model: Costs, elements: float) -> float:
    return elements * 4 / model.target.vector_bytes
