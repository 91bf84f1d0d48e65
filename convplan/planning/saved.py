"""Saved tuning: one JSON file of measured plans, keyed by problem, target and threads."""

from __future__ import annotations

import functools
import json
import math
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from convplan.codegen.compiling import cache
from convplan.codegen.ir.sizes import Sizes, ranges_in
from convplan.layouts.errors import ConvPlanError, DescriptorError, UnsupportedError, shown
from convplan.planning.plan import Plan
from convplan.planning.planner import PassPlanner
from convplan.planning.tuning_file import MAX_BYTES, path

FORMAT_VERSION = 1
_LOCK_SECONDS = 30
_KEY = {"problem": dict, "pass": str, "algorithm": str, "constant_filter": bool, "target": dict, "threads": int}
_TARGET = ("isa", "features", "l1", "l2", "l3", "multiprocessors")


class TuningWarning(UserWarning):
    """Saved tuning could not be used or written, or the tuner had to leave out a plan."""


class TunedPlan(NamedTuple):
    key: Mapping[str, Any]
    knobs: Mapping[str, Any]
    seconds: float
    speedup: float  # the gain over the heuristics' choice, from timing the two alternately

    @property
    def identity(self) -> str:
        return _identity(self.key)


def key_for(planner: PassPlanner) -> dict[str, Any]:
    target = {name: getattr(planner.target, name) for name in _TARGET if hasattr(planner.target, name)}
    target["features"] = " ".join(sorted(target["features"]))
    problem = planner.operation.key()
    if ranges := planner.operation.ranges:
        # The largest values tell where each size stands, whatever a later version makes of its formulas.
        largest = Sizes({each.name: each.most for each in ranges}).fixed(problem)
        varying = {f"largest_{name}": largest[name] for name, value in problem.items() if ranges_in(value)}
        problem = Sizes().fixed(problem) | varying | {"ranges": ranges}
    if planner.input_density is not None:
        problem["input_density"] = planner.input_density
    if planner.precision != "highest":
        problem["precision"] = planner.precision
    if planner.reproducible:
        problem["reproducible"] = True
    values = problem, planner.pass_name, planner.algorithm, planner.constant_filter, target, planner.threads
    return dict(zip(_KEY, values, strict=True))


def find(planner: PassPlanner) -> TunedPlan | None:
    """The saved tuning for this pass, if any. If it cannot be used, a warning says why."""
    file = path()
    try:
        status = file.stat()
    except OSError:
        return None
    known = _remembered(file, status.st_ino, status.st_mtime_ns, status.st_size)
    if isinstance(known, str):
        warn(f"{known}. The heuristics take over")
    elif known and (entry := known.get(_identity(key_for(planner)))):
        try:
            _check(planner, entry.knobs)
        except ConvPlanError as error:
            layer = planner.operation.descriptor
            warn(f"{file} is stale for {planner.pass_name} of {layer} ({error}); tune that layer again")
        else:
            return entry
    return None


def entries() -> list[TunedPlan]:
    return read(path()) if os.path.exists(path()) else []


def read(file: Path) -> list[TunedPlan]:
    try:
        with file.open("rb") as stream:
            text = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise DescriptorError(f"{file} cannot be read: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise DescriptorError(f"{file} is larger than the {MAX_BYTES >> 20} MiB that saved tuning may take")
    try:
        stored = json.loads(text)
        if (version := stored["version"]) == FORMAT_VERSION:
            return [_entry(number, each) for number, each in enumerate(stored["entries"], 1)]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DescriptorError(f"{file} is damaged or is not saved tuning ({cause}); mend or remove it") from None
    fix = "upgrade convplan" if isinstance(version, int) and version > FORMAT_VERSION else "remove it and tune again"
    raise DescriptorError(f"{file} has version {shown(version)} and this convplan reads {FORMAT_VERSION}; {fix}")


def merge(file: Path, added: Iterable[TunedPlan], *, replace: bool = False) -> int:
    """Add entries to a file, and count those that went in. Where two have the same key, the larger speed-up stays."""
    import filelock  # slow to import, and only writers need it

    file = Path(os.path.realpath(file))
    try:
        cache.make_folder(cache.folder())
        with filelock.FileLock(cache.folder() / "tuning.lock", _LOCK_SECONDS):
            kept, changed = {entry.identity: entry for entry in (read(file) if file.exists() else [])}, 0
            for entry in added:
                if replace or entry.identity not in kept or entry.speedup > kept[entry.identity].speedup:
                    kept[entry.identity], changed = entry, changed + 1
            text = _written(kept[identity] for identity in sorted(kept))
            if len(text) > MAX_BYTES:
                raise DescriptorError(f"{file} would outgrow {MAX_BYTES >> 20} MiB; move it away to start another")
            cache.write_whole(file, text, mode=0o644, durable=True)
    except OSError as error:  # this includes a timeout of the lock
        raise UnsupportedError(f"{file} cannot be written: {error.strerror or error}") from None
    return changed


def export_tuning(file: str | os.PathLike[str]) -> int:
    """Merge the saved tuning into `file`, and return how many entries that added or improved."""
    return merge(as_path(file), entries())


def import_tuning(*files: str | os.PathLike[str]) -> int:
    """Merge exported files into the saved tuning, and return how many entries that added or improved."""
    added = []
    for file in files:
        added += read(as_path(file))
    return merge(path(), added)


def warn(message: str) -> None:
    warnings.warn(message, TuningWarning, stacklevel=2)


def _check(planner: PassPlanner, knobs: Mapping[str, Any]) -> None:
    """Raise unless the knobs are valid. Success is cached, so that a cached pass need not import the solvers."""

    def check() -> bytes:
        planner.eligible(knobs)
        return b""

    cache.cached(("is valid", planner.key, knobs), check)


@functools.lru_cache(maxsize=1)
def _remembered(file: Path, *signature: int) -> dict[str, TunedPlan] | str:
    """The file's entries, or what is wrong with it. The result is cached until the file changes."""
    try:
        return {entry.identity: entry for entry in read(file)}
    except ConvPlanError as error:
        return str(error)


def _identity(key: Mapping[str, Any]) -> str:
    return json.dumps(key, sort_keys=True, default=str)  # a Layout is written as its tag


def _entry(number: int, stored: Any) -> TunedPlan:
    for name, kind in (_KEY | {"knobs": dict}).items():
        if type(stored[name]) is not kind:
            raise ValueError(f"entry {number} has {name} {stored[name]!r:.60}")
    for name in ("seconds", "speedup"):
        if type(stored[name]) not in (int, float) or not 0 < stored[name] < math.inf:
            raise ValueError(f"entry {number} has {name} {stored[name]!r:.60}")
    knobs = Plan({stored["pass"]: stored["knobs"]}).knobs(stored["pass"])
    return TunedPlan({name: stored[name] for name in _KEY}, knobs, stored["seconds"], stored["speedup"])


def _written(listed: Iterable[TunedPlan]) -> bytes:
    """The file's text. It has one entry to a line, which suits grep and diff."""
    lines = (
        json.dumps({**key, "knobs": knobs, "seconds": seconds, "speedup": speedup}, default=str)
        for key, knobs, seconds, speedup in listed
    )
    return (f'{{"version": {FORMAT_VERSION}, "entries": [\n' + ",\n".join(lines) + "\n]}\n").encode()


def as_path(file: Any) -> Path:
    if not isinstance(file, str | os.PathLike) or "\0" in str(file):
        raise DescriptorError(f"{file!r:.60} is not the name of a file; pass a string or a Path")
    return cache.with_home(file)
