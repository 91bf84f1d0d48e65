"""Where a program's temporary buffers lie in one stretch of scratch memory."""

from __future__ import annotations

from collections.abc import Iterable

from convplan.codegen.cpu.kernel import Argument
from convplan.codegen.ir.access import CACHE_LINE, Buffer
from convplan.codegen.ir.sizes import Sizes


class ScratchMap:
    def __init__(self, buffers: Iterable[Buffer | Argument], threads: int, sizes: Sizes | None) -> None:
        """Without `sizes`, the offsets and the size are formulas."""
        self._offsets = {}
        size = 0
        for buffer in buffers:
            if buffer.home in ("shared", "private"):
                self._offsets[buffer.name] = size
                size += (sizes.of(buffer.bytes) if sizes else buffer.bytes) * (
                    threads if buffer.home == "private" else 1
                )
        self.size = size + CACHE_LINE - 1 if size != 0 else 0  # with room to align it

    def addresses(self, scratch: int) -> dict[str, int]:
        scratch += -scratch % CACHE_LINE
        return {name: scratch + offset for name, offset in self._offsets.items()}
