"""Where a program's temporary buffers lie in one stretch of scratch memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from convplan.codegen.cpu.kernel import Argument
from convplan.codegen.ir.access import CACHE_LINE, Buffer
from convplan.codegen.ir.sizes import Sizes, bounds


def private_bytes(buffers: Iterable[Buffer | Argument]) -> int:
    """What one thread needs for itself, at any sizes."""
    return sum(bounds(buffer.bytes)[1] for buffer in buffers if buffer.home == "private")


class ScratchMap:
    """Each thread has `thread_bytes` for its private buffers. The shared ones follow those of the last thread."""

    def __init__(
        self, buffers: Sequence[Buffer | Argument], threads: int, sizes: Sizes | None, thread_bytes: int = 0
    ) -> None:
        """Without `sizes`, the offsets and the size are formulas."""
        self.thread_bytes = max(thread_bytes, private_bytes(buffers))
        self._offsets: dict[str, int] = {}
        private, size = 0, threads * self.thread_bytes
        for buffer in buffers:
            if buffer.home == "private":
                self._offsets[buffer.name] = private
                private += private_bytes([buffer])
            elif buffer.home == "shared":
                self._offsets[buffer.name] = size
                size += sizes.of(buffer.bytes) if sizes else buffer.bytes
        self.size = size + CACHE_LINE - 1 if size != 0 else 0  # with room to align it

    def addresses(self, scratch: int) -> dict[str, int]:
        scratch += -scratch % CACHE_LINE
        return {name: scratch + offset for name, offset in self._offsets.items()}
