"""A `NetworkImage` loaded on a device, without any bound memory. `Network` adds checked binding to it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TypeAlias

from convplan.codegen.ir.sizes import Sizes
from convplan.layouts.elements import UINT8
from convplan.memory.arrays import Array, Memory, address
from convplan.memory.device import HOST, Device, transfer
from convplan.memory.readable import readable
from convplan.memory.sides import Copy
from convplan.network.running.image import ConstantSource, Derivation, NetworkImage
from convplan.network.running.network_pass import NetworkPass
from convplan.problem.roles import roles_at

Allocator: TypeAlias = Callable[[int], Memory]  # gives that many bytes on a GPU, in place of CuPy's pool

_MOST_PARTIAL = 16  # sets of outputs whose bwd a network keeps


class CompiledNetwork:
    # For a network with bwd: compiles one that takes the gradients of only these outputs.
    compile_bwd: Callable[[frozenset[str]], CompiledNetwork]

    def __init__(
        self,
        image: NetworkImage,
        arrays: Sequence[Array],
        device: Device,
        flushes: bool,
        allocate: Allocator | None = None,
    ) -> None:
        """`arrays` are the graph's constants, which the image refers to by number."""
        self.image, self.device, self.roles = image, device, image.roles
        self.constants = constants = loaded_constants(image, arrays, device, allocate=allocate)
        self.passes = {name: NetworkPass(each, constants, device, flushes) for name, each in image.passes.items()}
        self._general: CompiledNetwork | None = None  # the network that `at` was called on, if any
        self._partial: dict[frozenset[str], CompiledNetwork] = {}

    def at(self, sizes: Sizes) -> CompiledNetwork:
        """The same code and constants, for other run-time sizes."""
        other = copy.copy(self)
        other.passes = {name: each.at(sizes) for name, each in self.passes.items()}
        other.roles = roles_at(self.roles, sizes)
        other._general, other._partial = self, {}
        return other

    def bwd_from(self, outputs: frozenset[str]) -> CompiledNetwork:
        """A network whose bwd follows this one's fwd, and takes the gradients of only these outputs."""
        if all(reached <= outputs for reached in self.image.reach.of_inputs.values()):
            return self
        other = self._partial.get(outputs)
        if other is None:
            if self._general:
                other = self._general.bwd_from(outputs).at(self.passes["bwd"].sizes)
            else:
                other = self.compile_bwd(outputs)
                assert other.image.saved_layout == self.image.saved_layout
            self._partial = {**dict(list(self._partial.items())[1 - _MOST_PARTIAL :]), outputs: other}
        return other


def loaded_constants(
    image: NetworkImage,
    arrays: Sequence[Array],
    device: Device,
    runs_here: bool = True,
    allocate: Allocator | None = None,
) -> Memory:
    """All constants in their kernels' layouts. They share one allocation, which the system can give large pages."""
    on_host, loaded = HOST.allocate((image.constant_bytes,), UINT8.dtype, zeroed=True), []
    for source, offset, destination, packing in image.constants:
        array, side = readable(_values(source, arrays), "a constant", may_be_unaligned=True)
        start, to = address(array), address(on_host) + offset
        if runs_here and packing and packing.source == side:
            loaded.append(packing.code.load(HOST, flushes=False))  # kept, so that equal kernels load once
            loaded[-1].run_at({"source": start + side.origin, "destination": to + destination.origin, "scratch": 0})
        else:
            HOST.copy(Copy(side, destination, None, image.threads), start, to)
    if device is HOST or not image.constant_bytes:
        return on_host
    memory = allocate(on_host.size) if allocate else device.allocate(on_host.shape, UINT8.dtype, zeroed=False)
    transfer(HOST, address(on_host), device, address(memory), image.constant_bytes)
    return memory


def _values(source: ConstantSource, arrays: Sequence[Array]) -> Array:
    if isinstance(source, Derivation):
        return source.function(*(_values(operand, arrays) for operand in source.operands))
    return arrays[source] if isinstance(source, int) else source
