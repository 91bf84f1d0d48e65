import os

import ml_dtypes  # noqa: F401  (lets tests name bfloat16 and float8 to NumPy)
import pytest
import system_packages
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

from convplan.codegen import workshop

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


def pytest_terminal_summary(terminalreporter):
    packages = system_packages.missing(system_packages.PACKAGES)
    if packages and terminalreporter.stats.get("skipped"):
        terminalreporter.write_line(f"Tests that need these missing system packages skip: {' '.join(packages)}")


@pytest.fixture(scope="session", autouse=True)
def session_cache_folder(tmp_path_factory):
    """Keeps fixtures of any scope away from the user's own cache."""
    os.environ["CONVPLAN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("CONVPLAN_CACHE_MB", None)


@pytest.fixture(autouse=True)
def no_helper_processes(monkeypatch):
    """The tests keep all cores busy, and a helper would not see what they patch."""
    monkeypatch.setattr(workshop, "JOBS_PER_HELPER", 10**9)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """No test sees the kernels or the tuning of another."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CONVPLAN_CACHE_DIR", str(folder))
    return folder
