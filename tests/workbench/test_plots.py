"""Error bars, and plots that name their points and clip nothing."""

import itertools
import math

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from convplan import ConvDescriptor, Plan, Trial, workbench
from convplan.workbench import plots, regret

DESC = ConvDescriptor.parse("mb1ic16ih8oc16kh1")
AWKWARD = "_$\\frac{$ " + "long " * 20


def comparison(name, slowdown, spread=0.03):
    def trial(height, seconds, heuristic=None, rematch=True):
        found = Trial("fwd", Plan({"fwd": {"solver": "gather", "tile_height": height}}), seconds, 1e9)
        found.heuristic, found.rematch, found.spread = heuristic, rematch, spread
        return found

    trials = trial(1, 1, rematch=False), trial(2, 0.9, rematch=False), trial(2, 1), trial(2, 1, "convplan")
    trials += (trial(3, slowdown, AWKWARD),)
    regrets = {"convplan": 0.0, AWKWARD: slowdown - 1}
    return workbench.Comparison(workbench.NamedLayer(name, DESC), "fwd", trials[1].plan, 1, regrets, trials)


@pytest.fixture
def figures(monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    return drawn


def assert_unclipped(figure):
    figure.draw_without_rendering()
    box = figure.get_tightbbox()
    assert min(box.min) >= 0 and all(box.max <= figure.get_size_inches())


def test_a_margin_is_two_standard_errors():
    single = comparison("a", 1.5)
    own = 2 * 1.5 * 1.88 * math.hypot(0.03, 0.03) / 3
    assert single.margin == {"convplan": 0, AWKWARD: pytest.approx(own)}
    assert regret.mean_margin([single] * 4, AWKWARD) == pytest.approx(own / 2)
    assert regret.mean_margin([comparison("a", 1), comparison("b", 4)], AWKWARD) == pytest.approx(2 * math.log(4))
    without_rematch = single._replace(trials=single.trials[:2])
    assert math.isnan(without_rematch.margin[AWKWARD]) and regret.mean_margin([without_rematch], AWKWARD) is None


def test_an_outlier_does_not_flatten_the_regret_plot(figures):
    workbench.plot_regret([comparison(AWKWARD, 1.1), comparison("outlier", 100)], "unused")
    assert_unclipped(figures[0])
    (axes,) = figures[0].axes
    assert axes.patches[-1].get_window_extent().width > axes.bbox.width / 6
    ends = axes.collections[-1].get_segments()[-1][:, 0]
    assert list(ends) == pytest.approx([10 - 5.85, 10 + 5.85], abs=0.01)
    assert figures[0].legends[0].get_texts()[1].get_text().startswith(" _\\$\\frac{\\$ long")


@pytest.mark.parametrize("layers", [3, 12])
def test_the_roofline_names_each_point_apart_from_the_others(layers, figures):
    same = {"problem": "", "pass": "fwd", "repeats": 1, "ms": 1, "flops": 90, "bytes": 3, "gflops": 50}
    same |= {"peak_gflops": 100, "copy_gbps": 20, "disturbed": False}
    rows = [
        same | {"name": f"{AWKWARD[: 2 * layers**2]} {i}", "solver": f"word_winograd_correlate{i}"}
        for i in range(layers)
    ]
    plots.plot_roofline(rows, AWKWARD * 3, "unused")
    (figure,) = figures
    assert_unclipped(figure)
    names = figure.axes[0].texts
    boxes = [Text.get_window_extent(name) for name in names]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    written = names if layers == 3 else figure.legends[0].get_texts()
    assert [int(text.get_text().split()[-1]) for text in written] == list(range(layers))
