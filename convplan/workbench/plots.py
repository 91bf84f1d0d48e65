"""Plots of benchmarks, profiles and comparisons of heuristics. They need the `plot` extra."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from convplan.layouts.errors import DescriptorError, UnsupportedError
from convplan.tuning.other_programs import BUSY
from convplan.workbench.profiles import Profile
from convplan.workbench.regret import Comparison, mean_regret, regrets
from convplan.workbench.report import Row

File: TypeAlias = str | os.PathLike[str]

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")  # safe for colour blindness
_MARKERS = "os^Dv"
_UNITS = {"gflops": "GFLOP/s, counted as a direct convolution", "gbps": "GB/s, each tensor counted once"}
_MOST_BARS = 60  # layers in one picture


def require_matplotlib() -> Any:
    try:
        import matplotlib.figure
        import matplotlib.ticker
    except ImportError:
        raise UnsupportedError("plots need matplotlib; pip install 'convplan[plot]'") from None
    return matplotlib


def plot_speed(rows: Sequence[Row], title: str, file: File) -> None:
    """Each layer's speed beside PyTorch's, with a panel for each pass."""
    passes = list(dict.fromkeys(row["pass"] for row in rows))
    layers = list(dict.fromkeys((row["name"], row["problem"]) for row in rows))[:_MOST_BARS]
    figure, panels = _figure(
        _marked(title, any(row["disturbed"] for row in rows)), 3 + 3 * len(passes), 1.8 + 0.3 * len(layers), len(passes)
    )
    speed = "gflops" if all(row["flops"] for row in rows) else "gbps"
    keys = {"convplan": speed}
    if any(row["ratio"] for row in rows):
        keys["PyTorch"] = f"pytorch_{speed}"
    for axes, name in zip(panels, passes, strict=True):
        found = {(row["name"], row["problem"]): row for row in rows if row["pass"] == name}
        series = {}
        for label, key in keys.items():
            series[label] = [found.get(layer, {}).get(key) or 0 for layer in layers]
        _bars(axes, [label for label, _ in layers], series)
        axes.set(title=name, xlabel=_UNITS[speed])
    _save(figure, file)


def plot_profile(profile: Profile, title: str, file: File) -> None:
    """The slowest steps, each beside the time that it would take at its roof."""
    if not isinstance(profile, Profile):
        raise DescriptorError(f"profile is a {type(profile).__name__}; pass the result of convplan.workbench.profile")
    rows = sorted(profile.rows, key=lambda row: -row["ms"])[: _MOST_BARS // 2]
    figure, (axes,) = _figure(_marked(title, profile.disturbed), 9, 1.8 + 0.3 * len(rows))
    series = {"measured": [row["ms"] for row in rows]}
    if any(row["roof"] for row in rows):
        series["at the roof, as a direct convolution"] = [row["ms"] * (row["share_of_roof"] or 0) for row in rows]
    _bars(axes, [f"{row['step']}. {row['work']}"[:40] for row in rows], series)
    axes.set(xlabel=f"ms, of {profile.ms:.3g} for a whole call")
    _save(figure, file)


def plot_roofline(rows: Sequence[Row], title: str, file: File) -> None:
    """A roofline plot: speed against operations per byte, under the roofs that were measured in the same races."""
    figure, (axes,) = _figure(_marked(title, any(row["disturbed"] for row in rows)), 8, 5.5)
    _scatter(axes, ((f"{row['pass']}, {row['solver']}", row["flops"] / row["bytes"], row["gflops"]) for row in rows))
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
    _save(figure, file)


def plot_scaling(rows: Sequence[Row], title: str, file: File) -> None:
    """Speed-up against threads. Dashed lines are projections, and dots are measurements."""
    figure, (axes,) = _figure(_marked(title, any(row["disturbed"] for row in rows)), 8, 6)
    counts = sorted({row["threads"] for row in rows})
    axes.plot(counts, counts, color="0.6", linewidth=0.8, label="in proportion to the threads")
    for i, name in enumerate(dict.fromkeys(row["name"] for row in rows)):
        own, colour = [row for row in rows if row["name"] == name], _COLOURS[i % len(_COLOURS)]
        label = name[-30:].lstrip("_").replace("$", r"\$")
        projected = [row["projected_speed_up"] for row in own]
        axes.plot(counts, projected, "--", marker="x", color=colour, label=f"{label}, projected")
        measured = [(row["threads"], row["measured_speed_up"]) for row in own if row["measured_speed_up"]]
        axes.plot(*zip(*measured, strict=True), "o", color=colour, label=f"{label}, measured")
    axes.set(xlabel="threads", ylabel="speed over that of one thread")
    for scale, axis in ((axes.set_xscale, axes.xaxis), (axes.set_yscale, axes.yaxis)):
        scale("log", base=2)
        axis.set_major_formatter("{x:g}")
    axes.set_xticks(counts)
    axes.grid(color="0.9")
    _save(figure, file)


def plot_estimates(comparisons: Iterable[Comparison], file: File) -> None:
    """Each trial's estimate against its time: in absolute terms, and relative to its pass's heuristic choice."""
    trials = []  # each with the heuristics' choice for its pass
    for each in _listed(comparisons):
        trials += [(trial, each.trials[0]) for trial in each.trials]
    title = _marked("Estimated against measured time", any(trial.disturbed for trial, _ in trials))
    figure, (plain, relative) = _figure(title, 11, 5.5, 2, shared=False)
    rate = statistics.median(trial.cycles / trial.seconds for trial, _ in trials)
    milliseconds, ratios = [], []
    for trial, default in trials:
        solver = trial.plan.knobs(trial.pass_name)["solver"]
        milliseconds.append((solver, trial.cycles / rate * 1e3, trial.seconds * 1e3))
        ratios.append((solver, trial.cycles / default.cycles, trial.seconds / default.seconds))
    _scatter(plain, milliseconds)
    _scatter(relative, ratios)
    plain.set(title="every trial", xlabel=f"estimated ms, at the median {rate / 1e9:.2f} GHz", ylabel="measured ms")
    relative.set(title="over the heuristics' choice: below 1 is a miss", xlabel="estimated", ylabel="measured")
    relative.axhline(1, color="0.3", linewidth=0.8, linestyle=":")
    for axes in (plain, relative):
        ends = axes.get_xlim()
        axes.plot(ends, ends, color="0.3", linewidth=0.8, label="a perfect model")
    _save(figure, file)


def plot_regret(comparisons: Iterable[Comparison], file: File) -> None:
    """How much longer each heuristic's choice takes than the tuned plan. Of many layers, the worst are shown."""
    every = _listed(comparisons)
    shown = sorted(every, key=lambda each: -_worst_regret(each))[:_MOST_BARS]
    title = "Regret"
    if len(shown) < len(every):
        title += f": the worst {len(shown)} of {len(every)}"
    names = list(every[0].regret)
    figure, (axes,) = _figure(title, 8, 1.8 + (0.12 + 0.1 * len(names)) * len(shown))
    series = {}
    for who in names:
        mean = mean_regret(every, who)
        legend = f"{who}: not measured" if mean is None else f"{who}: {mean:.1%}"
        if 0 < (counted := len(regrets(every, who))) < len(every):
            legend += f" on {counted} of {len(every)}"
        series[legend] = [math.nan if each.doubt else 100 * each.regret[who] for each in shown]
    _bars(axes, [_regret_label(each) for each in shown], series)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.set(xlabel="% longer than the tuned plan; the legend has geometric means")
    _save(figure, file)


def _worst_regret(comparison: Comparison) -> float:
    return max((each for who in comparison.regret for each in regrets([comparison], who)), default=-math.inf)


def _regret_label(comparison: Comparison) -> str:
    """The label of a layer's bars. It says why a bar is missing, which would otherwise look like no regret."""
    remark = comparison.doubt or (comparison.invalid and f"{len(comparison.invalid)} invalid")
    return f"{comparison.layer.name}, {comparison.pass_name}" + (f" ({remark})" if remark else "")


def _marked(title: str, is_disturbed: bool) -> str:
    return f"{title}\nDISTURBED: {BUSY}" if is_disturbed else title


def _listed(comparisons: Iterable[Comparison]) -> list[Comparison]:
    found = list(comparisons)
    if not found:
        raise DescriptorError("there is nothing to plot; keep what compare_heuristics yields in a list")
    return found


def _figure(title: str, width: float, height: float, panels: int = 1, shared: bool = True) -> tuple[Any, Any]:
    figure = require_matplotlib().figure.Figure((width, height), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    (row,) = figure.subplots(1, panels, sharex=shared, sharey=shared, squeeze=False)
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    return figure, row


def _bars(axes: Any, labels: Sequence[str], series: dict[str, list[float]]) -> None:
    height = 0.8 / len(series)
    for i, (label, values) in enumerate(series.items()):
        places = [place - 0.4 + (i + 0.5) * height for place in range(len(labels))]
        axes.barh(places, values, height, label=label, color=_COLOURS[i % len(_COLOURS)])
    axes.set_yticks(range(len(labels)), [label[-40:] for label in labels], parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(axis="x", color="0.9")


def _scatter(axes: Any, points: Iterable[tuple[str, float, float]]) -> None:
    groups: dict[str, list[tuple[float, float]]] = {}
    for label, x, y in points:
        groups.setdefault(label, []).append((x, y))
    for i, label in enumerate(sorted(groups)):
        style = {"color": _COLOURS[i % len(_COLOURS)], "marker": _MARKERS[i % len(_MARKERS)]}
        axes.scatter(*zip(*groups[label], strict=True), 22, label=label, alpha=0.7, linewidths=0, **style)
    axes.set(xscale="log", yscale="log")
    ticker = require_matplotlib().ticker
    for axis, (low, high) in ((axes.xaxis, axes.get_xlim()), (axes.yaxis, axes.get_ylim())):
        axis.set_major_locator(ticker.LogLocator(subs=_ticks_in_a_decade(low, high)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(ticker.NullLocator())
    axes.grid(color="0.9")


def _ticks_in_a_decade(low: float, high: float) -> tuple[float, ...]:
    """Where a logarithmic axis has ticks. A shorter axis gets more in each decade."""
    if high > 300 * low:
        return (1,)
    if high > 6 * low:
        return (1, 2, 5)
    return (1, 1.2, 1.5, 2, 3, 4, 5, 6, 7, 8, 9)


def _save(figure: Any, file: File) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=min(len(labels), 3), frameon=False)
    try:
        figure.savefig(file, dpi=110)
    except (OSError, ValueError) as error:
        raise DescriptorError(f"the plot cannot be written to {file}: {error}") from None
