"""This machine's numbers for the cost model: those that `convplan calibrate` has saved, or else its family's."""

from __future__ import annotations

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from convplan.codegen.compiling import cache
from convplan.codegen.targets import Target, system
from convplan.codegen.targets.cpu import CpuTarget, host_target
from convplan.layouts.errors import UnsupportedError, shown
from convplan.planning.saved import warn
from convplan.planning.tuning_file import calibration_path
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.solvers.cost.factors import Factors, limits

FORMAT_VERSION = 1
_MOST_BYTES = 1 << 20
_SPEEDS = ("gigahertz", "l3_bytes_per_cycle", "memory_bytes_per_cycle")
_SPEED_LIMITS = 1e-3, 1e3
_FAMILIES = Path(__file__).with_name("families.json")  # by LLVM's name, entries like those that are saved


def built_in(target: CpuTarget) -> CpuTarget:
    """`target`, one of this machine's, with the numbers that ship for its family of processors, if there are any."""
    return dataclasses.replace(target, **_family_fields().get(target.isa, {}))


def calibrated(target: CpuTarget) -> CpuTarget:
    """`target`, one of this machine's, with the numbers saved for it. If those cannot be used, a warning says why."""
    target, file = built_in(target), calibration_path()
    try:
        status = file.stat()
    except OSError:
        return target
    known = _remembered(file, status.st_ino, status.st_mtime_ns, status.st_size)
    if isinstance(known, str):
        warn(f"{file} {known}. It is ignored; run convplan calibrate, or remove it")
        return target
    return dataclasses.replace(target, **known[target.isa]) if target.isa in known else target


def numbers_for(desc: object, target: Target) -> Target:
    """The target to plan `desc` for. Fitted numbers suit only float32 convolutions; others get the general ones."""
    if not isinstance(target, CpuTarget) or (isinstance(desc, ConvDescriptor) and desc.dtype == "float32"):
        return target
    general = {name: getattr(CpuTarget, name) for name in (*_SPEEDS, "fitted", "numbers_from")}
    return dataclasses.replace(target, **general)


def save(target: CpuTarget) -> None:
    """Save the numbers of `target`. Those saved for this machine's other instruction sets are kept."""
    file = calibration_path()
    try:
        entries = _entries(file)
    except (OSError, ValueError):
        entries = {}
    entries[target.isa] = {**{name: getattr(target, name) for name in _SPEEDS}, "factors": dict(target.fitted)}
    text = json.dumps({"version": FORMAT_VERSION, "machine": _machine(), "isas": entries}, indent=1)
    try:
        cache.make_folder(file.parent)
        cache.write_whole(file, f"{text}\n".encode(), mode=0o644, durable=True)
    except OSError as error:
        raise UnsupportedError(f"{file} cannot be written: {error.strerror or error}") from None


def _machine() -> dict[str, Any]:
    target = host_target()
    return {"cpu": system.cpu_name(), "l1": target.l1, "l2": target.l2, "l3": target.l3}


@functools.lru_cache(maxsize=1)
def _remembered(file: Path, *signature: int) -> dict[str, dict[str, Any]] | str:
    """The saved fields of each instruction set's target, or what is wrong with the file. Cached until it changes."""
    try:
        entries = _entries(file)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    except ValueError as error:
        return str(error)
    return _fields(entries, numbers_from=str(file))


@functools.cache
def _family_fields() -> dict[str, dict[str, Any]]:
    family = system.cpu_name()
    return _fields(json.loads(_FAMILIES.read_bytes()).get(family, {}), numbers_from=f"built in for {family}")


def _fields(entries: dict[str, Any], numbers_from: str) -> dict[str, dict[str, Any]]:
    return {
        isa: {name: entry[name] for name in _SPEEDS} | {"fitted": _factors(entry), "numbers_from": numbers_from}
        for isa, entry in entries.items()
    }


def _factors(entry: dict[str, Any]) -> tuple[tuple[str, float], ...]:
    """The saved factors. A factor that the model has since gained keeps its default, and one it lost is dropped."""
    saved = entry["factors"]
    return tuple((field.name, saved[field.name]) for field in dataclasses.fields(Factors) if field.name in saved)


def _entries(file: Path) -> dict[str, Any]:
    """The file's entry for each instruction set. The message of a `ValueError` is worded to follow the file's name."""
    with file.open("rb") as stream:
        text = stream.read(_MOST_BYTES)
    try:
        stored = json.loads(text)
        version = stored["version"]
        if version == FORMAT_VERSION:
            machine, entries = stored["machine"], dict(stored["isas"])
            for entry in entries.values():
                _check(entry)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"is damaged ({f'it lacks {error}' if isinstance(error, KeyError) else error})") from None
    if version != FORMAT_VERSION:
        raise ValueError(f"has version {shown(version)}, and this convplan reads {FORMAT_VERSION}")
    if machine != _machine():
        raise ValueError(f"is for another machine ({machine!r:.100}, and this is {_machine()})")
    return entries


def _check(entry: dict[str, Any]) -> None:
    if not isinstance(entry["factors"], dict):
        raise ValueError(f"factors is {shown(entry['factors'])}")
    numbers = [(name, entry[name], _SPEED_LIMITS) for name in _SPEEDS]
    numbers += [(name, value, limits(name)) for name, value in _factors(entry)]
    for name, value, (least, most) in numbers:
        if type(value) not in (int, float) or not least <= value <= most:
            raise ValueError(f"{name} is {shown(value)}, and not a number from {least:g} to {most:g}")
