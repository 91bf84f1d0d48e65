"""Zero points are given as int32, but kernels hold them in their tensors' types, so each must fit its own."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from convplan.layouts.elements import Element
from convplan.layouts.errors import BindError
from convplan.memory.device import HOST, Device, transfer
from convplan.problem.roles import Role

if TYPE_CHECKING:
    from convplan.execution.binding import Binding

_ENDING = "_zero_point"


class ZeroPoints(NamedTuple):
    """The zero points in one role's memory that belong to a tensor of type `element`."""

    element: Element
    offsets: Sequence[int] | None = None  # in elements; None for all


def zero_point_types(roles: Mapping[str, Role]) -> dict[str, Element]:
    """The roles that hold zero points, each with the type of its tensor."""
    return {name: roles[name.removesuffix(_ENDING)].element for name in roles if name.endswith(_ENDING)}


def misfit(name: str, values: Iterable[float], element: Element) -> str | None:
    """The error message if one of `values` lies outside the integer type `element`, or else None."""
    count = 1 << 8 * element.size
    least = -count // 2 if element.signed else 0
    most = least + count - 1
    for value in values:
        if not least <= value <= most:
            return f"{name} holds {value}, which must fit {element.name}; give values from {least} to {most}"
    return None


class ZeroPointCheck:
    """Checks the zero points in one handle's bound memory."""

    def __init__(self, by_role: Mapping[str, Sequence[ZeroPoints]], device: Device) -> None:
        self._by_role = by_role
        self._device = device
        self._accepted: dict[str, bytes] = {}  # so that memory which has not changed costs one comparison

    def check(self, bindings: Mapping[str, Binding]) -> None:
        """Raise if a zero point does not fit its type. On a GPU this waits for the current stream."""
        for name, groups in self._by_role.items():
            contents = self._contents(bindings[name]) if name in bindings else None
            if contents is None or contents == self._accepted.get(name):
                continue
            numbers = memoryview(contents).cast("i")
            for element, offsets in groups:
                values = set(numbers) if offsets is None else {numbers[offset] for offset in offsets}
                if fault := misfit(name, values, element):
                    raise BindError(f"{fault}, as a zero point lies in its tensor's type")
            self._accepted[name] = contents

    def _contents(self, binding: Binding) -> bytes | None:
        if self._device is HOST:
            return _host_memory(binding.start, binding.size).raw
        if self._device.is_capturing():  # waiting would ruin the graph
            return None
        copy = ctypes.create_string_buffer(binding.size)
        transfer(self._device, binding.start, HOST, ctypes.addressof(copy), binding.size)
        return copy.raw


@functools.lru_cache(maxsize=1024)  # every `execute` comes here
def _host_memory(start: int, size: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * size).from_address(start)
