"""Where saved tuning lies. A warm start needs only this much of it, and so imports no planner."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from convplan.codegen.compiling import cache

MAX_BYTES = 16 << 20


def path() -> Path:
    return cache.folder() / "tuning.json"


def fingerprint() -> str:
    """A digest of the saved tuning, for the keys of cache entries that depend on it."""
    with contextlib.suppress(OSError), path().open("rb") as stream:
        return hashlib.sha256(stream.read(MAX_BYTES + 1)).hexdigest()
    return ""
