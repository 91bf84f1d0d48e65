"""The kinds of fault that recur in convolution libraries. CONVPLAN_TRUST=long runs the long form of each test."""

import pytest
from effort import LONG

from convplan import Layer


def pytest_collection_modifyitems(items):
    for item in items if LONG else ():
        item.add_marker(pytest.mark.timeout(0))


@pytest.fixture(autouse=True)
def count_layer_passes(monkeypatch, record_property):
    """Counts each pass of each layer once, however often it runs in this process."""
    real, count = Layer.execute, 0

    def execute(layer, pass_name, **options):
        nonlocal count
        real(layer, pass_name, **options)
        seen = vars(layer).setdefault("counted", set())
        count += pass_name not in seen
        seen.add(pass_name)

    if LONG:
        monkeypatch.setattr(Layer, "execute", execute)
        monkeypatch.setenv("CONVPLAN_CACHE_MB", "0")
    yield
    record_property("layer_passes", count)


def pytest_terminal_summary(terminalreporter):
    if LONG:
        reports = [each for group in terminalreporter.stats.values() for each in group if hasattr(each, "when")]
        counts = [dict(each.user_properties).get("layer_passes", 0) for each in reports if each.when == "teardown"]
        terminalreporter.write_line(f"{sum(counts)} layer-passes ran")
