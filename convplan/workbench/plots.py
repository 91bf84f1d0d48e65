"""Plots of benchmarks, profiles and comparisons of heuristics. They need the `plot` extra."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from convplan.layouts.errors import DescriptorError
from convplan.tuning.other_programs import BUSY
from convplan.workbench import drawing
from convplan.workbench.drawing import File, Point, plain
from convplan.workbench.profiles import Profile
from convplan.workbench.regret import Comparison, in_words, mean_margin, mean_regret, regrets, tuners
from convplan.workbench.report import Row

_UNITS = {"gflops": "GFLOP/s, counted as a direct convolution", "gbps": "GB/s, each tensor counted once"}
_MOST_LAYERS = 60  # that are named in one picture
_MOST_MISSES = 5  # that are named in a panel of estimates
_LINEAR_PERCENT = 10  # regret has a linear axis up to here, and a logarithmic one beyond


def plot_speed(rows: Sequence[Row], title: str, file: File) -> None:
    """Each layer's speed beside PyTorch's, with a panel for each pass."""
    passes = list(dict.fromkeys(row["pass"] for row in rows))
    layers = _longest_layers(rows)
    title = _marked(_of_how_many(title, rows, "shown"), any(row["disturbed"] for row in rows))
    labels = [plain(name) for name, _ in layers]
    figure, panels = drawing.new_figure(title, max(8, 3.5 * len(passes)), 1.3 + 0.3 * len(layers), len(passes))
    speed = "gflops" if all(row["flops"] for row in rows) else "gbps"
    keys = {"convplan": speed}
    if any(row["ratio"] for row in rows):
        keys["PyTorch"] = f"pytorch_{speed}"
    for axes, name in zip(panels, passes, strict=True):
        found = {_layer_of(row): row for row in rows if row["pass"] == name}
        series = {}
        for label, key in keys.items():
            series[label] = [found.get(layer, {}).get(key) or 0 for layer in layers]
        drawing.bars(axes, labels, series)
        axes.set(title=name, xlabel=_UNITS[speed])
    drawing.save(figure, file)


def plot_profile(profile: Profile, title: str, file: File) -> None:
    """The slowest steps, each beside the time that it would take at its roof."""
    if not isinstance(profile, Profile):
        raise DescriptorError(f"profile is a {type(profile).__name__}; pass the result of convplan.workbench.profile")
    rows = sorted(profile.rows, key=lambda row: -row["ms"])[: _MOST_LAYERS // 2]
    if len(rows) < len(profile.rows):
        title = f"{title}\nThe slowest {len(rows)} of {len(profile.rows)} steps"
    figure, (axes,) = drawing.new_figure(_marked(title, profile.disturbed), 7, 1.1 + 0.3 * len(rows))
    series = {"measured": [row["ms"] for row in rows]}
    if any(row["roof"] for row in rows):
        series["at the roof, as a direct convolution"] = [row["ms"] * (row["share_of_roof"] or 0) for row in rows]
    drawing.bars(axes, [plain(f"{row['step']}. {row['work']}") for row in rows], series)
    axes.set(xlabel=f"ms, of {profile.ms:.3g} for a whole call")
    drawing.save(figure, file)


def plot_roofline(rows: Sequence[Row], title: str, file: File) -> None:
    """A roofline plot: speed against operations per byte, under the roofs that were measured in the same races."""
    title = _marked(_of_how_many(title, rows, "named"), any(row["disturbed"] for row in rows))
    figure, (axes,) = drawing.new_figure(title, *((8, 5.5) if len(rows) < 40 else (12, 8)))
    points = [(row, row["flops"] / row["bytes"], row["gflops"]) for row in rows]
    drawing.scatter(axes, [(f"{row['pass']}, {row['solver']}", x, y) for row, x, y in points])
    if roofed := [row for row in rows if row["peak_gflops"]]:
        peak = statistics.median(row["peak_gflops"] for row in roofed)
        copies = [row["copy_gbps"] for row in roofed]
        low, high = axes.get_xlim()
        roofs = {max(copies): ("-", "fastest"), min(copies): ("--", "slowest")}
        for speed, (style, which) in roofs.items():
            x = [min(low, peak / max(copies) / 2), peak / speed, max(high, 2 * peak / speed)]
            label = f"{peak:.0f} GFLOP/s, {which} copy {speed:.0f} GB/s"
            axes.plot(x, [min(peak, speed * each) for each in x], style, color="0.3", label=label, zorder=1)
    axes.set(xlabel="operations for each byte of the pass's tensors", ylabel=_UNITS["gflops"])
    layers = _longest_layers(rows)
    drawing.save(figure, file, {axes: [(row["name"], x, y) for row, x, y in points if _layer_of(row) in layers]})


def plot_scaling(rows: Sequence[Row], title: str, file: File) -> None:
    """Speed-up against threads. Dashed lines are projections, and filled marks are measurements."""
    figure, (axes,) = drawing.new_figure(_marked(title, any(row["disturbed"] for row in rows)), 8, 5.5)
    counts = sorted({row["threads"] for row in rows})
    axes.plot(counts, counts, color="0.6", linewidth=0.8, label="in proportion to the threads")
    for i, name in enumerate(dict.fromkeys(row["name"] for row in rows)):
        own, label = [row for row in rows if row["name"] == name], plain(name)
        style = {"color": drawing.colour(i), "marker": drawing.marker(i)}
        projected = [row["projected_speed_up"] for row in own]
        axes.plot(counts, projected, "--", fillstyle="none", label=f"{label}, projected", **style)
        measured = [(row["threads"], row["measured_speed_up"]) for row in own if row["measured_speed_up"]]
        axes.plot(*zip(*measured, strict=True), linestyle="", label=f"{label}, measured", **style)
    axes.set(xlabel="threads", ylabel="speed over that of one thread")
    for scale, axis in ((axes.set_xscale, axes.xaxis), (axes.set_yscale, axes.yaxis)):
        scale("log", base=2)
        axis.set_major_formatter("{x:g}")
    axes.set_xticks(counts)
    axes.grid(color="0.9")
    drawing.save(figure, file)


def plot_estimates(comparisons: Iterable[Comparison], file: File) -> None:
    """The tuner's trials, estimate against time: in absolute terms, and relative to each pass's heuristic choice."""
    trials = [(each, trial) for each in _listed(comparisons) for trial in tuners(each.trials)]
    title = _marked("Estimated against measured time", any(trial.disturbed for _, trial in trials))
    figure, (absolute, relative) = drawing.new_figure(title, 12, 5.5, 2, shared=False)
    rate = statistics.median(trial.cycles / trial.seconds for _, trial in trials)
    solvers = [trial.plan.knobs(trial.pass_name)["solver"] for _, trial in trials]
    milliseconds, ratios = [], []
    for each, trial in trials:
        name, default = f"{each.layer.name}, {each.pass_name}", each.trials[0]
        milliseconds.append((name, trial.cycles / rate * 1e3, trial.seconds * 1e3))
        ratios.append((name, trial.cycles / default.cycles, trial.seconds / default.seconds))
    for axes, points in ((absolute, milliseconds), (relative, ratios)):
        drawing.scatter(axes, [(solver, x, y) for solver, (_, x, y) in zip(solvers, points, strict=True)])
        ends = axes.get_xlim()
        axes.plot(ends, ends, scalex=False, color="0.3", linewidth=0.8, label="a perfect model")
    absolute.set(
        title="the tuner's trials", xlabel=f"estimated ms, at the median {rate / 1e9:.2f} GHz", ylabel="measured ms"
    )
    relative.set(title="over the heuristics' choice: below 1 is a miss", xlabel="estimated", ylabel="measured")
    relative.axhline(1, color="0.3", linewidth=0.8, linestyle=":")
    furthest = sorted(milliseconds, key=lambda point: -abs(math.log(point[1] / point[2])))
    misses = sorted((point for point in ratios if point[2] < 1), key=lambda point: point[2])
    named = {absolute: _first_passes(furthest), relative: _first_passes(misses)}
    for axes, points in named.items():
        axes.plot([x for _, x, _ in points], [y for _, _, y in points], "o", color="black", fillstyle="none")
    drawing.save(figure, file, named)


def _first_passes(points: Sequence[Point]) -> list[Point]:
    """The first point of each of the first few passes."""
    found: dict[str, Point] = {}
    for point in points:
        found.setdefault(point[0], point)
    return list(found.values())[:_MOST_MISSES]


def plot_regret(comparisons: Iterable[Comparison], file: File) -> None:
    """How much longer each heuristic's choice takes than the tuned plan. Of many layers, the worst are shown."""
    every = _listed(comparisons)
    if any(each.regret.keys() != every[0].regret.keys() for each in every):
        raise DescriptorError("these comparisons are of different heuristics; plot each experiment by itself")
    shown = sorted(every, key=lambda each: -_worst_regret(each))[:_MOST_LAYERS]
    title = "Regret"
    if len(shown) < len(every):
        title += f": the worst {len(shown)} of {len(every)}"
    names = list(every[0].regret)
    figure, (axes,) = drawing.new_figure(title, 7, 1.1 + (0.12 + 0.1 * len(names)) * len(shown))
    series, errors = {}, {}
    for who in names:
        mean = mean_regret(every, who)
        legend = f"{plain(who)}: " + ("not measured" if mean is None else in_words(mean, mean_margin(every, who)))
        if 0 < (counted := len(regrets(every, who))) < len(every):
            legend += f" on {counted} of {len(every)}"
        series[legend] = [math.nan if each.doubt else 100 * each.regret[who] for each in shown]
        errors[legend] = [100 * each.margin[who] for each in shown]
    axes.set_xscale("symlog", linthresh=_LINEAR_PERCENT, linscale=0.9)
    drawing.bars(axes, [_regret_label(each) for each in shown], series, errors)
    low, high = axes.get_xlim()
    ticks = [-50, -20, -10, -5, 0, 5, *(first * 10**power for power in range(1, 8) for first in (1, 2, 5))]
    ticks = [tick for tick in ticks if high < 2000 or str(abs(tick))[0] in "01"]
    axes.set_xticks(ticks, [f"{tick}%" for tick in ticks])
    axes.set_xlim(min(low, -1), max(high, _LINEAR_PERCENT))
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.set_xlabel(
        f"longer than the tuned plan, logarithmic above {_LINEAR_PERCENT}%\n"
        "Error bars are two standard errors. The legend has geometric means."
    )
    drawing.save(figure, file)


def _worst_regret(comparison: Comparison) -> float:
    return max((each for who in comparison.regret for each in regrets([comparison], who)), default=-math.inf)


def _regret_label(comparison: Comparison) -> str:
    """The label of a layer's bars. It says why a bar is missing, which would otherwise look like no regret."""
    remark = comparison.doubt or (comparison.invalid and f"{len(comparison.invalid)} invalid")
    return f"{plain(comparison.layer.name)}, {comparison.pass_name}" + (f" ({remark})" if remark else "")


def _marked(title: str, is_disturbed: bool) -> str:
    return f"{title}\nDISTURBED: {BUSY}" if is_disturbed else title


def _listed(comparisons: Iterable[Comparison]) -> list[Comparison]:
    found: list[Any] = list(comparisons) if isinstance(comparisons, Iterable) else [None]
    if not all(isinstance(each, Comparison) for each in found):
        raise DescriptorError("comparisons must be a list of Comparison, such as compare_heuristics yields")
    if not found:
        raise DescriptorError("there is nothing to plot; keep what compare_heuristics yields in a list")
    return found


def _layer_of(row: Row) -> tuple[str, str]:
    return row["name"], row["problem"]


def _longest_layers(rows: Sequence[Row]) -> list[tuple[str, str]]:
    """The layers in their order. If there are too many to name, only those that take longest."""
    times = dict.fromkeys(map(_layer_of, rows), 0.0)
    for row in rows:
        times[_layer_of(row)] += row["ms"] * row["repeats"]
    kept = set(sorted(times, key=lambda layer: -times[layer])[:_MOST_LAYERS])
    return [layer for layer in times if layer in kept]


def _of_how_many(title: str, rows: Sequence[Row], verb: str) -> str:
    layers = len(set(map(_layer_of, rows)))
    return title + f"\nOf {layers} layers, the {_MOST_LAYERS} that take longest are {verb}" * (layers > _MOST_LAYERS)
