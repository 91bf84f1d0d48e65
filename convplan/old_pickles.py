"""Supplies the modules that old pickles name, as `layouts/migrations.py` lists them. Only `pickle` imports those."""

from __future__ import annotations

import functools
import types
from importlib.machinery import ModuleSpec
from typing import Any

from convplan.layouts.migrations import OLD_CALLS, OLD_NAMES
from convplan.layouts.stored import kind_named, restore


class OldModules:
    """A finder and loader. It comes last in `sys.meta_path`, so it is asked only for what does not exist."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == "convplan" and module in OLD_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        old = module.__name__.removeprefix("convplan.")
        for name, kind in OLD_NAMES[old].items():
            state_of = OLD_CALLS.get(f"{old}.{name}")
            setattr(module, name, functools.partial(_called, kind, state_of) if state_of else kind_named(kind))


def _called(kind: str, state_of: Any, *arguments: Any) -> Any:
    return restore(kind, 0, state_of(*arguments))
