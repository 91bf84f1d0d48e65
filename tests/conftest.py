import dataclasses
import functools
import os

import ml_dtypes  # noqa: F401  (lets tests name bfloat16 and float8 to NumPy)
import pytest
import system_packages
from effort import LONG
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

from convplan import Layer
from convplan.codegen.compiling import workshop
from convplan.network.scheduling import bands, schedule
from convplan.planning import calibrated
from convplan.tuning import other_programs

# Seeded, and without shrinking: every example compiles kernels.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis would mix in the constants of whatever modules are imported, making examples depend on the order of tests.
providers._get_local_constants = lambda: providers._local_constants


def pytest_collection_modifyitems(items):
    for item in items if LONG else ():
        item.add_marker(pytest.mark.timeout(0))


def pytest_terminal_summary(terminalreporter):
    if LONG:
        reports = [each for group in terminalreporter.stats.values() for each in group if hasattr(each, "when")]
        counts = [dict(each.user_properties).get("layer_passes", 0) for each in reports if each.when == "teardown"]
        terminalreporter.write_line(f"{sum(counts)} layer-passes ran")
    packages = system_packages.missing(system_packages.PACKAGES)
    if packages and terminalreporter.stats.get("skipped"):
        terminalreporter.write_line(f"Tests that need these missing system packages skip: {' '.join(packages)}")


@pytest.fixture(autouse=True)
def count_layer_passes(monkeypatch, record_property):
    """Counts each pass of each layer once at each size, however often it runs in this process."""
    real, count = Layer.execute, 0

    @functools.wraps(real)  # test_release.py reads its signature
    def execute(layer, pass_name, **options):
        nonlocal count
        real(layer, pass_name, **options)
        seen, run = vars(layer).setdefault("counted", set()), (pass_name, *layer.sizes.values())
        count += run not in seen
        seen.add(run)

    if LONG:
        monkeypatch.setattr(Layer, "execute", execute)
    yield
    record_property("layer_passes", count)


@pytest.fixture(scope="session", autouse=True)
def session_cache_folder(tmp_path_factory):
    """Keeps fixtures of any scope away from the user's own cache."""
    os.environ["CONVPLAN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("CONVPLAN_CACHE_MB", None)


class _NoHelper:
    def __init__(self, modules):
        pass

    def result_of(self, call):
        return None


@pytest.fixture(autouse=True)
def no_helper_processes(monkeypatch):
    """The tests keep all cores busy, and a helper would not see what they patch."""
    monkeypatch.setattr(workshop, "JOBS_PER_HELPER", 10**9)
    monkeypatch.setattr("convplan.onnx.session.dispatcher.Helper", _NoHelper)


@pytest.fixture(autouse=True)
def no_other_programs(monkeypatch):
    """The tests run beside each other, so their timings would count as disturbed."""
    monkeypatch.setattr(other_programs, "_reading", lambda: None)


@pytest.fixture
def busy_machine(monkeypatch):
    monkeypatch.setattr(other_programs.LoadWatch, "is_disturbed", lambda watch: True)


@pytest.fixture(autouse=True)
def no_family_numbers(monkeypatch, request):
    """So that a test meets the same plans on any processor of one instruction set."""
    if not request.node.get_closest_marker("family_numbers"):
        monkeypatch.setattr(calibrated, "_family_fields", dict)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """No test sees the kernels or the tuning of another."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CONVPLAN_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def banding(monkeypatch):
    """Sets how few bytes of L2 the bands are cut for. They are then cut whatever it costs."""

    def set_l2(l2):
        def in_bands(steps, touches, target, *others):
            return bands.in_bands(steps, touches, dataclasses.replace(target, l2=l2), *others)

        monkeypatch.setattr(schedule, "in_bands", in_bands)

    monkeypatch.setattr(bands, "_operations_per_byte", lambda *_: 10**6)
    return set_l2
