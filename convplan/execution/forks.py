"""Mends objects in the child of a fork, where a thread that held their locks does not exist to release them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_MENDERS: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def mend_after_fork(owner: T, mend: Callable[[T], None]) -> None:
    """Call `mend(owner)` in the child of each fork. Unless `mend` refers to it, this does not keep `owner` alive."""
    _MENDERS[owner] = mend


def _mend_all() -> None:
    for owner, mend in _MENDERS.items():
        mend(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mend_all)
