"""What the two AMX solvers share: which layers suit tiles, and what tiles cost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convplan.codegen.targets.atoms import Atom
from convplan.solvers.common.channels import Channels
from convplan.solvers.cost.factors import Factors
from convplan.solvers.knobs import require_choice, require_count


def objection(atoms: Sequence[Atom], channels: Channels) -> str | None:
    if not atoms:
        return "tiles multiply only bfloat16, float32 at precision='medium', and bytes without a filter zero point"
    if channels.lanes < atoms[0].rows or channels.others == 1:
        return "a group has too few channels for a tile"
    return None


def check_tile(knobs: Any, atom: Atom, channels: Channels) -> None:
    require_choice("tile_height", knobs.tile_height, (atom.rows, 2 * atom.rows))
    require_count("tile_width", knobs.tile_width, widest(channels))


def widest(channels: Channels) -> int:
    return min(channels.vectors, 2)


def sweep(factors: Factors, atom: Atom, knobs: Any, tiles: float, rows: float, products: float, sums: float) -> float:
    """Cycles for a column of `rows` rows in `tiles` tiles. Each tile does `products` products, in `sums` sums."""
    high = min(knobs.tile_height // atom.rows, tiles)  # tile registers, down and across
    wide = knobs.tile_width
    step = max(high * wide / atom.per_cycle, (high + wide) * factors.amx_load)
    per_row = factors.amx_row + factors.amx_row_vector * wide
    ends = tiles / high * 2 * atom.latency + tiles * wide * factors.amx_load + rows * per_row
    cycles: float = tiles / high * step * products + ends * sums
    return cycles


def describe_tile(atom: Atom, knobs: Any, rows: str, summed: int) -> str:
    return (
        f"tile: {knobs.tile_height} {rows} by {knobs.tile_width * atom.rows} channels in AMX registers; "
        f"each {atom.name} sums {summed} products"
    )
