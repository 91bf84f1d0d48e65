"""Where the time of a network goes, step by step, and how near each step comes to what the processor can do."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from convplan.codegen.runtime.cores import default_threads
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.compiled_pass import CompiledPass
from convplan.execution.cpu_pass import CpuCode
from convplan.layouts.checks import whole_number
from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.stored import stored
from convplan.network.running.launch import timing_steps
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.tuning import timing
from convplan.tuning.other_programs import BUSY, LoadWatch
from convplan.tuning.roofs import arithmetic_roof, atom_of, bandwidth_roof
from convplan.workbench.report import Column, Row, is_above_roof, roof_cell, table_line

_COLUMNS = (
    Column("step", "step", 4, "d"),
    Column("ms", "ms", 8, ".3f"),
    Column("share_of_time", "of time", 7, ".1%"),
    Column("gflops", "GFLOP/s", 7, ".0f"),
    Column("share_of_roof", "of roof", 7, ".0%"),
    Column("roof", "", 7),
    Column("solver", "solver", 18),
    Column("work", "work", 0),
)


@stored("workbench.Profile")
@dataclass(frozen=True)
class Profile:
    """The times of a network's steps. It prints as a table, with the slowest step first."""

    rows: list[Row]  # one for each step, in the order in which they run
    ms: float  # the time of a whole call, measured apart from the steps
    disturbed: bool = False  # whether other programs were seen on its cores

    def __str__(self) -> str:
        steps = [{**row, "roof": roof_cell(row)} for row in sorted(self.rows, key=lambda row: -row["ms"])]
        rows = [{column.key: column.heading for column in _COLUMNS}, *steps]
        lines = [table_line(_COLUMNS, row) for row in rows]
        if any(map(is_above_roof, self.rows)):
            lines.append("* is no limit for this step: it does less work, or the roof was timed too slow")
        if self.disturbed:
            lines.append(f"DISTURBED: {BUSY}")
        total = sum(row["ms"] for row in self.rows)
        return "\n".join([*lines, f"{len(self.rows)} steps take {total:.3f} ms, and a whole call {self.ms:.3f} ms"])


def profile(run: Callable[[], Any], *, repeats: int = 15) -> Profile:
    """Time the steps of each network that `run` executes. `run` is called `2 * repeats + 1` times."""
    if not callable(run):
        raise DescriptorError(f"run={shown(run)} is not callable; pass, say, lambda: network.execute('fwd')")
    repeats = whole_number(repeats, "repeats", 1, 10_000)
    run()  # the first call may compile
    calls, runs, watch = [], [], LoadWatch(default_threads())  # `run` may use any core
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        calls.append(time.perf_counter() - start)
        with timing_steps() as timings:
            run()
        runs.append(timings)
    if not runs[0] or len({tuple(step for step, _ in timings) for timings in runs}) > 1:
        raise DescriptorError(
            "run must execute the same networks on each call, and at least one, on this thread and without thread="
        )
    steps = [step for step, _ in runs[0]]
    seconds = [statistics.median(timings[number][1] for timings in runs) for number in range(len(steps))]
    measured: dict[Any, float] = {}  # the roofs' times; not kept between profiles, as the machine's load changes
    total = sum(seconds)
    rows = [{"step": number, **_row(step, seconds[number], total, measured)} for number, step in enumerate(steps)]
    if disturbed := watch.is_disturbed():
        warnings.warn(f"{BUSY}, so this profile is unreliable; take it again when the machine is idle", stacklevel=2)
    return Profile(list(rows), 1e3 * statistics.median(calls), disturbed)


def _row(compiled: CompiledPass, seconds: float, total: float, measured: dict[Any, float]) -> Row:
    """`measured` keeps the seconds of the roofs' runs, so that each is timed once."""
    report, sizes = compiled.report, compiled.sizes
    convolutions = [desc for _, desc in report.layers if isinstance(desc, ConvDescriptor)]
    flops = sum(sizes.of(desc.flops) for desc in convolutions) or None
    size = sizes.of(report.traffic)
    roofs = {}  # the seconds that each would need
    if isinstance(compiled, CpuCode):
        target, threads = report.target, compiled.most_threads
        assert isinstance(target, CpuTarget)
        rounded = 1 << size.bit_length()  # so that few sizes need measuring
        if (copy := (target, rounded, threads)) not in measured:
            measured |= timing.race({copy: bandwidth_roof(*copy)}, threads).seconds
        roofs["memory"] = measured[copy] * size / rounded
        if flops:
            atom = atom_of(target, convolutions[0].dtype, convolutions[0].filter_dtype)
            peak, operations = arithmetic_roof(target, atom, threads)
            if peak not in measured:
                measured |= timing.race({peak: peak}, threads).seconds
            roofs["FMA"] = measured[peak] * flops / operations
    roof = max(roofs, key=roofs.__getitem__, default=None)
    return {
        "work": report.work,
        "names": report.names,
        "solver": report.solver,
        "ms": 1e3 * seconds,
        "share_of_time": seconds / total,
        "gflops": flops and flops / seconds / 1e9,
        "gbps": size / seconds / 1e9,
        "share_of_roof": roof and roofs[roof] / seconds,
        "roof": roof,
        "above_roof": roof and roofs[roof] > seconds,
    }
