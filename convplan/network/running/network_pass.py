"""The compiled steps of one pass as a single `CompiledPass`, which knows where each of their operands lies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import round_up
from convplan.codegen.ir.sizes import Sizes
from convplan.execution.compiled_pass import Addresses, CompiledPass, Launch
from convplan.execution.cpu_pass import CpuCode
from convplan.layouts.memo import cached_property
from convplan.memory.arrays import Memory, address
from convplan.memory.device import Device
from convplan.network.running.image import CONSTANTS, PassImage
from convplan.network.running.launch import NetworkLaunch, is_timing
from convplan.network.running.step_table import StepTable, TableJob


class NetworkPass(CompiledPass):
    """The steps of one pass. Its scratch holds the arena, followed by the scratch that the steps share."""

    def __init__(self, image: PassImage, constants: Memory, device: Device, flushes: bool) -> None:
        self.image, self.device = image, device
        self._loaded = device.load_each(lambda step: step.code.load(device, flushes), image.steps)
        for code, step in zip(self._loaded, image.steps, strict=True):
            code.report = step.report
        self._constants, self._constants_at = constants, address(constants)
        self._users: dict[str, set[int]] = defaultdict(set)  # for each base, the steps that use it
        for number, step in enumerate(image.steps):
            for base, _ in step.operands.values():
                self._users[base].add(number)
        self._users.pop(CONSTANTS, None)
        on_cpu = [each for each in self._loaded if isinstance(each, CpuCode)]
        self._table = StepTable(image, on_cpu) if on_cpu else None
        self.sizes = Sizes()
        self._measure()
        for number, code in enumerate(self._loaded):
            constants_of_step = self._addresses_of(number, self._bases({}))
            code.prepare(constants_of_step, changed=constants_of_step)

    @cached_property
    def steps(self) -> list[CompiledPass]:
        return [each.at(self.sizes) for each in self._loaded]

    @cached_property
    def _operands(self) -> list[dict[str, tuple[str, int]]]:
        return [
            {role: (base, self.sizes.of(offset)) for role, (base, offset) in step.operands.items()}
            for step in self.image.steps
        ]

    @cached_property
    def _table_job(self) -> TableJob | None:
        return TableJob(self._table, self.sizes) if self._table else None

    def _take_sizes(self, sizes: Sizes) -> None:
        for name in ("steps", "_operands", "_table_job"):
            vars(self).pop(name, None)
        self._measure()

    def _measure(self) -> None:
        self.sizes.all_of(self.image.offsets)  # `sizes` remembers them for the operands
        needs = self._table.scratch_sizes if self._table else [each.scratch_size for each in self.steps]
        self.scratch_size = CACHE_LINE + self.sizes.of(self.image.arena_size) + max(map(self.sizes.of, needs))
        self._pointed_at: dict[str, int] = {}

    def run_at(self, addresses: Addresses, stream: Any = None) -> None:
        if self._table_job and not is_timing():
            self._table_job.run(self._bases(addresses))
        else:
            super().run_at(addresses, stream)

    def prepare(self, addresses: Addresses, changed: Collection[str]) -> None:
        """Filters were prepared on loading, but a GPU's steps compile here, for how their memory is aligned."""
        for code, own in self.parts(addresses):
            code.prepare(own, changed=())

    def point(self, addresses: Addresses) -> None:
        """Point the steps at this memory. Only the steps whose memory has moved are touched."""
        before, self._pointed_at = self._pointed_at, {}  # so that an interruption leaves nothing half done
        moved = [users for base, users in self._users.items() if addresses[base] != before.get(base)]
        bases = self._bases(addresses)
        for number in set().union(*moved):
            self.steps[number].point(self._addresses_of(number, bases))
        self._pointed_at = dict(addresses)

    def parts(self, addresses: Addresses) -> list[tuple[CompiledPass, Addresses]]:
        bases = self._bases(addresses)
        return [(each, self._addresses_of(number, bases)) for number, each in enumerate(self.steps)]

    @classmethod
    def chain(cls, passes: Sequence[NetworkPass]) -> Launch:
        return NetworkLaunch([step for each in passes for step in each.steps], passes[0].device)

    def _bases(self, addresses: Addresses) -> dict[str, int]:
        bases = {**addresses, CONSTANTS: self._constants_at}
        if "scratch" in bases:
            bases["scratch"] = round_up(bases["scratch"], CACHE_LINE)
        return bases

    def _addresses_of(self, number: int, bases: Addresses) -> Addresses:
        operands = self._operands[number]
        return {role: bases[base] + offset for role, (base, offset) in operands.items() if base in bases}
