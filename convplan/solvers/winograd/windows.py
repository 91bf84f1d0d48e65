"""The windows of a Winograd tile in which a screen looks for witnesses."""

from __future__ import annotations

from convplan.codegen.ir.access import Range, Store, variables, whole
from convplan.codegen.ir.index import Index, ceil_div, clamp, minimum
from convplan.solvers.winograd.screens import Windows
from convplan.solvers.winograd.tilings import Tiling


def of_outputs(tiling: Tiling, tile: Index, phases: Range, reading: Store) -> Windows:
    """The window of inputs that each output of a tile reads. `reading` is in terms of `phases` and those inputs."""
    result_phases = whole("screened result phase", tiling.result_phases)
    outputs = tiling.clipped("outputs", tile, result_phase=result_phases.variable)
    taps = tiling.clipped("taps", tile, phases.variable, result_phases.variable)
    has_taps = whole("has taps", tiling.has_taps(result_phases.variable))  # without any, the result is an exact zero
    member = tiling.input_at(variables(outputs), variables(taps))

    # The window of a cell's last output begins with a pixel that the cell's other outputs read too.
    cells, lasts, first_taps = [], [], []
    for number, (axis, span) in enumerate(zip(tiling.axes, tiling.clipped("outputs", tile), strict=True)):
        length = (axis.fewest_taps - 1) // axis.step + 1
        stop = span.start + span.count
        cell = whole(f"cell {number}", ceil_div(axis.size, length))
        cells.append(cell._replace(count=minimum(ceil_div(stop, length), cell.count)))
        lasts.append(clamp(minimum((cell.variable + 1) * length, stop) - 1, 0, axis.size - 1))
        first_taps.append(axis.taps - axis.fewest_taps)
    common = reading.given(phases.variable, 0).where(tiling.input_at(lasts, first_taps))
    return Windows([result_phases, has_taps, *outputs], [phases, *taps], member, cells, common)
