"""Where saved tuning and the calibration lie. A warm start needs only this much of them, and so imports no planner."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from convplan.codegen.compiling import cache

MAX_BYTES = 16 << 20


def path() -> Path:
    return cache.folder() / "tuning.json"


def calibration_path() -> Path:
    return cache.folder() / "calibration.json"


def fingerprint() -> str:
    """A digest of the saved tuning, for the keys of cache entries that depend on it."""
    return _digest(path())


def calibration_fingerprint() -> str:
    return _digest(calibration_path())


def _digest(file: Path) -> str:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return hashlib.sha256(stream.read(MAX_BYTES + 1)).hexdigest()
    return ""
