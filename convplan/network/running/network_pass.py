"""The compiled steps of one pass as a single `CompiledPass`, which knows where each of their operands lies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from convplan.codegen.ir.index import round_up
from convplan.codegen.ir.program import CACHE_LINE
from convplan.codegen.ir.sizes import Sizes
from convplan.execution.compiled_pass import Addresses, CompiledPass, Launch
from convplan.memory.arrays import Memory, address
from convplan.memory.device import HOST, Device, transfer
from convplan.memory.readable import readable
from convplan.memory.sides import Copy
from convplan.network.building.graph import SAVED
from convplan.network.running.launch import CompiledStep, NetworkLaunch
from convplan.network.scheduling import arena
from convplan.network.scheduling.places import Block
from convplan.network.scheduling.steps import Step

_CONSTANTS = ""  # stands for their memory beside the roles, none of which can have this name
_BYTE = np.dtype("uint8")


class Constants:
    """All of them in one allocation, which the system can give large pages."""

    def __init__(self, steps: Sequence[Step], device: Device, threads: int) -> None:
        places = {place.block: place for step in steps for place in step.reads.values() if place.block.constant}
        self.device = device
        self.offsets, size, _ = arena.side_by_side(places)
        self.memory: Memory = HOST.allocate((size,), _BYTE, zeroed=True)
        for block, place in places.items():
            assert block.constant
            array, side = readable(block.constant.data, "a constant")
            to = address(self.memory) + self.offsets[block]
            HOST.copy(Copy(side, place.form.side, None, threads), address(array), to)
        if device is not HOST and size:
            on_host, self.memory = self.memory, device.allocate((size,), _BYTE, zeroed=False)
            transfer(HOST, address(on_host), device, address(self.memory), size)


class NetworkPass(CompiledPass):
    """The steps of one pass. Its scratch holds the arena, and after that the scratch that the steps share."""

    def __init__(
        self, steps: Sequence[CompiledStep], temporary: arena.Arena, saved: arena.Arena, constants: Constants
    ) -> None:
        self.steps = steps
        self.arena = temporary
        self.device = constants.device
        self._constants = constants
        self._constants_at = address(constants.memory)
        self._arena_size = arena_size = round_up(temporary.size, CACHE_LINE)

        def locate(block: Block) -> tuple[str, int]:
            if block.role is not None:
                return block.role, 0
            if block.constant:
                return _CONSTANTS, constants.offsets[block]
            return (SAVED, saved.offsets[block]) if block in saved.offsets else ("scratch", temporary.offsets[block])

        # For each step and each of its roles: whose memory that lies in, and how far in.
        self._general_operands: list[dict[str, tuple[str, int]]] = []
        self._users: dict[str, set[int]] = defaultdict(set)  # of each memory
        for number, each in enumerate(steps):
            operands = {"scratch": ("scratch", arena_size)}
            for role, place in each.step.places.items():
                memory, offset = locate(place.block)
                operands[role] = memory, offset + place.offset
            self._general_operands.append(operands)
            for memory, _ in operands.values():
                self._users[memory].add(number)
        self._users.pop(_CONSTANTS, None)
        self.sizes = Sizes()
        self._take_sizes(self.sizes)
        for code, addresses in self.parts({}):
            code.prepare(addresses, changed=addresses)

    def _take_sizes(self, sizes: Sizes) -> None:
        sizes.all_of(list(self.arena.offsets.values()))  # from the lowest up, since each is worked out from those below
        self.steps = [each._replace(code=each.code.at(sizes)) for each in self.steps]
        self._operands = [
            {role: (memory, sizes.of(offset)) for role, (memory, offset) in operands.items()}
            for operands in self._general_operands
        ]
        self.scratch_size = CACHE_LINE + sizes.of(self._arena_size) + max(each.code.scratch_size for each in self.steps)
        self._pointed_at: dict[str, int] = {}

    def prepare(self, addresses: Addresses, changed: Collection[str]) -> None:
        for code, own in self.parts(addresses):
            code.prepare(own, changed=())

    def point(self, addresses: Addresses) -> None:
        """Only the steps whose memory has moved are touched."""
        before, self._pointed_at = self._pointed_at, {}  # so that an interruption leaves nothing half done
        moved = [users for memory, users in self._users.items() if addresses[memory] != before.get(memory)]
        bases = self._bases(addresses)
        for number in set().union(*moved):
            self.steps[number].code.point(self._addresses_of(number, bases))
        self._pointed_at = dict(addresses)

    def parts(self, addresses: Addresses) -> list[tuple[CompiledPass, Addresses]]:
        bases = self._bases(addresses)
        return [(each.code, self._addresses_of(number, bases)) for number, each in enumerate(self.steps)]

    @classmethod
    def chain(cls, passes: Sequence[NetworkPass]) -> Launch:
        return NetworkLaunch([step for each in passes for step in each.steps], passes[0].device)

    def _bases(self, addresses: Addresses) -> dict[str, int]:
        bases = {**addresses, _CONSTANTS: self._constants_at}
        if "scratch" in bases:
            bases["scratch"] = round_up(bases["scratch"], CACHE_LINE)
        return bases

    def _addresses_of(self, number: int, bases: Addresses) -> Addresses:
        operands = self._operands[number]
        return {role: bases[memory] + offset for role, (memory, offset) in operands.items() if memory in bases}
