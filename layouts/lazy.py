"""Lets a package import its public names when they are first used, so that a program starts sooner."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from convplan.layouts.errors import shown


def import_lazily(namespace: dict[str, Any], names: Mapping[str, Sequence[str]], packages: Sequence[str] = ()) -> None:
    """`namespace` is a package's globals. `names` lists what it gives out from each of its modules."""
    package = namespace["__name__"]
    homes = {name: module for module, own in names.items() for name in own}

    def find(name: str) -> Any:
        if name in packages:
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {shown(name)}")
        namespace[name] = getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        return namespace[name]

    namespace.update(__getattr__=find, __dir__=lambda: sorted({*namespace, *homes}))
