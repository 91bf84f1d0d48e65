import sys

import emulated_cupy
import pytest
from emulated_machine import Machine
from host_compiler import Compiler

from convplan import UnsupportedError
from convplan.codegen.cuda import gpu, nvrtc
from convplan.memory import gpu_copy as gpu_copying


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m card` selects the tests that need one."""
    for item in filter(_needs_card, items):
        item.add_marker("card")


def _needs_card(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "card" in item.fixturenames or parameters.get("cupy") == "card"


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("emulation"))


@pytest.fixture
def machine(compiler, monkeypatch):
    """Puts an emulated machine behind `import cupy`, and the host's compiler in NVRTC's place."""
    machine = Machine(compiler)
    monkeypatch.setitem(sys.modules, "cupy", emulated_cupy.module(machine))
    monkeypatch.setattr(nvrtc, "cubin", lambda source, *options: compiler.build(source))
    gpu._opened.cache_clear()
    yield machine
    gpu._opened.cache_clear()
    gpu_copying._kernel.cache_clear()


@pytest.fixture
def card():
    try:
        return gpu.open_gpu()
    except UnsupportedError as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(params=["emulated", "card"])
def cupy(request):
    """Runs a test on the emulation, and on a real card if there is one."""
    request.getfixturevalue("machine" if request.param == "emulated" else "card")
    return gpu.load_cupy()
