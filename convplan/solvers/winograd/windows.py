"""The windows of a Winograd tile in which a screen looks for witnesses."""

from __future__ import annotations

from convplan.codegen.ir.access import Guard, Range, Store, variables, whole
from convplan.codegen.ir.index import Index, Int, assign, ceil_div, clamp, index, lookup, minimum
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


def of_taps(tiling: Tiling, tile: Index, phases: Range, reading: Store) -> Windows:
    """The window of a tile's inputs that each tap of a filter gradient reads."""
    outputs, taps = tiling.clipped("outputs", tile), _taps_that_need_witnesses(tiling, tile, phases.variable)
    member = tiling.input_at(variables(outputs), variables(taps))

    # As in `of_outputs`, but a cell has as many taps as the tile has outputs.
    cells, lasts = [phases], []
    for number, (axis, span, own) in enumerate(zip(tiling.axes, outputs, taps, strict=True)):
        length = clamp(span.count, 1, axis.size)
        cell = whole(f"cell {number}", lookup([ceil_div(axis.taps, i + 1) for i in range(axis.size)], length - 1))
        cells.append(cell)
        lasts.append(clamp(own.start + minimum((cell.variable + 1) * length, own.count) - 1, 0, axis.taps - 1))
    return Windows([phases, *taps], outputs, member, cells, reading.where(tiling.input_at([0] * len(lasts), lasts)))


def of_taps_in_outputs(tiling: Tiling, tile: Index, reading: Store) -> Windows:
    """The window of a tile's outputs that each tap of a filter gradient reads: all for which it is not in padding."""
    phases = whole("screened phase", tiling.phases)
    taps = tiling.clipped("taps", tile, phases.variable)
    members = tiling.outputs_for_taps(tile, phases.variable)

    read_by_all: list[tuple[Int, Int]] = []
    for axis in tiling.problem.axes:
        reach = (axis.taps - 1) * axis.dilation
        stop = ceil_div(index(axis.wide + axis.pad - reach), axis.stride)
        read_by_all.append((ceil_div(index(axis.pad), axis.stride), minimum(stop, axis.narrow)))
    shared = tiling.clipped("outputs", tile, bounds=read_by_all)
    firsts = [minimum(span.start, axis.size - 1) for span, axis in zip(shared, tiling.axes, strict=True)]
    common = reading.where(assign(zip(variables(shared), firsts, strict=True)))
    common = common._replace(to=common.to.guarded(*(Guard(index(0), span.count) for span in shared)))
    return Windows([phases, *taps], members, {}, [], common)


def _taps_that_need_witnesses(tiling: Tiling, tile: Index, phase: Index) -> list[Range]:
    """The taps to screen. A tap that meets only padding here is exempt if another tile gives it the edge pixel."""
    sides = (tiling.clipped(side, tile, phase) for side in ("taps", "outputs", "inputs"))
    (_, *origins), _ = tiling.positions("outputs", tile)
    found = []
    for axis, origin, taps, outputs, inputs in zip(tiling.problem.axes, origins, *sides, strict=True):
        first, last = inputs.start, inputs.start + inputs.count - 1
        origin = origin.given(outputs.variable, 0)
        first_tap_reads_first = clamp(axis.narrow - (origin + first * axis.dilation), 0, 1)
        last_tap_reads_last = clamp(origin + (last + 1 - taps.count) * axis.dilation + 1, 0, 1)
        start = clamp(first - outputs.count + 1, 0, taps.count) * first_tap_reads_first
        stop = taps.count - clamp(taps.count - 1 - last, 0, taps.count) * last_tap_reads_last
        found.append(Range(taps.variable, minimum(stop - start, taps.count.high * minimum(inputs.count, 1)), start))
    return found
