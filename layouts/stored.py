"""Pickles of convplan's values. Each is a call of `convplan.restore` with a public name, a version and a state.

So a pickle names no module of ours, and classes can move. When the state of a kind changes, add a step to
`MIGRATIONS`, which raises its version.
"""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from convplan.layouts.errors import UnsupportedError, shown
from convplan.layouts.migrations import MIGRATIONS, State

Class = TypeVar("Class", bound=type)
KINDS: dict[str, Any] = {}  # the classes that have been imported, by their stored names
_NAMES: dict[type, str] = {}


def stored(name: str) -> Callable[[Class], Class]:
    """Pickle instances of this class under `name`, which must never change.

    The first word of `name` is a path in `convplan` whose import defines the class, such as "workbench.Profile".
    The state is the fields, unless the class has `_state()` and `_from_state(**state)`.
    """

    def register(kind: Any) -> Any:
        KINDS[name], _NAMES[kind] = kind, name
        if hasattr(kind, "_state"):
            kind.__reduce__ = lambda value: reduced(name, value._state())
        else:  # for this class alone, since a user's subclass may have more fields
            copyreg.pickle(kind, lambda value: reduced(name, _fields_of(value)))
        if name in MIGRATIONS:  # a pickle from before versions names the class itself, and calls this
            kind.__setstate__ = lambda value, state: value.__dict__.update(_migrated(name, 0, state))
        return kind

    return register


def reduced(name: str, state: State) -> tuple[Any, ...]:
    """What `__reduce__` returns for a value of this kind."""
    return restore, (name, _version(name), state)


def arguments_of_restore(value: Any) -> tuple[str, int, State] | None:
    """What `restore` makes this value from, or None if its class is not stored."""
    if (name := _NAMES.get(type(value))) is None:
        return None
    return name, _version(name), value._state() if hasattr(value, "_state") else _fields_of(value)


def restore(name: str, version: int, state: State) -> Any:
    """Rebuild a pickled value. `pickle` calls this; programs have no need to."""
    kind = kind_named(name)
    if version > _version(name):
        raise UnsupportedError(
            f"this {name} has version {version} and convplan reads up to {_version(name)}; upgrade convplan"
        )
    state = _migrated(name, version, state)
    if hasattr(kind, "_from_state"):
        return kind._from_state(**state)
    value = kind.__new__(kind, *(state.pop(field) for field in getattr(kind, "_fields", ())))
    if state:
        vars(value).update(state)
    return value


restore.__module__ = "convplan"  # where pickles look for it


def kind_named(name: str) -> Any:
    if name not in KINDS:
        with contextlib.suppress(AttributeError, ValueError):
            pkgutil.resolve_name(f"convplan:{name.split()[0]}")
    if name not in KINDS:
        raise UnsupportedError(f"this pickle holds a {shown(name)}, which is from a later release; upgrade convplan")
    return KINDS[name]


def _version(name: str) -> int:
    return max(MIGRATIONS.get(name, {0: None})) + 1


def _migrated(name: str, version: int, state: State) -> State:
    for old, step in MIGRATIONS.get(name, {}).items():
        if old >= version:
            state = step(state)
    return dict(state)


def _fields_of(value: Any) -> State:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    fields = value._asdict() if hasattr(value, "_asdict") else {}
    return {**fields, **getattr(value, "__dict__", {})}
