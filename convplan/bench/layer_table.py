"""`convplan bench` on layers: a row for each pass of each layer, then a total."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from convplan.bench import onednn, peers, sessions
from convplan.bench.harness import Harness, remarks
from convplan.bench.layers import Measurement, measure
from convplan.codegen.ir.sizes import Sizes
from convplan.problem.conv_descriptor import LAYOUTS, ConvDescriptor, geometry_of
from convplan.problem.descriptor import Descriptor
from convplan.workbench import options as given
from convplan.workbench import plots, whole_models
from convplan.workbench.named_layer import NamedLayer, type_keywords
from convplan.workbench.report import Column, roof_cell

_VERDICTS = [Column("share_of_roof", "of roof", 7, ".0%"), Column("roof", "", 7), Column("outcome", "solver", 0)]
_ROOF = (
    '"of roof" is the time of a direct convolution at the FMA peak, or of a copy of its bytes if longer, over ours. '
    "With *, that is no limit for this plan: it does less work, or the roof was timed too slow."
)
_BARE = (
    '"bare" layers are timed and checked at their typical sizes, with zero padding, the usual types for their input, '
    "and nothing fused, as the peers have no more"
)


def run(harness: Harness) -> None:
    options, report = harness.options, harness.report
    sources = {source: given.work(source, options) for source in options.layers}
    keywords = given.choosing_keywords(options)
    folder = given.plot_folder(options)
    able = ["pytorch", "onednn"] if options.device == "cpu" else ["pytorch"]
    if any(source.lower().endswith(".onnx") for source in sources):
        # OpenVINO refuses many models that ONNX Runtime takes, so it has to be asked for.
        able += ["onnxruntime", "openvino"] if "openvino" in options.against else ["onnxruntime"]
    harness.peers = peers.chosen(options, able)
    for source, work in sources.items():
        whole_models.add_to(report, source, options, partial(sessions.time_file, harness))
        report.say(given.title(source, work, harness.machine))
        _table(harness, work, keywords)
    for line in _legend(harness, able):
        report.say(line)
    if any(row["timed_as"] for row in report.rows):
        warnings.warn(f"{_BARE}; convplan tune times them whole", stacklevel=2)
    if folder:
        title = f"{', '.join(sources)}\n{harness.machine}"
        plots.plot_speed(report.rows, title, folder / "speed.png")
        report.say(f"wrote {folder / 'speed.png'}")
        if convolutions := [row for row in report.rows if row["flops"]]:
            plots.plot_roofline(convolutions, title, folder / "roofline.png")
            report.say(f"wrote {folder / 'roofline.png'}")


def _table(harness: Harness, work: list[tuple[NamedLayer, str]], keywords: dict[str, Any]) -> None:
    report, rounds = harness.report, harness.rounds()
    speeds = _speed_columns(all(isinstance(layer.descriptor, ConvDescriptor) for layer, _ in work), harness.peers)
    report.begin([*given.first_columns(work), Column("ms", "ms", 9, ".3f"), *speeds, *_VERDICTS])
    occurrences: list[tuple[int, Measurement]] = []
    noted: Counter[str] = Counter()
    for number, (layer, name) in enumerate(work, 1):
        timed = _bare(layer.descriptor)
        result = measure(timed, name, harness.peers, rounds, **keywords)
        occurrences.append((layer.repeats, result))
        harness.has_failed |= result.is_right is False
        if result.disturbed:
            harness.disturbed.append(layer.name)
        row = given.identity(layer, name) | _cells(result)
        row["timed_as"] = None if timed == layer.descriptor else repr(timed)
        notes = remarks(result.is_right, result.disturbed) + (["bare"] if row["timed_as"] else [])
        noted.update(notes)
        outcome = "  ".join([result.solver, *notes])
        report.add(row, step=f"{number}/{len(work)}", label=given.label(layer), roof=roof_cell(row), outcome=outcome)
    summary = ["all checked"] if all(result.is_right for _, result in occurrences) else []
    summary += [f"{times} {words}" for words, times in noted.items()]
    report.show({**_cells(_total(occurrences)), "label": "total", "share_of_roof": "", "outcome": ", ".join(summary)})
    report.say("")


def _speed_columns(are_convolutions: bool, timed_peers: Sequence[str]) -> list[Column]:
    unit, heading = ("gflops", "GFLOP/s") if are_convolutions else ("gbps", "GB/s")
    columns = [Column(unit, heading, 8, ".1f")]
    if "pytorch" in timed_peers:
        columns += [Column(f"pytorch_{unit}", "PyTorch", 8, ".1f"), Column("ratio", "ratio", 6, ".2f")]
    if "onednn" in timed_peers and are_convolutions:
        columns += [Column("onednn_gflops", "oneDNN", 8, ".1f"), Column("onednn_ratio", "ratio", 6, ".2f")]
        columns.append(Column("direct_ratio", "direct", 6, ".2f"))
    return columns


def _legend(harness: Harness, able: Sequence[str]) -> Iterator[str]:
    if harness.options.device == "cpu":
        yield _ROOF
    if "onednn" in harness.peers:
        yield f'"direct" is the ratio to oneDNN {onednn.version()} without Winograd\'s algorithm or skipped zeros.'
    for name in able:
        if not (harness.options.alone or harness.options.against or name in harness.peers):
            yield f"To time {peers.PEERS[name].title} too: {peers.PEERS[name].install}"


def _bare(desc: Descriptor) -> Descriptor:
    """A layer at its typical sizes and without a model's fused steps, which neither the peers nor the check have."""
    desc = Sizes().fixed(desc)
    if not isinstance(desc, ConvDescriptor):
        return desc
    layouts = {name: getattr(desc, name) for name in LAYOUTS}
    return ConvDescriptor(**geometry_of(desc), **layouts, **type_keywords(desc.dtype))


def _total(occurrences: Sequence[tuple[int, Measurement]]) -> Measurement:
    """Each pass counts as often as its layer occurs. A peer has a total only if it ran every pass."""
    seconds = {}
    for name in ("convplan", "pytorch", "onednn", "direct"):
        if all(name in each.seconds for _, each in occurrences):
            seconds[name] = sum(repeats * each.seconds[name] for repeats, each in occurrences)
    flops = sum(repeats * (each.flops or 0) for repeats, each in occurrences)
    return Measurement(seconds, flops, sum(repeats * each.bytes for repeats, each in occurrences))


def _cells(result: Measurement) -> dict[str, Any]:
    seconds, ours = result.seconds, result.seconds["convplan"]

    def over(amount: float | None, name: str) -> float | None:
        return amount / seconds[name] if amount and name in seconds else None

    gigaflops, gigabytes = (result.flops or 0) / 1e9, result.bytes / 1e9
    roof = max(seconds.keys() & {"FMA", "memory"}, key=seconds.__getitem__, default=None)
    # New keys go last, so that the others keep their places in a CSV.
    return {
        "ms": ours * 1e3,
        "gflops": over(gigaflops, "convplan"),
        "pytorch_gflops": over(gigaflops, "pytorch"),
        "ratio": over(seconds.get("pytorch"), "convplan"),
        "share_of_roof": roof and seconds[roof] / ours,
        "roof": roof,
        "solver": result.solver,
        "correct": result.is_right,
        "flops": result.flops,
        "bytes": result.bytes,
        "peak_gflops": over(gigaflops, "FMA"),
        "copy_gbps": over(gigabytes, "memory"),
        "gbps": over(gigabytes, "convplan"),
        "pytorch_gbps": over(gigabytes, "pytorch"),
        "onednn_gflops": over(gigaflops, "onednn"),
        "onednn_ratio": over(seconds.get("onednn"), "convplan"),
        "direct_ratio": over(seconds.get("onednn"), "direct"),
        "above_roof": roof and seconds[roof] > ours,
        "disturbed": result.disturbed,
    }
