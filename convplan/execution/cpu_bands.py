"""Runs a chain of layers in bands: each work item runs several single-threaded kernels in turn."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from convplan.codegen.cpu.kernel import KernelOutline
from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import round_up
from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.runtime.pool import JobStep
from convplan.codegen.runtime.turns import Slot, Turn, Turns
from convplan.execution.compiled_pass import Addresses
from convplan.execution.cpu_pass import CpuCode, CpuPass, KernelImage, Linker, Signature
from convplan.layouts.memo import cached_property
from convplan.memory.device import Device
from convplan.memory.scratch import ScratchMap

_GAP = 4096  # between two threads' memory, so that neither's prefetcher takes the other's lines


class Part(NamedTuple):
    """One kernel's share of a work item."""

    kernel: int  # its number in the image
    operands: Mapping[str, tuple[str, int]]  # for each of its roles: a base and an offset


class BandsImage(NamedTuple):
    kernels: Sequence[KernelImage]
    items: Sequence[Sequence[Part]]
    roles: Sequence[str]
    private_size: int  # each thread's own bytes, which hold every operand whose base is not in `roles`
    threads: int
    thread_bytes: int = 0  # these two as in `KernelImage`
    joins: bool = False

    def load(self, device: Device, flushes: bool) -> CpuBands:
        return CpuBands(self, flushes)


def thread_bytes_of(image: BandsImage) -> int:
    """The scratch of one thread: the bands' activations, and then the scratch of any one kernel."""
    largest = max(ScratchMap(KernelOutline(each.code).buffers, 1, Sizes()).size for each in image.kernels)
    return max(round_up(image.private_size + largest, CACHE_LINE) + _GAP, image.thread_bytes)


class CpuBands(CpuCode):
    batch = 1

    def __init__(self, image: BandsImage, flushes: bool, linker: Linker | None = None) -> None:
        self._kernels = [CpuPass(kernel, flushes, linker) for kernel in image.kernels]
        self._signatures = [each.signature() for each in self._kernels]
        self.operands = {self._kernels[part.kernel]: part.operands for item in image.items for part in item}
        self._roles, self._private_size = image.roles, image.private_size
        self._per_thread = thread_bytes_of(image)
        self.scratch_size = image.threads * self._per_thread
        self.most_threads = self.useful_threads = image.threads
        self.flushes, self.joins = flushes, image.joins
        self._items, self.bases = image.items, [*image.roles, "scratch"]

    @property
    def turns(self) -> list[list[Turn]]:
        """Those of each work item."""
        return [[turn for part in item for turn in self._turns(part)] for item in self._items]

    @cached_property
    def _call(self) -> Turns:  # type: ignore[override]
        return Turns(self.turns, self.bases)

    def _take_sizes(self, sizes: Sizes) -> None:
        """Bands have fixed sizes, so the copy only needs arguments of its own."""
        self._call = self._call.twin()

    def prepare(self, addresses: Addresses, changed: Collection[str]) -> None:
        for code, operands in self.operands.items():
            own = {role: addresses[name] for role, (name, _) in operands.items() if name in addresses}
            code.prepare(own, [role for role in own if operands[role][0] in changed])

    def _buffer_addresses(self, addresses: Addresses) -> Addresses:
        return addresses

    def signature(self) -> Signature:
        return Signature(self._call.slots(), self.scratch_size)

    def steps_at(self, sizes: Sizes, arguments: int) -> list[JobStep]:
        return [step._replace(arguments=arguments) for step in self.steps()]

    def _turns(self, part: Part) -> list[Turn]:
        code, slots = self._kernels[part.kernel], []
        for slot in self._signatures[part.kernel].slots:
            if slot.base is None:
                slots.append(slot)
            elif slot.base == "scratch":
                slots.append(Slot("scratch", self._private_size + slot.offset, self._per_thread))
            else:
                role, offset = part.operands[slot.base]
                slots.append(Slot(role, offset) if role in self._roles else Slot("scratch", offset, self._per_thread))
        return [Turn(step, slots) for step in code.steps()]
