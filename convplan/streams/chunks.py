"""Checks the chunks of one push."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import Sizes
from convplan.layouts.errors import BindError, shown
from convplan.memory.arrays import Array, as_array
from convplan.streams.compiled import CompiledStream, StreamModel


def arrays_by_role(model: StreamModel, feeds: Any, held: Mapping[str, Array]) -> dict[str, Array]:
    """Dense arrays of the right types. An input without an axis of time may be `held` from an earlier push."""
    if not isinstance(feeds, Mapping):
        raise BindError(f"push was given a {type(feeds).__name__}; pass a dict from the inputs' names to arrays")
    found, ports = dict(held), model.first.stream.inputs
    for name, given in feeds.items():
        if name not in model.inputs:
            raise BindError(f"this stream has no input {shown(name)}; its inputs are {shown(list(model.inputs))}")
        role, dtype = model.inputs[name]
        if role is not None:
            array = given if type(given) is np.ndarray else as_array(given, name)
            if not isinstance(array, np.ndarray):
                raise BindError(f"the input {shown(name)} is on a GPU; pass a NumPy array")
            if array.dtype != dtype:
                raise BindError(
                    f"the input {shown(name)} has type {array.dtype}; the model needs {dtype}, so use astype"
                )
            is_ready = array.flags.c_contiguous and array.flags.aligned and ports[role].axis is not None
            found[role] = array if is_ready else np.array(array, order="C", ndmin=1)
    if len(found) < len(ports):
        missing = [name for name, (role, _) in model.inputs.items() if role and role not in found]
        raise BindError(f"the inputs {shown(missing)} are missing; give an array for each")
    return found


def other_sizes(model: StreamModel, arrays: Mapping[str, Array]) -> dict[str, int]:
    """The sizes besides time, such as the batch, that the first chunks of a signal have."""
    found = dict(model.first.others)
    for size in model.ranges:
        for role, shape in model.shapes.items():
            if size.size in shape and arrays[role].ndim == len(shape):
                found[size.name] = arrays[role].shape[shape.index(size.size)]
    return dict(Sizes.checked(model.ranges, found).given)


def chunk_length(model: StreamModel, code: CompiledStream, arrays: Mapping[str, Array]) -> int:
    """The time that the chunks cover. Raises if a shape does not fit."""
    length = None
    for role, (before, rate, after) in code.input_shapes.items():
        shape = arrays[role].shape
        if rate and length is None and len(shape) > len(before):
            length = shape[len(before)] // rate
        wanted = (*before, rate * (length or 0), *after) if rate else before
        if shape != wanted:
            (name,) = [name for name, (own, _) in model.inputs.items() if own == role]
            advice = f"its length must be {rate} times the chunk's, and " if rate > 1 else ""
            raise BindError(
                f"the input {shown(name)} has shape {shape}, and this push needs {wanted}; {advice}only "
                f"{model.options['label']} may change within a signal, by the same amount in every input"
            )
    return length or 0
