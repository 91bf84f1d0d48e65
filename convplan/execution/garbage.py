"""Keeps Python's full garbage collection out of a request.

Planning for a range leaves many objects. Each new size adds a few, and one of them would tip the collector into a pass
over the whole heap: a fifth of a second once PyTorch is loaded. So that pass is made while the caller waits anyway.
"""

from __future__ import annotations

import gc

_PASSES_PER_COLLECTION = 16
_uncollected = 0


def note_passes_for_ranges(count: int) -> None:
    global _uncollected
    _uncollected += count
    if _uncollected >= _PASSES_PER_COLLECTION and gc.isenabled():
        _uncollected = 0
        gc.collect()
