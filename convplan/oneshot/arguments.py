"""Checks the arguments of a one-shot call, and turns them into a `CheckedCall`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import ranges_in
from convplan.codegen.targets.cpu import host_target
from convplan.execution.zero_points import zero_point_types
from convplan.layouts.checks import flag
from convplan.layouts.elements import ELEMENTS, Element, element
from convplan.layouts.errors import BindError, DescriptorError, UnsupportedError, shown
from convplan.layouts.layout import ACTIVATION, FILTER, axis_letters
from convplan.memory.strides import has_strides, runs_along_channels
from convplan.oneshot import cache
from convplan.oneshot.checked_call import CheckedCall, argument_name, is_channels_last
from convplan.oneshot.families import Family
from convplan.oneshot.libraries import NUMPY, NumPy, library_of
from convplan.planning.plan import Plan
from convplan.problem.conv_descriptor import LAYOUTS, ConvDescriptor
from convplan.problem.conv_roles import roles
from convplan.problem.roles import Role

_PER_CHANNEL = ("scale", "input_zero_point", "filter_zero_point", "output_zero_point")  # one number may stand for all
_OPERANDS = ("residual", *_PER_CHANNEL)
_ACTIVATIONS = ("input", "grad_output", "residual")
_OPTIONS = ("threads", "isa", "algorithm", "precision", "reproducible", "flush_subnormals", "plan")
_FOR_LAYERS = ("accumulate", "stats", "relu_mask", "input_halo", "output_halo")
_KEYWORDS = (*(field.name for field in dataclasses.fields(ConvDescriptor)[2:]), *_OPERANDS, *_OPTIONS)


def compute(pass_name: str, values: dict[str, Any], keywords: dict[str, Any], shape: Any = None) -> Any:
    """Run one pass on `values`, which are keyed by role. For bwd and upd, `shape` is that of the result."""
    for role in _OPERANDS:
        operand = keywords.pop(role, None)
        if operand is not None:
            values[role] = operand
    keywords.pop("bias", None)  # a bias changes neither gradient
    library, arrays, on_host = _arrays(values)
    # Keywords enter the key as text, since they may be lists, and 1.0 or True must not pass for 1.
    try:
        text = repr((shape, keywords))
    except (ValueError, RecursionError):
        raise DescriptorError("a shape or a keyword holds a huge or endlessly nested value; pass plain sizes") from None
    key = (
        pass_name,
        text,
        *arrays,
        *map(library.form, arrays.values()),
        library,
        library.settings(next(iter(arrays.values()))),
    )
    slot = cache.call_slot(key)
    if slot.value is None:
        slot.value = check_call(library, pass_name, arrays, keywords, shape)
    return slot.value.run(arrays, on_host)


def check_call(
    library: NumPy, pass_name: str, arrays: Mapping[str, Any], keywords: Mapping[str, Any], shape: Any = None
) -> CheckedCall:
    """Build the call for these arrays. Any mistake raises here, before anything is compiled."""
    input_shape = tuple(arrays["input"].shape) if "input" in arrays else shape
    family = _family(library, pass_name, arrays, keywords, input_shape, shape)
    if family and (found := family.ranges.find(dict(enumerate(map(int, input_shape))), lambda each: each.work)):
        general, sizes = found
        if call := general.at(sizes, arrays):
            return call

    for name in keywords:
        if name not in _KEYWORDS:
            raise DescriptorError(f"{name!r} is not a keyword of one-shot calls; use {', '.join(_KEYWORDS)}")
    threads, repeatable, tf32 = library.settings(next(iter(arrays.values())))
    options: dict[str, Any] = {"passes": pass_name, "device": _device(library, arrays), "threads": threads}
    options |= {name: keywords[name] for name in _OPTIONS if keywords.get(name) is not None}
    if repeatable and not isinstance(options.get("plan"), Plan):  # a given plan fixes the sums itself
        options["reproducible"] = True
    given = {name: value for name, value in keywords.items() if name not in _OPTIONS and not _is_default(name, value)}
    if tf32:
        given.setdefault("tf32", True)
    implied = _layouts(library, arrays) | _types(library, arrays, given.get("dtype")) | _fusions(arrays)
    filter_shape = tuple(arrays["filter"].shape) if "filter" in arrays else shape

    def describe(input_shape: Any) -> ConvDescriptor:
        return ConvDescriptor(input_shape, filter_shape, **(implied | given))

    desc = describe(input_shape)
    _check_plain(desc)
    all_roles = roles(desc, host_target())
    read = {name: role for name, role in all_roles.items() if pass_name in role.read_by}
    for name in read.keys() ^ arrays.keys():
        problem = f"these keywords need {name}=array" if name in read else f"{name} was given but nothing reads it"
        raise DescriptorError(f"{problem}; see scaled, zero_points and post_ops, which only conv takes")
    converts = "dtype" in given or "filter_dtype" in given
    copied = [name for name, role in read.items() if _needs_copy(library, name, role, arrays[name], converts)]
    narrowed = _narrowed(library, arrays, all_roles)
    is_exact = "plan" in options or flag(options.get("reproducible", False), "reproducible")
    if family and not is_exact:
        with contextlib.suppress(DescriptorError):  # larger sizes would be past a limit
            widened = family.widened(desc.input_shape, describe)
            general = CheckedCall(library, pass_name, widened, options, copied, narrowed)
            pattern = family.ranges.add(dict(enumerate(widened.input_shape)), general)
            present = pattern.sizes_for(dict(enumerate(desc.input_shape)))
            if present and (call := general.at(present, arrays)):
                return call
    return CheckedCall(library, pass_name, desc, options, copied, narrowed, is_exact)


def _family(
    library: NumPy, pass_name: str, arrays: Mapping[str, Any], keywords: Mapping[str, Any], input_shape: Any, shape: Any
) -> Family | None:
    """Find the family of calls that differ from this one only in their sizes.

    Return None at the family's first size, or if `input_shape` is empty or malformed, which the usual checks report.
    """
    if not (isinstance(input_shape, tuple | list) and len(input_shape) > 1):
        return None
    if not all(isinstance(size, int | np.integer) and not isinstance(size, bool) and size > 0 for size in input_shape):
        return None
    key = [pass_name, repr(keywords), library, library.settings(next(iter(arrays.values())))]
    key += [len(input_shape), input_shape[1], repr(shape) if pass_name == "upd" else None]
    for role, array in arrays.items():
        if role in _ACTIVATIONS and len(array.shape) > 1:
            own_shape, strides = tuple(array.shape), library.strides(array)
            last = runs_along_channels(own_shape, strides)
            key += [role, library.dtype(array), library.device(array), last, has_strides(own_shape, strides, last)]
        else:
            key += [role, library.form(array)]
    slot = cache.family_slot(tuple(key))
    family = slot.value = slot.value or Family(tuple(input_shape))
    return None if family.is_first_size(tuple(input_shape)) else family


def _is_default(name: str, value: Any) -> bool:
    return (name.endswith("dtype") and value is None) or (name in LAYOUTS and str(value) == "auto")


def _arrays(values: Mapping[str, Any]) -> tuple[NumPy, dict[str, Any], dict[str, Any]]:
    """Return the first value's library, all values as its arrays, and NumPy copies of those that were not arrays."""
    first, like = next(iter(values.items()))
    arrays, on_host = {}, {}
    library = library_of(type(like)) or NUMPY  # type: ignore[arg-type]
    for role, value in values.items():
        own = library_of(type(value))  # type: ignore[arg-type]
        if own not in (library, None):
            raise BindError(
                f"{argument_name(role)} is a {own.name} and {argument_name(first)} a {library.name}; "
                "pass arrays of one library"
            )
        if own:
            arrays[role] = library.plain(value)
        else:
            on_host[role] = _numbers(role, value)
            arrays[role] = library.from_host(on_host[role], like)
    return library, arrays, on_host


def _numbers(role: str, value: Any) -> Any:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind in "OSU":
        raise BindError(f"{argument_name(role)} is {shown(value)}; pass a NumPy, CuPy or PyTorch array of numbers")
    return array


def _device(library: NumPy, arrays: Mapping[str, Any]) -> str:
    devices = {argument_name(role): library.device(array) for role, array in arrays.items()}
    device, *others = set(devices.values())
    if others:
        places = ", ".join(f"{name} is on {place}" for name, place in devices.items())
        raise BindError(f"{places}; move them to one device")
    if device.partition(":")[0] not in ("cpu", "cuda"):
        raise UnsupportedError(f"the arrays are on {device}; move them to a CPU or a CUDA device")
    return device


def _layouts(library: NumPy, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Each array keeps its memory order, and an activation that is written takes the order of the one that is read."""
    last = {role: runs_along_channels(array.shape, library.strides(array)) for role, array in arrays.items()}
    source = last.get("input", last.get("grad_output"))
    chosen = {"input": source, "output": last.get("grad_output", source), "filter": last.get("filter")}
    return {f"{role}_layout": "channels_last" if each else "channels_first" for role, each in chosen.items()}


def _types(library: NumPy, arrays: Mapping[str, Any], given: Any) -> dict[str, Any]:
    names = {role: library.dtype(array) for role, array in arrays.items()}

    def own(role: str) -> str:
        if names[role] not in ELEMENTS:
            raise DescriptorError(
                f"{argument_name(role)} has type {names[role]}, which cannot be convolved; convert it, or pass for "
                "example dtype='float32'"
            )
        return names[role]

    dtype = element(own(next(iter(names))) if given is None else given)
    types = {"dtype": dtype.name}
    # An explicit dtype applies to the filter too, except that an 8-bit filter keeps its own sign.
    if "filter" in names and (given is None or {dtype.name, names["filter"]} <= {"int8", "uint8"}):
        types["filter_dtype"] = own("filter")
    if "bias" in names and not dtype.is_float:
        types["bias_dtype"] = "float32" if "float" in names["bias"] else "int32"
    elif names.get("bias") == dtype.name:
        types["bias_dtype"] = dtype.name
    return types


def _fusions(arrays: Mapping[str, Any]) -> dict[str, Any]:
    zero_points = [role.removesuffix("_zero_point") for role in arrays if role.endswith("_zero_point")]
    return {"bias": "bias" in arrays, "scaled": "scale" in arrays, "zero_points": zero_points}


def _check_plain(desc: ConvDescriptor) -> None:
    if ranges_in((desc.input_shape, desc.padding)):
        raise DescriptorError("a Size is for create_layer; give a one-shot call numbers, which may change at any time")
    for name in _FOR_LAYERS:
        value = getattr(desc, name)
        if any(value) if isinstance(value, tuple) else value:
            raise DescriptorError(f"{name}={value} needs memory of your own; use create_layer")
    for name in LAYOUTS:
        channels_first = axis_letters(FILTER if name == "filter_layout" else ACTIVATION, len(desc.stride))
        channels_last = channels_first[0] + channels_first[2:] + channels_first[1]
        if str(getattr(desc, name)) not in (channels_first, channels_last):
            raise DescriptorError(
                f"{name}={str(getattr(desc, name))!r} is not the layout of an array; use 'channels_first' or "
                "'channels_last', or create_layer for the others"
            )


def _narrowed(library: NumPy, arrays: Mapping[str, Any], all_roles: Mapping[str, Role]) -> dict[str, Element]:
    """The integer type that each array's values must fit, for the arrays whose own type does not guarantee that."""
    needed = {name: role.element for name, role in all_roles.items()} | zero_point_types(all_roles)
    return {
        name: needed[name]
        for name, array in arrays.items()
        if not (needed[name].is_float or np.can_cast(library.dtype(array), needed[name].dtype))
    }


def _needs_copy(library: NumPy, name: str, role: Role, array: Any, converts: bool) -> bool:
    shape = tuple(array.shape)
    dtype = library.dtype(array)
    argument = argument_name(name)
    if shape != role.shape and not (name in _PER_CHANNEL and shape in ((), (1,))):
        raise BindError(f"{argument} has shape {shape}; this convolution needs {role.shape}")
    is_real = "float" in dtype
    is_whole = "int" in dtype or dtype == "bool"
    may_convert = (converts or len(role.shape) == 1) and (is_whole or (is_real and role.element.is_float))
    if dtype != role.element.name and not may_convert:
        raise BindError(f"{argument} has type {dtype} and this convolution needs {role.element.name}; convert it")
    same = shape == role.shape and dtype == role.element.name
    return not (same and has_strides(shape, library.strides(array), is_channels_last(role)))
