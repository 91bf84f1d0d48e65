"""The benchmarks of whole models, and the studies, on models and layers that are far smaller than their own."""

import json
import math
import os
import sys

import onnx
import pytest
import system_packages
import torch
import transformers
from torch import nn

from convplan.bench import call_studies, cut_study, layer_studies, torch_models, torch_studies, zoo
from convplan.cli import main
from convplan.tuning import timing
from convplan.workbench import read_layers


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "LONG_REST_SECONDS", 0)
    monkeypatch.setitem(sys.modules, "openvino", None)  # as in the tests' own environment
    models = {
        "resnet50": (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.Dropout()), (3, 8, 8)),
        "unet": (lambda: zoo.Level(3, 4, 1), (3, 8, 8)),
    }
    monkeypatch.setattr(zoo, "MODELS", models)
    yield
    torch.set_num_threads(threads)
    torch.compiler.reset()


@pytest.fixture
def bench(capsys):
    def run(arguments, status=0):
        assert main(["bench", *arguments.split(), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def test_a_classifier_from_a_folder_is_timed_in_every_way(bench, tmp_path):
    settings = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(settings).save_pretrained(tmp_path)
    rows = bench(f"torch:{tmp_path} --size height=16 --size width=16 --rounds 1")["rows"]
    inference, training = ["PyTorch", "ONNX Runtime", "convert", "compile", "frozen"], ["PyTorch", "convert", "compile"]
    assert [row["title"] for row in rows] == inference + training and all(row["correct"] for row in rows)
    assert [row["over_pytorch"] for row in rows[:5]] == pytest.approx([rows[0]["ms"] / row["ms"] for row in rows[:5]])


def test_training_with_dropout_agrees_with_eager_pytorch(bench):
    rows = bench("torch:resnet50 --passes bwd --rounds 1 --alone")["rows"]
    assert [(row["title"], row["correct"]) for row in rows] == [("convert", True), ("compile", True)]


@pytest.mark.parametrize("arguments, ours", [("torch:all --inference", "frozen"), ("onnx:all", "convplan")])
def test_several_models_have_a_mean(arguments, ours, bench):
    report = bench(f"{arguments} --rounds 1 --against onnxruntime")
    assert [row["title"] for row in report["rows"]] == ["ONNX Runtime", ours] * 2
    first, second = (row["over_onnxruntime"] for row in report["rows"][1::2])
    assert report["geometric_mean"] == pytest.approx(math.sqrt(first * second))


def test_an_8_bit_model_is_compared_with_the_float_one(bench):
    rows = bench("onnx:unet --dtype uint8 --rounds 1")["rows"]
    assert len(rows) == 2 and all(1e-4 < row["difference"] < 0.1 for row in rows)


def test_a_wrong_model_on_a_busy_machine_is_marked(busy_machine, monkeypatch, capsys):
    monkeypatch.setattr(torch_models, "compiled", lambda model, *_, **__: lambda x: model(x) + 0.01)
    assert main(["bench", "torch:all", "--inference", "--rounds", "1", "--against", "pytorch"]) == 1
    output = capsys.readouterr()
    assert "WRONG  DISTURBED" in output.out and output.out.endswith("2 models  DISTURBED\n")
    assert "unet, inference" in output.err


@pytest.fixture
def little_studies(monkeypatch, tmp_path):
    layers = [*read_layers("mb1ic8ih4oc8kh1"), *read_layers('mb1ic8ih4oc8kh3ph1n"3x3"')]
    monkeypatch.setattr(layer_studies, "_resnet", lambda batch=1: layers)
    monkeypatch.setattr("convplan.bench.conversion_study._SHAPES", [(1, 3, 8)])
    monkeypatch.setattr("convplan.bench.conversion_study._TYPES", [("uint8", "float32")])
    monkeypatch.setattr("convplan.bench.conversion_study._PHOTOGRAPHS", [(1, 4, 4, 3)])
    monkeypatch.setattr(layer_studies, "_GROWN", {"ic32oc32kh3ph1": 8})
    monkeypatch.setattr(layer_studies, "PASSES", ["fwd"])
    monkeypatch.setattr(call_studies, "_FILTER_SHAPES", [(outputs, 1, 1) for outputs in (1, 2, 3, 4)])
    monkeypatch.setattr(call_studies, "_LENGTHS", 2)
    monkeypatch.setattr(call_studies, "_PROCESSES", 1)
    monkeypatch.setattr("convplan.bench.serving_study._OCR_PACKAGES", ())
    monkeypatch.setattr(torch_studies, "_INPUTS", {"resnet50": (1, 3, range(8, 99), 8)})
    monkeypatch.setattr(torch_studies, "_CALLS", 3)
    monkeypatch.setattr("convplan.bench.stream_study.MODELS", {"one": (lambda: nn.Conv1d(2, 2, 3), (1, 2, 4), 2)})
    monkeypatch.setattr("convplan.bench.step_study.WIDTHS", {"tiny": (3,)})
    monkeypatch.setattr("convplan.bench.step_study._SIDE", 4)
    inputs = {
        "rhasspy/piper-voices": "int64[1, n] input, int64[1] input_lengths, float[3] scales",
        "Xenova/all-MiniLM-L6-v2": "int64[1, n] input_ids, int64[1, n] attention_mask, int64[1, n] token_type_ids",
    }

    def download(repository, path):
        first = inputs[repository].split()[2].rstrip(",")
        text = f"model ({inputs[repository]}) => (float[1, n] y) {{ y = Cast<to = 1>({first}) }}"
        onnx.save(onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text), tmp_path / "model.onnx")
        return str(tmp_path / "model.onnx")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)


@pytest.mark.parametrize(
    "name, figures",
    [
        ("overheads", 3),
        ("conversion", 7),
        ("threads", 2),
        ("types", 4),
        ("fusion", 4),
        ("growth", 3),
        ("screening", 5),
        ("density", 16),
        ("oneshot", 5),
        pytest.param("oneshot-memory", 4, marks=pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")),
        ("startup", 2),
        pytest.param("serving", 8, marks=pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")),
        ("voice", 4),
        ("text", 4),
        ("streams", 3),
        ("training-step", 2),
        ("torch-pool", 2),
        ("torch-sizes", 10),
        ("torch-ranges", 5),
    ],
)
def test_a_study_gives_its_figures_and_restores_the_cache(name, figures, bench, little_studies, cache_folder):
    rows = bench(f"study:{name}")["rows"]
    assert len({row["what"] for row in rows}) == figures and not any(row["disturbed"] for row in rows)
    for row in rows:
        if "difference" in row["what"]:
            assert row["value"] < 1e-5
        else:
            assert math.isfinite(row["value"]) and row["value"] > (-100 if row["unit"] == "%" else 0)
    assert os.environ["CONVPLAN_CACHE_DIR"] == str(cache_folder) and "CONVPLAN_CACHE_MB" not in os.environ


def test_a_study_on_a_busy_machine_is_marked(busy_machine, little_studies, capsys):
    assert main(["bench", "study:conversion"]) == 0
    output = capsys.readouterr()
    assert output.out.count("DISTURBED") == 7 and "other programs" in output.err


def test_the_study_of_cuts_gives_a_figure_for_each_cost(bench, monkeypatch):
    small = {kind: (block, [(1, 8, 4, 4)[: len(shapes[0])]]) for kind, (block, shapes) in cut_study._KINDS.items()}
    monkeypatch.setattr(cut_study, "_KINDS", small)
    monkeypatch.setattr(cut_study, "_CUT_SHAPES", [(1, 4, 2, 2), (1, 4, 8, 8)])
    monkeypatch.setattr(cut_study, "_LAYERS", 2)
    monkeypatch.setattr("convplan.tuning.timing.LONG_REST_SECONDS", 0)
    figures = {row["what"]: row["value"] for row in bench("study:cuts")["rows"]}
    assert len(figures) == 7 and all(map(math.isfinite, figures.values())) and figures["a million operations"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="the objects are for Linux")
def test_the_study_of_shipping(bench, monkeypatch):
    system_packages.require("gcc")
    monkeypatch.setattr("convplan.bench.zoo.make", lambda name: (torch.nn.Conv2d(3, 8, 3).eval(), (3, 9, 9)))
    monkeypatch.setattr("convplan.bench.shipping_study._PROCESSES", 1)
    *times, difference = (row["value"] for row in bench("study:shipping")["rows"])
    assert len(times) == 4 and min(times) > 0 == difference


@pytest.mark.parametrize("source, names", [("torch:unet", ["unet", "unet, training"]), ("onnx:unet", ["unet"])])
def test_a_model_is_projected_onto_many_threads(bench, source, names):
    threads, rows = torch.get_num_threads(), bench(f"{source} --threads 1,64 --rounds 1")["rows"]
    assert [(row["name"], row["threads"]) for row in rows] == [(name, count) for name in names for count in (1, 64)]
    assert (rows[0].get("pytorch_ms") or rows[0]["onnxruntime_ms"]) > 0 and torch.get_num_threads() == threads
    assert all(row["held_back_by"] for row in rows[1::2])
