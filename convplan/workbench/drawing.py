"""The parts of a plot. A figure grows to hold its labels and legends, and users' text is drawn as it is written."""

from __future__ import annotations

import itertools
import math
import os
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from convplan.layouts.errors import DescriptorError, UnsupportedError

File: TypeAlias = str | os.PathLike[str]
Point: TypeAlias = tuple[str, float, float]  # a label, x and y

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")  # safe for colour blindness
_MARKERS = "os^Dv"
_HATCHES = ("", "////", "....", "xxxx")  # for when the colours come round again
_LONGEST_NAME, _TITLE_LINES, _TITLE_LETTERS_PER_INCH = 90, 4, 10
_MOST_IN_PLACE, _LONGEST_IN_PLACE = 10, 32  # more names than this, or longer ones, go in a key
_KEY_LINES = 40
_NEAREST = 6  # pixels from a point to its name


def require_matplotlib() -> Any:
    try:
        import matplotlib.backends.backend_agg
        import matplotlib.figure
        import matplotlib.lines
        import matplotlib.ticker
        import matplotlib.transforms
    except ImportError:
        raise UnsupportedError("plots need matplotlib; pip install 'convplan[plot]'") from None
    return matplotlib


def plain(name: object, most: int = _LONGEST_NAME) -> str:
    """A user's text as a label. A long one keeps both ends, and matplotlib sees no formula or hidden label in it."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    if len(text) > most:
        text = f"{text[: most // 2]}\u2026{text[1 - most // 2 :]}"
    return " " * text.startswith("_") + text.replace("$", r"\$")


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def marker(number: int) -> str:
    return _MARKERS[number % len(_MARKERS)]


def new_figure(title: str, width: float, height: float, panels: int = 1, shared: bool = True) -> tuple[Any, Any]:
    matplotlib, letters = require_matplotlib(), int(width * _TITLE_LETTERS_PER_INCH)
    lines = [
        plain(line, letters)
        for paragraph in str(title).splitlines()
        for line in textwrap.wrap(paragraph, letters, max_lines=_TITLE_LINES)
    ]
    figure = matplotlib.figure.Figure((width, height + 0.2 * len(lines)), dpi=110, layout="constrained")
    matplotlib.backends.backend_agg.FigureCanvasAgg(figure)  # keeps one renderer for all the measuring of text
    heading = figure.suptitle("\n".join(lines))
    figure.set_figwidth(max(width, heading.get_window_extent().width / figure.dpi + 0.2))
    (row,) = figure.subplots(1, panels, sharex=shared, sharey=shared, squeeze=False)
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    return figure, row


def bars(
    axes: Any,
    labels: Sequence[str],
    series: Mapping[str, list[float]],
    errors: Mapping[str, list[float]] | None = None,
) -> None:
    """A group of bars for each label, with a bar for each series. Users' text must be `plain` already."""
    height = 0.8 / len(series)
    for i, (label, values) in enumerate(series.items()):
        places = [place - 0.4 + (i + 0.5) * height for place in range(len(labels))]
        hatch = _HATCHES[i // len(_COLOURS) % len(_HATCHES)]
        axes.barh(places, values, height, label=label, facecolor=colour(i), hatch=hatch)
        if errors:
            axes.errorbar(values, places, xerr=errors[label], fmt="none", color="0.15", linewidth=0.8, capsize=1.5)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(axis="x", color="0.9")


def scatter(axes: Any, points: Iterable[Point]) -> None:
    """Points on logarithmic axes, with a style for each label."""
    groups: dict[str, list[tuple[float, float]]] = {}
    for label, x, y in points:
        groups.setdefault(label, []).append((x, y))
    for i, label in enumerate(sorted(groups)):
        style = {"color": colour(i), "marker": marker(i), "alpha": 0.7, "linewidths": 0}
        axes.scatter(*zip(*groups[label], strict=True), 22, label=label, **style)
    axes.set(xscale="log", yscale="log")
    axes.margins(0.06)  # room for names
    axes.grid(color="0.9")


def save(figure: Any, file: File, named: Mapping[Any, Sequence[Point]] | None = None) -> None:
    """Finish the figure and write it. `named` has, for some of its axes, the points to write a name beside."""
    named = named or {}
    names = [name for points in named.values() for name, _, _ in points]
    if len(names) > _MOST_IN_PLACE or any(len(name) > _LONGEST_IN_PLACE for name in names):
        named = _numbered(figure, named)
    widths = [label.get_window_extent().width for label in figure.axes[0].get_yticklabels()]
    figure.set_figwidth(figure.get_figwidth() + max(widths, default=0) / figure.dpi)
    _add_legend(figure)
    for axes in figure.axes:
        _set_logarithmic_ticks(axes)
    if named:
        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # names are placed in pixels, so nothing may move from here on
    for axes, points in named.items():
        _write_names(axes, points)
    try:
        figure.savefig(file, dpi="figure")
    except (OSError, ValueError) as error:
        raise DescriptorError(f"the plot cannot be written to {file}: {error}") from None


def _add_legend(figure: Any) -> None:
    """Put the legend below the plot, in as many columns as fit."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    for columns in range(max(min(len(labels), 4), 1), 0, -1):
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
        width, height = legend.get_window_extent().size / figure.dpi + 0.2
        if width <= figure.get_figwidth() or columns == 1:
            break
        legend.remove()
    figure.set_size_inches(max(figure.get_figwidth(), width), figure.get_figheight() + height)


def _numbered(figure: Any, named: Mapping[Any, Sequence[Point]]) -> dict[Any, Sequence[Point]]:
    """The points with numbers for names. A key to the numbers is added on the right."""
    names = dict.fromkeys(name for points in named.values() for name, _, _ in points)
    numbers = {name: str(number) for number, name in enumerate(names, 1)}
    key = figure.legend(
        [require_matplotlib().lines.Line2D([], [], visible=False)] * len(names),
        [f"{number}  {plain(name)}" for name, number in numbers.items()],
        loc="outside right center",
        ncols=math.ceil(len(names) / _KEY_LINES),
        fontsize=8,
        handlelength=0,
        frameon=False,
    )
    width, height = key.get_window_extent().size / figure.dpi
    figure.set_size_inches(figure.get_figwidth() + width, max(figure.get_figheight(), height + 1))
    return {axes: [(numbers[name], x, y) for name, x, y in points] for axes, points in named.items()}


def _write_names(axes: Any, points: Sequence[Point]) -> None:
    """Write each name in the nearest place within the axes that covers no named point and no other name."""
    box, frame = require_matplotlib().transforms.Bbox.from_bounds, axes.bbox
    pixels = [axes.transData.transform((x, y)) for _, x, y in points]
    taken = [box(x - 4, y - 4, 8, 8) for x, y in pixels]
    leader = {"arrowstyle": "-", "color": "0.2", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
    backing = {"pad": 0, "facecolor": "white", "alpha": 0.7, "linewidth": 0}
    for (name, *point), (x, y) in zip(points, pixels, strict=True):
        text = axes.text(0, 0, plain(name), fontsize=7.5)
        width, height = text.get_window_extent().size
        text.remove()
        places: list[tuple[Any, ...]] = []
        for reach, (right, up) in itertools.product(range(_NEAREST, 90, 9), itertools.product((1, -1, 0), (0, 1, -1))):
            place = box(
                x + right * reach + (right - 1) * width / 2, y + up * reach + (up - 1) * height / 2, width, height
            )
            is_outside = not (frame.contains(*place.min) and frame.contains(*place.max))
            places.append((is_outside, place.padded(1).count_overlaps(taken), len(places), place))
            if not any(places[-1][:2]):
                break
        *_, place = min(places)
        taken.append(place)
        offset = (place.min + place.size / 2 - (x, y)) * 72 / axes.figure.dpi
        style = {"fontsize": 7.5, "ha": "center", "va": "center", "bbox": backing}
        is_adjacent = place.padded(_NEAREST + 1).contains(x, y)
        axes.annotate(
            plain(name), point, offset, textcoords="offset points", arrowprops=None if is_adjacent else leader, **style
        )


def _set_logarithmic_ticks(axes: Any) -> None:
    ticker = require_matplotlib().ticker
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log" and axis.get_transform().base == 10:
            axis.set_major_locator(ticker.LogLocator(subs=_ticks_in_a_decade(*axis.get_view_interval())))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_locator(ticker.NullLocator())


def _ticks_in_a_decade(low: float, high: float) -> tuple[float, ...]:
    """Where a logarithmic axis has ticks. A shorter axis gets more in each decade."""
    if high > 300 * low:
        return (1,)
    if high > 6 * low:
        return (1, 2, 5)
    return (1, 1.2, 1.5, 2, 3, 4, 5, 6, 7, 8, 9)
