"""What the two solvers with pixels along the lanes share."""

from __future__ import annotations

from collections.abc import Sequence

from convplan.codegen.ir.views import View
from convplan.solvers.common.walks import Walk, window
from convplan.solvers.cost.cpu import Costs


def objection(view: View, pixels: int, channels: int, lanes: int) -> str | None:
    """The reason why vectors should not run along the rows of `view`, which have this many `pixels`, or None."""
    if view.axes[-1].stride != 1 or pixels < lanes:
        return "no whole vector of pixels lies side by side"
    return "a group's channels fill most of a vector" if 2 * channels > lanes else None


def packing_cycles(model: Costs, source: View, walks: Sequence[Walk], block: Sequence[int], footprint: int) -> float:
    """Cycles to fetch and pack what a block reads of one channel."""
    pixels = window(walks, block)
    lanes = model.target.vector_bytes // 4
    how = "straight" if source.axes[-1].stride == 1 else "scattered"
    ends = model.factors.pixel_line * window(walks[:-1], block[:-1])
    return model.copy(2 * pixels, lanes, how) + ends + model.fetch(pixels * source.element.size, footprint)
