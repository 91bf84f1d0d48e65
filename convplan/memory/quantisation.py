"""A conversion between floats and the 8-bit integers that stand for `(stored - zero point) * scale`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.access import Access, Buffer, Step
from convplan.codegen.ir.index import index
from convplan.layouts.checks import is_number, whole_number
from convplan.layouts.elements import FLOAT64, Element
from convplan.layouts.errors import DescriptorError, shown
from convplan.problem.roles import total_element

FACTORS = Buffer("factors", FLOAT64)  # holds a `Quantisation`, so that one kernel serves them all


class Quantisation(NamedTuple):
    scale: float
    zero_point: int


def checked_quantisation(scale: Any, zero_point: Any, source: Element, destination: Element) -> Quantisation | None:
    if scale is None and zero_point is None:
        return None
    real, stored = (source, destination) if source.is_float else (destination, source)
    if not real.is_float or stored.is_float or stored.size != 1:
        raise DescriptorError(
            f"scale and zero_point convert between a float type and int8 or uint8, not from {source.name} to "
            f"{destination.name}; change a type, or leave them out"
        )
    scales = np.finfo(total_element(real).dtype)
    if scale is not None and not (is_number(scale) and float(scales.tiny) <= float(scale) <= float(scales.max)):
        raise DescriptorError(f"scale={shown(scale)}; give one positive, finite number for the whole tensor")
    limits = np.iinfo(stored.dtype)
    zero_point = 0 if zero_point is None else whole_number(zero_point, "zero_point", limits.min, limits.max)
    return Quantisation(1.0 if scale is None else float(scale), zero_point)


def rescaling(source: Element, destination: Element) -> tuple[Element, tuple[Step, ...]]:
    """The type in which to read the source, and the steps that quantise or dequantise it."""
    scale, zero_point = Access(FACTORS, index(0)), Access(FACTORS, index(1))
    if source.is_float:
        return total_element(source), (Step("div", scale), Step("round"), Step("add", zero_point))
    return total_element(destination), (Step("sub", zero_point), Step("mul", scale))
