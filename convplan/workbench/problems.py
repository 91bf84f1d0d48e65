"""Reads and writes one problem: a descriptor, or benchdnn's notation such as `mb8ic64ih56oc64kh3ph1n"res2*3"`."""

from __future__ import annotations

import contextlib
import re
from typing import Any, NamedTuple

from convplan.codegen.ir.sizes import ranges_in
from convplan.layouts.errors import DescriptorError, shown
from convplan.problem import benchdnn
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import Descriptor
from convplan.problem.descriptor_text import parsed
from convplan.problem.kinds import OPERATIONS
from convplan.workbench.named_layer import NamedLayer, count, type_keywords

SAY_WHICH = "If it is transposed, say so with --transposed, or in a list with a line --deconv; if not, with --conv"
_CHANNELS = re.compile(r"(?<![a-z])[io]c\s*\d", re.IGNORECASE)


class Problem(NamedTuple):
    shape: str
    name: str
    repeats: int


def is_problem(text: str) -> bool:
    return bool(_CHANNELS.search(text))


def split_problem(text: str) -> Problem:
    shape, *rest = re.split("[nN]", text, maxsplit=1)
    shape = "".join(shape.lower().split())
    label = "".join(rest).strip()
    if re.match(r'"[^"]*"\s*\S', label):
        raise DescriptorError(f"{shown(text)} goes on after its name; start a remark with #")
    name = label.strip("\"'\u201c\u201d")
    repeats = "1"
    if re.search(r"\*\s*\d+$", name):
        name, repeats = name.rsplit("*", 1)
    return Problem(shape, name.strip() or shape, count(repeats.strip(), "the number after *"))


def read_problem(text: str, transposed: bool | None, **types: Any) -> NamedLayer:
    problem = split_problem(text)
    return NamedLayer(problem.name, describe(problem.shape, transposed, **types), problem.repeats)


def read_descriptor(text: str, **defaults: Any) -> Descriptor:
    """Parse a descriptor of any kind. `defaults` fill in missing keywords."""
    found: Descriptor = parsed(text, OPERATIONS, defaults, {})
    return found


def shapes_text(desc: Descriptor) -> str | None:
    """The layer in benchdnn's notation, or None. The notation gives only the geometry, and not always all of it."""
    return benchdnn.notation(desc) if isinstance(desc, ConvDescriptor) and not ranges_in(desc) else None


def problem_text(desc: Descriptor) -> str:
    """Text that reads back as `desc`, given its type and `transposed`: benchdnn's notation if that is enough."""
    if isinstance(desc, ConvDescriptor) and (shapes := shapes_text(desc)):
        with contextlib.suppress(DescriptorError):
            if read_problem(shapes, desc.transposed, **type_keywords(desc.dtype)).descriptor == desc:
                return shapes
    return repr(desc)


def describe(shape: str, transposed: bool | None, batch: int | None = None, **types: Any) -> ConvDescriptor:
    """The descriptor of a benchdnn string. If `transposed` is None (unknown), shapes that suggest it are refused."""
    geometry = benchdnn.geometry(shape, bool(transposed))
    if batch:
        geometry["input_shape"] = (batch, *geometry["input_shape"][1:])
    try:
        desc = ConvDescriptor(**geometry, transposed=bool(transposed), **types)
    except DescriptorError as error:
        if transposed is None and _as_transposed(shape):
            raise DescriptorError(f"{error}. {SAY_WHICH}") from None
        raise
    if transposed is None and _looks_transposed(desc, shape):
        raise DescriptorError(f"{shape} has a larger output than its input and padding explain. {SAY_WHICH}")
    return desc


def _as_transposed(shape: str) -> ConvDescriptor | None:
    try:
        return ConvDescriptor.parse(shape, transposed=True)
    except DescriptorError:
        return None


def _looks_transposed(desc: ConvDescriptor, shape: str) -> bool:
    """Whether an axis grows by padding that no real convolution has."""
    for axis, (low, high) in enumerate(desc.padding):
        if desc.output_shape[2 + axis] <= desc.input_shape[2 + axis]:
            continue
        stride = desc.stride[axis]
        if stride > 1 and high > low + stride:
            return True
        reach = desc.dilation[axis] * (desc.filter_shape[2 + axis] - 1) + 1
        ends_in_padding = high >= reach
        other = _as_transposed(shape) if ends_in_padding else None
        if other and other.output_shape[2:] == desc.output_shape[2:]:
            other_low, other_high = other.padding[axis]
            if other_low >= 0 and abs(other_high - other_low) + other.output_padding[axis] < stride:
                return True
    return False
