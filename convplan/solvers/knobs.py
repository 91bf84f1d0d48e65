"""Checks of knobs. Each raises an error that says which values would do."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from convplan.codegen.ir.sizes import typical
from convplan.layouts.errors import DescriptorError, shown


def require(condition: object, reason: str, allowed: Collection[Any] = ()) -> None:
    """Refuse the plan unless `condition` holds. `allowed` lists the valid values of the knob being checked."""
    if not condition:
        error = DescriptorError(f"plan is not valid for this layer: {reason}")
        vars(error)["_allowed"] = allowed
        raise error


def allowed_by(error: DescriptorError) -> Collection[Any]:
    """The values that would have passed the check that raised `error`. Empty if that check has no such list."""
    allowed: Collection[Any] = vars(error).get("_allowed", ())
    return allowed


def require_count(name: str, value: Any, most: int, least: int = 1) -> None:
    most = typical(most)
    allowed = range(least, most + 1)
    if not (type(value) is int and value in allowed):  # planning checks many knobs, so only a refusal is worded
        require(False, f"{name} is {shown(value)}; use {least} to {most}", allowed)


def require_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if not any(type(value) is type(option) and value == option for option in allowed):  # 1 must not pass for True
        require(False, f"{name} is {shown(value)}; use {' or '.join(map(repr, allowed))}", tuple(allowed))


def require_tile(knobs: Any, vectors: int) -> None:
    require_count("tile_height", knobs.tile_height, 32)
    require_count("tile_width", knobs.tile_width, min(typical(vectors), 8))


def require_block(value: Any, sizes: Collection[int], points: int) -> None:
    require(isinstance(value, tuple) and len(value) == len(sizes), f"block is {shown(value)}; give {len(sizes)} sizes")
    for size, most in zip(value, sizes, strict=True):
        require_count("a size in block", size, most)
    require(math.prod(value) <= points, f"block is {shown(value)}; use at most {points} points in all")
