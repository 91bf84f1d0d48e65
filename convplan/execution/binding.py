"""Checks that memory fits a role, and that the memory of a pass does not overlap."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from convplan.codegen.ir.index import ceil_div
from convplan.execution.compiled_layer import CompiledLayer
from convplan.layouts.errors import BindError
from convplan.memory.arrays import Memory, Pin, address, as_array
from convplan.memory.device import Device, device_of
from convplan.memory.readable import native_element
from convplan.memory.tensor import Tensor
from convplan.problem.roles import Role


class Binding(NamedTuple):
    given: Any
    start: int
    size: int  # bytes, from the first to the last
    pin: Pin
    # A slice of channels is only the first `run` bytes of every `period`.
    run: int = 0
    period: int = 0

    def overlaps(self, other: Binding) -> bool:
        if max(self.start, other.start) >= min(self.start + self.size, other.start + other.size):
            return False
        if not self.period or self.period != other.period:
            return True
        distance = (other.start - self.start) % self.period
        return distance < self.run or distance + other.run > self.period


def bind_role(name: str, role: Role, value: Any, device: Device, kind: str = "layer") -> Binding:
    fix = f"convert it with {kind}.tensor({name!r}, value)"
    array = _memory(name, value, device, kind, fix)
    shape = value.shape if isinstance(value, Tensor) else array.shape
    arrangement = role.arrangement
    if shape != role.shape:
        if shape == arrangement.physical_shape and not isinstance(value, Tensor):
            raise BindError(
                f"{name} has the physical shape {shape} of {role.layout}; pass {kind}.wrap({name!r}, value)"
            )
        raise BindError(f"{name} has shape {shape}; this {kind} needs {role.shape}, in logical order")
    if native_element(array, name) != role.element:
        raise BindError(f"{name} has type {array.dtype} and this {kind} needs {role.element.name}; {fix}")
    if isinstance(value, Tensor):
        if array.size and value._form.arrangement.addressing != arrangement.addressing:
            if value.layout.within:
                fix += ", or give the descriptor the slice's layout"
            raise BindError(f"{name} has {value.layout!r} and this {kind} needs {role.layout!r}; {fix}")
    elif array.size and not _has_strides(array, role):
        raise BindError(
            f"{name} is an array with strides {array.strides}, which are not those of {role.layout!r}; {fix}, or use "
            f"{kind}.wrap({name!r}, array) on memory of shape {arrangement.physical_shape}"
        )
    if role.written_by and not array.flags.writeable:
        raise BindError(f"{name} is read-only but is written by {', '.join(role.written_by)}; bind writable memory")
    binding = Binding(value, address(array), array.nbytes, _pin(value, array))
    return _as_slice(binding, role) if role.layout.within and array.size else binding


def _as_slice(binding: Binding, role: Role) -> Binding:
    assert role.layout.within
    channels = role.arrangement.axes[1]
    block_bytes = channels.stride * role.element.size
    run = ceil_div(channels.size, channels.block) * block_bytes
    period = ceil_div(role.layout.within, channels.block) * block_bytes
    return binding._replace(size=(binding.size // run - 1) * period + run, run=run, period=period)


def bind_scratch(value: Any, needed: int, device: Device, kind: str) -> Binding:
    example = f"{device.array_library}.empty({needed}, 'uint8')"
    array = _memory("scratch", value, device, kind, f"bind memory of that device, such as {example}")
    if not (array.flags.writeable and array.flags.forc) or array.dtype.hasobject:
        raise BindError(f"scratch must be writable, contiguous plain memory, such as {example}")
    if array.nbytes < needed:
        raise BindError(f"scratch has {array.nbytes} bytes; no pass needs less than {needed}; see {kind}.scratch_size")
    return Binding(value, address(array), array.nbytes, _pin(value, array))


def checked_addresses(layer: CompiledLayer, memory: Mapping[str, Any]) -> dict[str, int]:
    """The checked addresses for `run_at`. The caller keeps the memory alive, and sees that no result overlaps."""
    return {name: bind_role(name, layer.roles[name], value, layer.device).start for name, value in memory.items()}


def check_overlap(pass_name: str, used: Mapping[str, Binding], written: Mapping[str, Collection[str]]) -> None:
    """Raise if written memory overlaps other memory. `written` maps each role to the roles that it may replace."""
    reaching: list[str] = []  # the roles so far whose memory may reach this far
    for latest in sorted(used, key=lambda name: used[name].start):
        reaching = [name for name in reaching if used[name].start + used[name].size > used[latest].start]
        for name, other in (pair for each in reaching for pair in ((each, latest), (latest, each))):
            ours, theirs = used[name], used[other]
            is_in_place = other in written.get(name, ()) and ours.start == theirs.start
            if name in written and not is_in_place and ours.overlaps(theirs):
                raise BindError(f"{pass_name} writes {name}, whose memory overlaps {other}; bind separate memory")
        reaching.append(latest)


def _memory(name: str, value: Any, device: Device, kind: str, fix: str) -> Memory:
    array = value._memory(name) if isinstance(value, Tensor) else as_array(value, name)
    if (home := device_of(array)) is not device:
        raise BindError(f"{name} is in memory {home.place} and this {kind} runs {device.place}; {fix}")
    return array


def _pin(value: Any, array: Memory) -> Pin:
    return value._pin if isinstance(value, Tensor) else Pin(array)


def _has_strides(array: Memory, role: Role) -> bool:
    # Kernels also touch halos and unused lanes, which lie outside an array of the logical shape.
    arrangement = role.arrangement
    if any(axis.halo or axis.size % axis.block for axis in arrangement.axes):
        return False
    for size, stride, (_, factors) in zip(array.shape, array.strides, arrangement.addressing, strict=True):
        if size > 1 and factors != ((size, stride / array.itemsize),):
            return False
    return True
