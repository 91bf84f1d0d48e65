"""Checks that memory fits a role, and that the memory of a pass does not overlap."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from convplan.codegen.cuda.gpu import Gpu
from convplan.layouts.errors import BindError
from convplan.memory.arrays import Memory, Pin, address, as_array, gpu_of
from convplan.memory.tensor import Tensor, native_element
from convplan.problem.roles import Role


class Binding(NamedTuple):
    given: Any
    start: int
    size: int  # bytes
    pin: Pin


def bind_role(name: str, role: Role, value: Any, gpu: Gpu | None) -> Binding:
    fix = f"convert it with layer.tensor({name!r}, value)"
    array = _memory(name, value, gpu, fix)
    shape, arrangement = value.shape if isinstance(value, Tensor) else array.shape, role.arrangement
    if shape != role.shape:
        if shape == arrangement.physical_shape and not isinstance(value, Tensor):
            raise BindError(f"{name} has the physical shape {shape} of {role.layout}; pass layer.wrap({name!r}, value)")
        raise BindError(f"{name} has shape {shape}; this layer needs {role.shape}, in logical order")
    if native_element(array, name) != role.element:
        raise BindError(f"{name} has type {array.dtype} and this layer needs {role.element.name}; {fix}")
    if isinstance(value, Tensor):
        if array.size and value._form.arrangement.addressing != arrangement.addressing:
            raise BindError(f"{name} has {value.layout!r} and this layer needs {role.layout!r}; {fix}")
    elif array.size and not _has_strides(array, role):
        raise BindError(
            f"{name} is an array with strides {array.strides}, which are not those of {role.layout!r}; {fix}, or use "
            f"layer.wrap({name!r}, array) on memory of shape {arrangement.physical_shape}"
        )
    if role.written_by and not array.flags.writeable:
        raise BindError(f"{name} is read-only but is written by {', '.join(role.written_by)}; bind writable memory")
    return Binding(value, address(array), array.nbytes, _pin(value, array))


def bind_scratch(value: Any, needed: int, gpu: Gpu | None) -> Binding:
    example = f"{'cupy' if gpu else 'numpy'}.empty({needed}, 'uint8')"
    array = _memory("scratch", value, gpu, f"bind memory of that device, such as {example}")
    if not (array.flags.writeable and array.flags.forc) or array.dtype.hasobject:
        raise BindError(f"scratch must be writable, contiguous plain memory, such as {example}")
    if array.nbytes < needed:
        raise BindError(f"scratch has {array.nbytes} bytes; no pass needs less than {needed}; see layer.scratch_size")
    return Binding(value, address(array), array.nbytes, _pin(value, array))


def check_overlap(pass_name: str, used: Mapping[str, Binding], written: Collection[str]) -> None:
    for name in written:
        ours = used[name]
        for other, theirs in used.items():
            in_place = (name, other) == ("output", "residual") and ours.start == theirs.start
            if (
                other != name
                and not in_place
                and max(ours.start, theirs.start) < min(ours.start + ours.size, theirs.start + theirs.size)
            ):
                raise BindError(f"{pass_name} writes {name}, whose memory overlaps {other}; bind separate memory")


def _memory(name: str, value: Any, gpu: Gpu | None, fix: str) -> Memory:
    array = value._memory(name) if isinstance(value, Tensor) else as_array(value, name)
    if (holder := gpu_of(array)) is not gpu:
        here, there = (f"on {each.name}" if each else "on the host" for each in (gpu, holder))
        raise BindError(f"{name} is in memory {there} and this layer runs {here}; {fix}")
    return array


def _pin(value: Any, array: Memory) -> Pin:
    return value._pin if isinstance(value, Tensor) else Pin(array)


def _has_strides(array: Memory, role: Role) -> bool:
    # A logical array cannot vouch for the memory of a halo or of unused lanes.
    for axis, (_, factors), stride in zip(
        role.arrangement.axes, role.arrangement.addressing, array.strides, strict=True
    ):
        if (
            axis.halo
            or axis.size % axis.block
            or (axis.size > 1 and factors != ((axis.size, stride / array.itemsize),))
        ):
            return False
    return True
