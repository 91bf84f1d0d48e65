"""The `bench` command."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from convplan.bench import onednn
from convplan.bench.layers import Measurement, has_pytorch, measure
from convplan.planning.explore import target_of
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import Descriptor
from convplan.tuning.other_programs import BUSY
from convplan.workbench import options as given
from convplan.workbench import plots, whole_models
from convplan.workbench.descriptor_text import descriptor_text
from convplan.workbench.named_layer import LAYOUTS, geometry_of, type_keywords
from convplan.workbench.report import Column, Report, Row, roof_cell

_VERDICTS = [Column("share_of_roof", "of roof", 7, ".0%"), Column("roof", "", 7), Column("outcome", "solver", 0)]
_ROOF = (
    '"of roof" is the time of a direct convolution at the FMA peak, or of a copy of its bytes if longer, over ours. '
    "With *, that is no limit for this plan: it does less work, or the roof was timed too slow."
)
_BARE = (
    '"bare" layers are timed and checked with zero padding, the usual types for their input, and nothing fused, '
    "as the peers have no more"
)


def bench(options: Namespace) -> int:
    sources = {source: given.work(source, options) for source in options.layers}
    keywords = given.choosing_keywords(options)
    folder = given.plot_folder(options)
    machine = given.machine(target_of(options.device, options.isa), options)
    peers = _peers(options)
    are_models_right = True
    with Report(options.style, machine=machine) as report:
        for source, work in sources.items():
            are_models_right &= whole_models.bench(source, options, report)
            report.say(given.title(source, work, machine))
            speeds = _speed_columns(all(_flops(layer.descriptor) for layer, _ in work), peers)
            report.begin([*given.first_columns(work), Column("ms", "ms", 9, ".3f"), *speeds, *_VERDICTS])
            for number, (layer, name) in enumerate(work, 1):
                timed = _bare(layer.descriptor)
                result = measure(timed, name, not options.alone, **keywords)
                row = given.identity(layer, name) | _bench_cells(timed, result)
                row["timed_as"] = None if timed == layer.descriptor else descriptor_text(timed)
                outcome = "  ".join([result.solver, *_remarks(row)])
                step = f"{number}/{len(work)}"
                report.add(row, step=step, label=given.label(layer), roof=roof_cell(row), outcome=outcome)
            report.show(_total(report.rows[-len(work) :]))
            report.say("")
        for line in _legend(peers, options):
            report.say(line)
    if any(row["timed_as"] for row in report.rows):
        warnings.warn(f"{_BARE}; convplan tune times them whole", stacklevel=2)
    if disturbed := sum(row["disturbed"] for row in report.rows):
        warnings.warn(
            f"{BUSY} in {disturbed} of {len(report.rows)} timings, whose speeds and ratios can be off many times over; "
            "repeat them when the machine is idle",
            stacklevel=2,
        )
    if folder:
        title = f"{', '.join(sources)}\n{machine}"
        plots.plot_speed(report.rows, title, folder / "speed.png")
        report.say(f"wrote {folder / 'speed.png'}")
        if convolutions := [row for row in report.rows if row["flops"]]:
            plots.plot_roofline(convolutions, title, folder / "roofline.png")
            report.say(f"wrote {folder / 'roofline.png'}")
    return int(not are_models_right or any(row["correct"] is False for row in report.rows))


def _remarks(row: Row) -> list[str]:
    """What a reader of the row's figures has to know."""
    applies = {
        "WRONG": row["correct"] is False,
        "not checked": row["correct"] is None,
        "DISTURBED": row["disturbed"],
        "bare": row["timed_as"],
    }
    return [words for words in applies if applies[words]]


def _peers(options: Namespace) -> list[str]:
    """Those that are installed and wanted."""
    if options.alone:
        return []
    peers = ["PyTorch"] if has_pytorch() else []
    return [*peers, "oneDNN"] if options.device == "cpu" and onednn.version() else peers


def _speed_columns(are_convolutions: bool, peers: Sequence[str]) -> list[Column]:
    unit, heading = ("gflops", "GFLOP/s") if are_convolutions else ("gbps", "GB/s")
    columns = [Column(unit, heading, 8, ".1f")]
    if "PyTorch" in peers:
        columns += [Column(f"pytorch_{unit}", "PyTorch", 8, ".1f"), Column("ratio", "ratio", 6, ".2f")]
    if "oneDNN" in peers and are_convolutions:
        columns += [Column("onednn_gflops", "oneDNN", 8, ".1f"), Column("onednn_ratio", "ratio", 6, ".2f")]
        columns.append(Column("direct_ratio", "direct", 6, ".2f"))
    return columns


def _legend(peers: Sequence[str], options: Namespace) -> Iterator[str]:
    if options.device == "cpu":
        yield _ROOF
    if "oneDNN" in peers:
        yield f'"direct" is the ratio to oneDNN {onednn.version()} without Winograd\'s algorithm or skipped zeros.'
    elif not options.alone and options.device == "cpu":
        yield f"To time oneDNN too: {onednn.INSTALL}"
    if "PyTorch" not in peers and not options.alone:
        yield "To time PyTorch too: pip install 'convplan[torch]'"


def _onednn_cells(flops: int | None, seconds: float, theirs: float | None, direct: float | None) -> dict[str, Any]:
    return {
        "onednn_gflops": flops and theirs and flops / theirs / 1e9,
        "onednn_ratio": theirs and theirs / seconds,
        "direct_ratio": theirs and direct and theirs / direct,
    }


def _bare(desc: Descriptor) -> Descriptor:
    """A convolution without a model's fused steps, which neither the peer nor the check has."""
    if not isinstance(desc, ConvDescriptor):
        return desc
    layouts = {name: getattr(desc, name) for name in LAYOUTS}
    return ConvDescriptor(**geometry_of(desc), **layouts, **type_keywords(desc.dtype))


def _flops(desc: Descriptor) -> int | None:
    return desc.flops if isinstance(desc, ConvDescriptor) else None


def _speeds(flops: int | None, size: int, seconds: float, theirs: float | None) -> dict[str, Any]:
    return {
        "ms": seconds * 1e3,
        "gflops": flops and flops / seconds / 1e9,
        "pytorch_gflops": flops and theirs and flops / theirs / 1e9,
        "ratio": theirs and theirs / seconds,
        "gbps": size / seconds / 1e9,
        "pytorch_gbps": theirs and size / theirs / 1e9,
    }


def _bench_cells(desc: Descriptor, result: Measurement) -> dict[str, Any]:
    flops, arithmetic, memory = _flops(desc), result.arithmetic_seconds, result.memory_seconds
    least, roof = max((arithmetic or 0, "FMA"), (memory, "memory")) if memory else (None, None)
    speeds = _speeds(flops, result.bytes, result.seconds, result.pytorch_seconds)
    # Columns that are added go last, so that the others keep their places in a CSV.
    last = {name: speeds.pop(name) for name in ("gbps", "pytorch_gbps")}
    return speeds | {
        "share_of_roof": least and least / result.seconds,
        "roof": roof,
        "solver": result.solver,
        "correct": result.is_right,
        "flops": flops,
        "bytes": result.bytes,
        "peak_gflops": flops and arithmetic and flops / arithmetic / 1e9,
        "copy_gbps": memory and result.bytes / memory / 1e9,
        **last,
        **_onednn_cells(flops, result.seconds, result.onednn_seconds, result.direct_seconds),
        "above_roof": least and least > result.seconds,
        "disturbed": result.disturbed,
    }


def _total(rows: Sequence[Row]) -> Row:
    seconds = [row["repeats"] * row["ms"] / 1e3 for row in rows]
    ratios = [row["ratio"] for row in rows]
    theirs = sum(own * ratio for own, ratio in zip(seconds, ratios, strict=True)) if all(ratios) else None
    flops, size = (sum(row["repeats"] * (row[name] or 0) for row in rows) for name in ("flops", "bytes"))
    remarks = [f"{times} {words}" for words, times in Counter(each for row in rows for each in _remarks(row)).items()]
    outcome = ", ".join(["all checked", *remarks] if all(row["correct"] for row in rows) else remarks)
    total = {"label": "total", **_speeds(flops, size, sum(seconds), theirs), "outcome": outcome}
    if not all(row["onednn_ratio"] for row in rows):
        return total | _onednn_cells(flops, sum(seconds), None, None)
    on_onednn = [own * row["onednn_ratio"] for own, row in zip(seconds, rows, strict=True)]
    direct = sum(each / row["direct_ratio"] for each, row in zip(on_onednn, rows, strict=True))
    return total | _onednn_cells(flops, sum(seconds), sum(on_onednn), direct)
