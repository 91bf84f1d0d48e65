"""Makes sure that there is memory for a call into LLVM, which ends the process when an allocation fails.

Memory is mapped and given back untouched, which takes microseconds.
"""

from __future__ import annotations

import contextlib
import mmap

# When a heap is full, glibc maps 128 MiB to start another. If it cannot, even the smallest allocation takes a page.
_FIXED_BYTES = (128 + 8) << 20
# Compiling was measured to take 2 MiB and up to 35 bytes for each byte of IR. Linking takes less.
_BYTES_PER_SOURCE_BYTE = 200
# The system also limits the number of mappings, and loaded code takes a few.
_MAPPINGS = 8
# Unloading makes a few small allocations before it frees any.
_UNLOAD_BYTES = 2 << 20


def require_headroom(task: str, source_bytes: int = 0) -> None:
    """Raise MemoryError unless LLVM could take what it needs for this much IR or object code."""
    size = _FIXED_BYTES + _BYTES_PER_SOURCE_BYTE * source_bytes
    try:
        with _private_memory(size), contextlib.ExitStack() as held:
            for _ in range(_MAPPINGS):
                held.enter_context(mmap.mmap(-1, mmap.PAGESIZE))  # shared, so that they do not merge into one
    except OSError as error:
        raise MemoryError(
            f"there is no room to {task}: the system would not map {size >> 20} MiB ({error.strerror}); "
            "free some memory or layers, or raise the process's limit"
        ) from None


def has_room_to_unload() -> bool:
    try:
        _private_memory(_UNLOAD_BYTES).close()
    except (OSError, MemoryError):
        return False
    return True


def _private_memory(size: int) -> mmap.mmap:
    """Map private memory, which counts against the same limits as a heap."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
