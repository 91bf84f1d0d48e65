"""Where the time of a network goes, step by step, and how near each step comes to what the processor can do."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from convplan.bench import timing
from convplan.bench.layers import arithmetic_roof
from convplan.codegen.cpu.target import CpuTarget, host_target
from convplan.execution.cpu_pass import CpuCode
from convplan.layouts.checks import whole_number
from convplan.layouts.errors import DescriptorError, shown
from convplan.network import explanation
from convplan.network.launch import CompiledStep, timing_steps
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.workbench.report import Column, Row

_COLUMNS = (
    Column("step", "step", 4, "d"),
    Column("ms", "ms", 8, ".3f"),
    Column("share_of_time", "of time", 7, ".1%"),
    Column("gflops", "GFLOP/s", 7, ".0f"),
    Column("share_of_roof", "of roof", 7, ".0%"),
    Column("roof", "", 6),
    Column("solver", "solver", 18),
    Column("work", "work", 0),
)


@dataclass(frozen=True)
class Profile:
    """Printed, it is a table with the slowest step first."""

    rows: list[Row]  # one for each step, in the order of running
    ms: float  # of a whole call, timed apart from the steps

    def __str__(self) -> str:
        rows = [{column.key: column.heading for column in _COLUMNS}, *sorted(self.rows, key=lambda row: -row["ms"])]
        lines = ["  ".join(column.cell(row[column.key]) for column in _COLUMNS).rstrip() for row in rows]
        total = sum(row["ms"] for row in self.rows)
        return "\n".join([*lines, f"{len(self.rows)} steps take {total:.3f} ms, and a whole call {self.ms:.3f} ms"])


def profile(run: Callable[[], Any], *, repeats: int = 15) -> Profile:
    """Time the steps of each network that `run` executes. It is called `2 * repeats + 1` times."""
    if not callable(run):
        raise DescriptorError(f"run={shown(run)} is not callable; pass, say, lambda: network.execute('fwd')")
    repeats = whole_number(repeats, "repeats", 1, 10_000)
    run()  # which may compile
    calls, runs = [], []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        calls.append(time.perf_counter() - start)
        with timing_steps() as timings:
            run()
        runs.append(timings)
    if not runs[0] or len({tuple(step.code for step, _ in timings) for timings in runs}) > 1:
        raise DescriptorError(
            "run must execute the same networks on each call, and at least one, on this thread and without thread="
        )
    steps = [step for step, _ in runs[0]]
    seconds = [statistics.median(timings[number][1] for timings in runs) for number in range(len(steps))]
    measured = functools.cache(lambda roof: timing.race([roof])[0])
    total = sum(seconds)
    rows = [{"step": number, **_row(step, seconds[number], total, measured)} for number, step in enumerate(steps)]
    return Profile(list(rows), 1e3 * statistics.median(calls))


def _row(compiled: CompiledStep, seconds: float, total: float, measured: Callable[[Any], float]) -> Row:
    """`measured` gives the seconds of a roof's run."""
    convolutions = [node.op for node in compiled.step.nodes if isinstance(node.op, ConvDescriptor)]
    forms, sizes = [place.form for place in compiled.step.places.values()], compiled.code.sizes
    flops = sum(sizes.of(desc.flops) for desc in convolutions) or None
    size = sum(math.prod(sizes.all_of(form.shape)) * form.side.element.size for form in forms)
    roofs = {}  # the seconds that each would need
    if isinstance(compiled.code, CpuCode):
        target, threads = compiled.planner.target if compiled.planner else host_target(), compiled.code.most_threads
        assert isinstance(target, CpuTarget)
        rounded = 1 << size.bit_length()  # so that few sizes need measuring
        roofs["memory"] = _copy_seconds(target, rounded, threads) * size / rounded
        if flops:
            peak, operations = arithmetic_roof(convolutions[0], target, threads)
            roofs["FMA"] = measured(peak) * flops / operations
    roof = max(roofs, key=roofs.__getitem__, default=None)
    return {
        "work": explanation.work_of(compiled),
        "names": explanation.names_of(compiled),
        "solver": explanation.solver_of(compiled),
        "ms": 1e3 * seconds,
        "share_of_time": seconds / total,
        "gflops": flops and flops / seconds / 1e9,
        "gbps": size / seconds / 1e9,
        "share_of_roof": roof and roofs[roof] / seconds,
        "roof": roof,
    }


@functools.cache
def _copy_seconds(target: CpuTarget, size: int, threads: int) -> float:
    return timing.race([timing.bandwidth_roof(target, size, threads)])[0]
