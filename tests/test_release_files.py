"""The saved streams, training steps and workbench files in released/ open whole."""

import json
import pickle
import shutil
from pathlib import Path

import graphs
import numpy as np
import pytest
import stored

import convplan
from convplan import ConvDescriptor, workbench
from convplan.workbench.journal import Journal

RELEASED = Path(__file__).parent / "released"
pytestmark = pytest.mark.filterwarnings("ignore:.*compiled again")
# What the release that wrote the files computed in its first eight steps.
LOSSES = [2.874472, 3.170428, 2.479275, 3.032439, 2.341385, 1.640415, 1.892952, 1.442580]


def test_a_released_saved_stream_opens():
    stream, whole = convplan.load(RELEASED / "stream-v1.cvp"), convplan.create_network(stored.signal_graph())
    whole.resize(time=40)
    x = np.random.default_rng(0).standard_normal((1, 4, 40), "float32")
    results = [stream.push({"x": chunk}) for chunk in np.split(x, [3, 20], axis=2)] + [stream.finish()]
    joined = np.concatenate([each["y"] for each in results], axis=2)
    np.testing.assert_allclose(joined, graphs.run(whole, {"x": x})["y"], rtol=1e-5, atol=1e-5)


def test_a_released_training_step_goes_on_from_where_it_was_saved():
    """It was saved after four steps, with its weights, Adam's moments and the dropout's counter."""
    np.testing.assert_allclose(stored.losses_of(convplan.load(RELEASED / "training-v1.cvp")), LOSSES[4:], rtol=1e-4)


def test_a_released_training_graph_unpickles():
    graph = pickle.loads((RELEASED / "pickles-v3.pickle").read_bytes())["training graph"]
    np.testing.assert_allclose(stored.losses_of(convplan.create_network(graph)), LOSSES[:4], rtol=1e-4)


def test_a_released_journal_of_version_2_is_used(monkeypatch, tmp_path):
    file = shutil.copy(RELEASED / "journal-v2.jsonl", tmp_path)
    line = json.loads(Path(file).read_text())
    find = Journal.find
    monkeypatch.setattr(Journal, "find", lambda self, _: find(self, line["question"]))  # it was another machine's
    rules, layers = {"random": workbench.RandomSearch(2, seed=1)}, workbench.read_layers("mb1ic8ih8oc8kh3ph1")
    (found,) = workbench.compare_heuristics(layers, rules, passes="fwd", resume=file, isa="generic")
    result = line["result"]
    assert (found.seconds, found.regret, found.disturbed) == (result["seconds"], result["regret"], result["disturbed"])
    fields = ("seconds", "spread", "heuristic", "rematch")
    assert [[getattr(trial, name) for name in fields] for trial in found.trials] == [
        [trial[name] for name in fields] for trial in result["trials"]
    ]


@pytest.mark.parametrize("name", ["trials-v2.csv", "trials-v2.jsonl", "report-v1.csv", "report-v1.json"])
def test_released_tables_read_as_layers(name):
    texts = ["mb1ic8ih8oc8kh3ph1", "g4mb2ic8ih9oc8kh3sh2"][: 1 if name.startswith("trials") else 2]
    found = dict.fromkeys(layer.descriptor for layer in workbench.read_layers(RELEASED / name))
    assert list(found) == [ConvDescriptor.parse(text) for text in texts]
