import collections
import compileall
import dataclasses
import functools
import gc
import hashlib
import os
import tempfile
import zlib
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets tests name bfloat16 and float8 to NumPy)
import pytest
import system_packages
from effort import LONG
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

from convplan import Layer
from convplan.codegen.compiling import workshop
from convplan.codegen.cpu import jit
from convplan.network.scheduling import bands, schedule
from convplan.planning import calibrated
from convplan.tuning import other_programs

# Compiling makes many objects, and frees nearly all without the collector.
gc.set_threshold(50_000)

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


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", help="run only one of several equal shares of the tests, such as 3/8")


def pytest_configure(config):
    config.addinivalue_line("markers", "counts_as(kind): the long form prints how many tests of each kind passed")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the workers and all other processes. Idle threads of it spin
    # Hundreds of tests start Python. Under PYTHONDONTWRITEBYTECODE, each would compile the package's source again.
    if not hasattr(config, "workerinput"):
        for folder in ("convplan", "convplan/codegen", "convplan/layouts", "tests/support"):
            compileall.compile_dir(config.rootpath / folder, quiet=2)


def pytest_collection_modifyitems(config, items):
    part, parts = map(int, config.getoption("part").split("/"))
    if not 1 <= part <= parts:
        raise pytest.UsageError(f"--part counts from 1/{parts} to {parts}/{parts}")
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % parts == part - 1]
    for item in items:
        item.runtest = functools.partial(_on_a_roomy_stack, item.runtest)
        if LONG:
            item.add_marker(pytest.mark.timeout(0))
            item.user_properties += [(mark.args[0], 1) for mark in item.iter_markers("counts_as")]


def _on_a_roomy_stack(function):
    """CPython keeps frames in small chunks, and maps and unmaps one whenever a call crosses the end of another.

    The emitters recurse deeply, so that takes a tenth of some tests. A huge frame gets a chunk with room for the rest.
    """
    function()


_on_a_roomy_stack.__code__ = _on_a_roomy_stack.__code__.replace(co_stacksize=1 << 16)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through PyTorch and all the tests


@pytest.fixture(scope="module", autouse=True)
def survivors_frozen():
    yield
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    if LONG:
        counts = collections.Counter()
        for report in terminalreporter.stats.get("passed", ()):
            for kind, count in report.user_properties:
                counts[kind] += count
        for kind, count in sorted(counts.items()):
            terminalreporter.write_line(f"{count} {kind} passed")
    packages = system_packages.missing(system_packages.PACKAGES)
    if packages and terminalreporter.stats.get("skipped"):
        terminalreporter.write_line(f"Tests that need these missing system packages skip: {' '.join(packages)}")


@pytest.fixture(autouse=LONG)
def count_layer_passes(monkeypatch, record_property):
    """Counts each pass of each layer once at each size, however often it runs in this process."""
    real = Layer.execute

    @functools.wraps(real)  # test_release.py reads its signature
    def execute(layer, pass_name, **options):
        real(layer, pass_name, **options)
        seen, run = vars(layer).setdefault("counted", set()), (pass_name, *layer.sizes.values())
        if run not in seen:
            record_property("layer-passes", 1)
        seen.add(run)

    monkeypatch.setattr(Layer, "execute", execute)


@pytest.fixture(scope="session", autouse=True)
def session_cache_folder(tmp_path_factory):
    """Keeps fixtures of any scope away from the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["CONVPLAN_CACHE_DIR"] = str(folder)
    os.environ.pop("CONVPLAN_CACHE_MB", None)
    return folder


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
def cache_folder(session_cache_folder, monkeypatch):
    """No test sees the kernels or the tuning of another."""
    folder = Path(tempfile.mkdtemp(dir=session_cache_folder))  # pytest's own way lists all earlier folders
    monkeypatch.setenv("CONVPLAN_CACHE_DIR", str(folder))
    return folder


_object_code = {}


@pytest.fixture(autouse=not LONG)
def equal_ir_compiled_once(monkeypatch, request):
    """Many tests emit the same kernels. Those of codegen/ may patch what LLVM is given, so they share nothing."""
    real = jit.object_code

    def object_code(ir, target):
        key = hashlib.sha256(ir.encode()).digest(), target
        if key not in _object_code:
            _object_code[key] = real(ir, target)
        return _object_code[key]

    if request.path.parent.name != "codegen":
        monkeypatch.setattr(jit, "object_code", object_code)


@pytest.fixture
def banding(monkeypatch):
    """Sets how few bytes of L2 the bands are cut for. They are then cut whatever it costs."""

    def set_l2(l2):
        def in_bands(steps, touches, target, *others):
            return bands.in_bands(steps, touches, dataclasses.replace(target, l2=l2), *others)

        monkeypatch.setattr(schedule, "in_bands", in_bands)

    monkeypatch.setattr(bands, "_operations_per_byte", lambda *_: 10**6)
    return set_l2
