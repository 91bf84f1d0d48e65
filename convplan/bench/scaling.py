"""`convplan bench --threads 1,8,16,64`: speed against threads, measured where there are cores and always projected."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from convplan.bench import peers, scaled_runs
from convplan.bench.harness import Harness, remarks
from convplan.bench.projection import Assumptions, Part, Projection, Timed, median_of, project, time_items
from convplan.bench.scaled_runs import Subject
from convplan.codegen.runtime.cores import MAX_THREADS, usable_cores
from convplan.codegen.targets.cpu import host_target
from convplan.layouts.checks import whole_number
from convplan.layouts.errors import DescriptorError
from convplan.tuning import timing
from convplan.tuning.other_programs import LoadWatch
from convplan.workbench import options as given
from convplan.workbench import plots
from convplan.workbench.report import Column, Row

_ROUNDS = 15  # the one time of a single thread divides every figure, so it needs many
_MOST_COUNTS = 32
_STEPS_NAMED = 8
_COMMON_OPTIONS = "threads rounds batch plot barrier bandwidth precision reproducible"


class _Kind(NamedTuple):
    subjects: Callable[[Harness, str], Iterator[Subject]]
    options: str  # those that it uses, beside the common ones
    peers: tuple[str, ...] = ()


_LAYER_OPTIONS = "match passes inference dtype layout size transposed isa algorithm input_density heuristic set untuned"
_KINDS = {
    "": _Kind(scaled_runs.layers, _LAYER_OPTIONS),
    ".onnx": _Kind(scaled_runs.onnx_file, "size algorithm", ("onnxruntime", "openvino")),
    "onnx:": _Kind(scaled_runs.zoo_sessions, "dtype algorithm", ("onnxruntime", "openvino")),
    "torch:": _Kind(scaled_runs.torch_models, "size passes inference", ("pytorch",)),
}


def run(harness: Harness, prefix: str, counts: Sequence[int]) -> None:
    options = harness.options
    if prefix not in _KINDS or not 1 < len(counts) <= _MOST_COUNTS:
        raise DescriptorError(f"--threads takes one number or, for layers, onnx: and torch:, up to {_MOST_COUNTS}")
    counts = sorted({1, *(whole_number(count, "--threads", 1, MAX_THREADS) for count in counts)})
    if not (0 <= options.barrier <= 1e6 and (options.bandwidth is None or options.bandwidth > 0)):
        raise DescriptorError("--barrier is from 0 to 1e6 microseconds, and --bandwidth is above 0 GB/s or inf")
    kinds = {source: _KINDS[prefix or ".onnx" * source.lower().endswith(".onnx")] for source in options.layers}
    for kind in kinds.values():
        harness.refuse_options_but(f"{_COMMON_OPTIONS} {kind.options}", "with several --threads, this benchmark")
    folder = given.plot_folder(options)
    harness.peers = peers.chosen(options, list(dict.fromkeys(peer for kind in kinds.values() for peer in kind.peers)))
    with peers.importing_for("this benchmark"):
        for source, kind in kinds.items():
            for subject in kind.subjects(harness, source):
                _scale(harness, subject, counts)
    harness.report.say(
        "A projection schedules the times that the work items took on one core. It is an upper bound, and no\n"
        "measurement: it leaves out traffic between caches, and a lower clock with all cores busy.\n"
        '"kernels" leaves out the time outside convplan\'s kernels too, which "projected" takes to be serial.'
    )
    if folder:
        plots.plot_scaling(
            harness.report.rows, f"Speed against threads, from {usable_cores()} cores", folder / "scaling.png"
        )
        harness.report.say(f"wrote {folder / 'scaling.png'}")


def _scale(harness: Harness, subject: Subject, counts: Sequence[int]) -> None:
    harness.subject, report = subject.name, harness.report
    parts = {count: subject.ours(count) for count in counts}
    measured, timed = _time(harness, subject, parts)
    assumed = _assumptions(harness, timed[1])
    projections = {count: project(timed[count].stages, count, assumed) for count in counts}
    bandwidth = f"{assumed.bandwidth / 1e9:.0f} GB/s for all cores" if assumed.bandwidth < float("inf") else "no limit"
    report.say(f"{subject.name}, {_machine()}")
    report.say(f"projected with barriers of {assumed.barrier * 1e6:g} us, and a bandwidth of {bandwidth}")
    report.begin(_columns([peer for peer in harness.peers if (peer, 1) in measured]))
    alone, outside, disturbed = projections[1], timed[1].outside, subject.name in harness.disturbed
    rows: list[Row] = []
    for count, projection in projections.items():
        ours = measured.get(("convplan", count))
        row = {
            "name": subject.name,
            "threads": count,
            "measured_ms": ours and 1e3 * ours,
            "measured_speed_up": ours and measured["convplan", 1] / ours,
            "projected_ms": 1e3 * (projection.seconds + outside),
            "projected_speed_up": (alone.seconds + outside) / (projection.seconds + outside),
            "kernels_speed_up": alone.seconds / projection.seconds,
            "work": sum(projection.work.values()) / alone.seconds,
            "barriers": projection.barriers,
            **{f"{peer}_ms": 1e3 * measured.get((peer, count), 0) or None for peer in harness.peers},
            "held_back_by": _losses(projection, alone, outside, count)[:_STEPS_NAMED],
            "disturbed": disturbed,
        }
        report.add(row, remarks="  ".join(remarks(True, disturbed) + ([] if ours else ["only projected"])))
        rows.append(row)
    for each in rows[1:]:
        report.say(f"what holds {each['threads']} threads back, by the projection:")
        for loss in each["held_back_by"]:
            report.say(f"{loss['ms']:9.3f} ms  {loss['step']}: {loss['cause']}")
    report.say("")


def _time(
    harness: Harness, subject: Subject, parts: dict[int, list[Part]]
) -> tuple[dict[tuple[str, int], float], dict[int, Timed]]:
    """The seconds of whole runs, by library and threads, and the items of each plan. All take turns in each round."""
    runs: dict[tuple[str, int], timing.Contender] = {}
    for count, own in parts.items():
        time_items(own)  # compiles what is left to compile, and starts no threads
        if count <= usable_cores():
            whole: scaled_runs.Runs = {"convplan": partial(_run_all, own), **subject.theirs(count)}
            runs |= {(name, count): timing.BestOf(2, each) for name, each in whole.items()}
    turns, items = defaultdict[tuple[str, int], list[float]](list), defaultdict[int, list[Timed]](list)
    watch = LoadWatch(min(max(parts), usable_cores()))
    rest = timing.LONG_REST_SECONDS if harness.peers else timing.REST_SECONDS
    for _ in range(harness.rounds(_ROUNDS)):
        for key, turn in zip(runs, timing.take_turns(list(runs.values()), 1, rest=rest), strict=True):
            turns[key] += turn
        for count, own in parts.items():
            timing.take_turns([timing.BestOf(1, partial(time_items, own))], 1, rest=rest)  # warms the caches
            items[count].append(time_items(own))
    if watch.is_disturbed():
        harness.disturbed.append(subject.name)
    return timing.Race(turns, False).seconds, {count: median_of(each) for count, each in items.items()}


def _run_all(parts: Sequence[Part]) -> None:
    for part in parts:
        part.run()


def _assumptions(harness: Harness, timed: Timed) -> Assumptions:
    """Unless it is given, the bandwidth is the planner's: that of L3 if the whole run fits there, or else memory's."""
    target = host_target()
    fits = sum(stage.bytes for stage in timed.stages) <= target.l3
    usual = target.gigahertz * (target.total_l3_bytes_per_cycle if fits else target.total_memory_bytes_per_cycle)
    return Assumptions(1e-6 * harness.options.barrier, 1e9 * (harness.options.bandwidth or usual))


def _losses(projection: Projection, alone: Projection, outside: float, threads: int) -> list[Row]:
    """Each step's time beyond an even share of what it takes on one thread, with the main cause. Largest first."""
    causes = defaultdict[str, dict[str, float]](dict)
    for (name, cause), seconds in projection.lost.items():
        causes[name][cause] = seconds
    for name, own in causes.items():
        work, least = projection.work[name], alone.work.get(name, projection.work[name])
        own[f"{work / least:.2f} times the work of one thread's plan"] = (work - least) / threads
    if threads > 1:
        causes["Python and other libraries"] = {"taken to be serial": outside - outside / threads}
    rows: list[Row] = [
        {"step": name, "ms": 1e3 * sum(own.values()), "cause": max(own, key=own.__getitem__)}
        for name, own in causes.items()
    ]
    return sorted((row for row in rows if row["ms"] > 0), key=lambda row: -row["ms"])


def _columns(timed_peers: Sequence[str]) -> list[Column]:
    return [
        Column("threads", "threads", 7, "d"),
        Column("measured_ms", "measured ms", 11, ".3f"),
        Column("measured_speed_up", "speed-up", 8, ".2f"),
        *(Column(f"{peer}_ms", f"{peers.PEERS[peer].title} ms", 15, ".3f") for peer in timed_peers),
        Column("projected_ms", "projected ms", 12, ".3f"),
        Column("projected_speed_up", "speed-up", 8, ".2f"),
        Column("kernels_speed_up", "kernels", 7, ".2f"),
        Column("work", "work", 5, ".2f"),
        Column("barriers", "barriers", 8, "d"),
        Column("remarks", "", 0),
    ]


def _machine() -> str:
    return f"on {usable_cores()} of this machine's cores: {host_target()}"
