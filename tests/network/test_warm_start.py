"""A network comes whole from the disk cache, and only when nothing that shaped it has changed."""

import subprocess
import sys

import numpy as np
import pytest
import stored
from graphs import arrays_for, conv, each, run

import convplan
from convplan import ConvDescriptor, Graph, NormDescriptor, ResizeDescriptor, create_network
from convplan.network.compiling import compiler

RANDOM = np.random.default_rng(0)
WEIGHTS, SCALE = RANDOM.normal(size=(32, 32, 3, 3)), RANDOM.normal(size=32)


@pytest.fixture
def compilations(monkeypatch):
    """Has an entry for each graph that is fused and scheduled."""
    found, schedule = [], compiler.schedule
    monkeypatch.setattr(compiler, "schedule", lambda *arguments: found.append(None) or schedule(*arguments))
    return found


def upsampling(weights=WEIGHTS, scale=SCALE, name="conv", layout="channels_first"):
    """Its filter is derived twice: it takes in the upsampling, and then the norm."""
    graph = Graph()
    x = graph.input("x", (1, 32, 5, 5), layout=layout)
    y = graph.add(ResizeDescriptor(x.shape, 10), input=x)
    y = graph.add(ConvDescriptor(y.shape, weights.shape, padding=1), input=y, filter=weights, name=name)
    vectors = {"scale": scale, "bias": SCALE, "running_mean": SCALE, "running_variance": np.ones(32)}
    graph.output("y", graph.add(NormDescriptor(y.shape, statistics="running"), input=y, **vectors))
    return graph


def result(graph, **keywords):
    return run(create_network(graph, **keywords), arrays_for(x=(1, 32, 5, 5)))["y"]


def test_an_equal_graph_is_not_fused_or_placed_again(compilations):
    np.testing.assert_array_equal(result(upsampling()), result(upsampling(WEIGHTS.copy(), SCALE.copy())))
    assert len(compilations) == 1


def test_the_cache_holds_no_filter(cache_folder):
    create_network(upsampling())
    assert max(path.stat().st_size for path in cache_folder.glob("kernels/*/*")) < WEIGHTS.nbytes


def one_changed(array):
    changed = array.copy()
    changed.flat[-1] += 1
    return changed


@pytest.mark.parametrize(
    "changes",
    [
        {"weights": one_changed(WEIGHTS)},
        {"weights": WEIGHTS.swapaxes(0, 1)},  # the same bytes
        {"weights": WEIGHTS[::-1]},
        {"scale": one_changed(SCALE)},
        {"name": "other"},
        {"layout": "channels_last"},
    ],
)
def test_a_changed_graph_gets_its_own_network(changes, compilations, monkeypatch):
    result(upsampling())
    found = result(upsampling(**changes))
    assert len(compilations) == 2
    monkeypatch.setenv("CONVPLAN_CACHE_MB", "0")
    np.testing.assert_array_equal(found, result(upsampling(**changes)))


@pytest.mark.parametrize(
    "keywords", [{"threads": 3}, {"algorithm": "direct"}, {"isa": "generic"}, {"heuristic": lambda decision: None}]
)
def test_other_options_get_their_own_network(keywords, compilations):
    create_network(upsampling(), threads=1)
    create_network(upsampling(), **{"threads": 1, **keywords})
    assert len(compilations) == 2


def test_new_tuning_is_used(compilations):
    asked = []
    create_network(upsampling(), heuristic=lambda decision: asked.append(decision.descriptor))
    create_network(upsampling())
    convplan.tune(asked[0], budget=0.01, passes="fwd", constant_filter=True, progress=False)
    create_network(upsampling())
    assert len(compilations) == 3


def test_a_deep_network_for_a_range_comes_back(compilations):
    """Every value lives to the end, so each offset is a formula of all those below it."""

    def deep():
        graph = Graph()
        x = graph.input("x", (1, 16, convplan.Size("length", 2, 50)))
        y, skips = x, []
        for number in range(400):
            skips.append(y)
            y = conv(graph, y, 16)[0] if number == 0 else graph.add(convplan.PoolDescriptor(y.shape, 1), input=y)
        for skip in skips:
            y = each(graph, y, "add", skip)
        graph.output("y", y)
        network = create_network(graph)
        network.resize(length=7)
        return run(network, arrays_for(x=(1, 16, 7)))["y"]

    np.testing.assert_array_equal(deep(), deep())
    assert len(compilations) == 1


def test_another_process_imports_no_fusion_schedule_or_solver():
    program = """
import numpy, convplan, stored
network = convplan.create_network(stored.graph_of_every_kind()[0])
network.resize(width=10)
network.bind(x=network.tensor("x", numpy.indices(network.shape("x"))[3]), y=network.tensor("y"))
network.execute("fwd")
print(network.explain(), network.bound("y").numpy().tolist())
print([name for name in sys.modules if name.endswith(("fusing.fusion", "scheduling.schedule", "solvers.registry"))])
"""
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, {stored.__file__.rpartition('stored')[0]!r}){program}",
    ]
    cold, warm = (subprocess.run(command, capture_output=True, text=True, check=True).stdout for _ in range(2))
    assert cold.splitlines()[:-1] == warm.splitlines()[:-1]
    assert cold.splitlines()[-1] != warm.splitlines()[-1] == "[]"
