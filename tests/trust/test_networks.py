"""Random graphs against their mirrors: in any layout, fused, in bands, in a poisoned arena and on awkward data."""

import numpy as np
import pytest
from effort import either
from graphs import run
from poisoning import poisoned_arena  # noqa: F401
from random_graphs import RandomGraph, RandomTrainingGraph
from torch_fixtures import fresh_torch  # noqa: F401

import convplan

pytestmark = pytest.mark.usefixtures("poisoned_arena")


@pytest.mark.counts_as("random networks")
@pytest.mark.parametrize("seed", range(either(8, 2000)))
def test_a_random_graph(seed, banding):
    made = RandomGraph(seed)
    if seed % 4:
        banding(16 << 10 << seed % 4 // 2)
    network = convplan.create_network(made.graph, threads=(1, 2, 3, 16, 5)[seed % 5])
    found = run(network, made.inputs)
    for name, wanted in made.wanted(made.inputs).items():
        error = np.abs(found[name] - wanted).max() / max(np.abs(wanted).max(), 1)
        assert error < 1e-4, f"{name}\n{network.explain()}"
    for kind, inputs in made.awkward_inputs():
        made.assert_gives(run(network, inputs), inputs, f"with {kind}\n{network.explain()}")


@pytest.mark.counts_as("random networks")
@pytest.mark.parametrize("seed", either([*range(6), 45, 174], range(1000)))  # those two have prologues
def test_a_random_graph_at_medium_precision(seed, banding):
    made = RandomGraph(seed)
    if seed % 2:
        banding(16 << 10)
    network = convplan.create_network(made.graph, threads=2, precision="medium")
    found = run(network, made.inputs)
    for name, wanted in made.wanted(made.inputs).items():
        assert np.linalg.norm(found[name] - wanted) <= 2e-2 * np.linalg.norm(wanted), f"{name}\n{network.explain()}"


@pytest.mark.counts_as("random training graphs")
@pytest.mark.parametrize("seed", range(either(3, 1200)))
def test_a_random_training_graph(seed):
    made = RandomTrainingGraph(seed, way=("bwd", "sgd", "adam")[seed % 3])
    network = convplan.create_network(made.graph, threads=(1, 2, 3, 16, 5)[seed % 5], reproducible=seed % 7 == 6)
    made.has_winograd_upd = "winograd_correlate" in network.explain()
    for kind, inputs in [("ordinary data", made.inputs), *made.awkward_inputs()]:
        made.assert_gives(run(network, made.bound(inputs)), inputs, f"with {kind}\n{network.explain()}")
