"""What a release promises: its public names, and that the files it wrote open in every later one.

The files in released/ are never changed: a release adds its own. interface.txt, beside this file, lists today's names.
"""

import argparse
import csv
import importlib
import inspect
import io
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import companion_harness
import graphs
import numpy as np
import pytest
import stored
import torch
from harness import relative_error

import convplan
from convplan import ConvDescriptor, Plan, cli, workbench
from convplan.codegen.targets.atoms import bfloat16_atoms
from convplan.codegen.targets.cpu import host_target, host_targets, typical_cpu
from convplan.layouts.elements import FLOAT64
from convplan.layouts.layout import Rows
from convplan.layouts.stored import KINDS
from convplan.onnx.session.ports import ModelMetadata
from convplan.planning import calibrated
from convplan.problem.companions.formula import FormulaDescriptor, Operand, Term
from convplan.problem.companions.resize import ExactResize, Line, TabledResize
from convplan.solvers.registry import SOLVERS
from convplan.workbench.journal import Journal

RELEASED = Path(__file__).parent / "released"
MODULES = ("convplan", "convplan.torch", "convplan.onnx", "convplan.training", "convplan.workbench")
MADE_BY_US = (
    "Layer",
    "Network",
    "Stream",
    "Profile",
    "Value",
    "EntryPoint",
    "Decision",
    "Candidate",
    "Trial",
    "Tuning",
    "TuningInterrupted",
    "Comparison",
)
NOT_EXPORTED = ("convplan.problem", "convplan.execution", "typing")  # the modules of base classes
PLANS = [case for path in sorted(RELEASED.glob("plans-*.json")) for case in json.loads(path.read_text())]
COMPANION_PLANS = json.loads((RELEASED / "companion-plans-v1.json").read_text())
MATRIX_PLANS = json.loads((RELEASED / "companion-plans-v1-matrices.json").read_text())


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("convplan")]
    bases = [base for base in kind.__mro__[1:-1] if not base.__name__.startswith("_") and base is not BaseException]
    bases = [base for base in bases if not base.__module__.startswith(NOT_EXPORTED)]
    yield f"class {name}({', '.join(base.__name__ for base in bases)})"
    for member in sorted({each for base in ours for each in (*vars(base), *vars(base).get("__annotations__", ()))}):
        value = getattr(kind, member, None)
        if not member.startswith("_") or (member == "__init__" and kind.__name__ not in MADE_BY_US):
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) or inspect.ismethod(value) else ''}"


def commands(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for command in action.choices.values() for line in commands(command))
        elif not isinstance(action, argparse._HelpAction):
            for choice in action.choices or [""]:
                yield f"$ {parser.prog} {' '.join(action.option_strings) or action.dest} {choice}".rstrip()


def interface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield from members(name, value) if inspect.isclass(value) else [name + signature(value)]
    yield from commands(cli._parser())


def test_the_public_interface_is_the_listed_one():
    assert sorted(interface()) == sorted((RELEASED.parent / "interface.txt").read_text().splitlines())


def only_adds_options(old, new):
    """Whether the signature `new` takes every call that `old` took, with the same meaning."""
    (name, _, before), (new_name, _, after) = old.partition("("), new.partition("(")
    if name != new_name or name.startswith("class ") or not (before and after):
        return False
    was, now = (inspect.signature(eval(f"lambda {text[:-1]}: 0")).parameters for text in (before, after))
    places = [[each.name for each in side.values() if each.kind is not each.KEYWORD_ONLY] for side in (was, now)]
    is_kept = [name in now and each in (now[name], now[name].replace(default=each.empty)) for name, each in was.items()]
    is_optional = [each.default is not each.empty for each in now.values() if each.name not in was]
    return all(is_kept) and all(is_optional) and places[1][: len(places[0])] == places[0]


@pytest.mark.parametrize("listing", sorted(RELEASED.glob("interface*.txt")), ids=lambda path: path.stem)
def test_every_released_call_is_still_accepted(listing):
    today = set(interface())
    changed = set(listing.read_text().splitlines()) - today
    assert [old for old in changed if not any(only_adds_options(old, new) for new in today)] == []


def test_what_a_heuristic_is_told():
    def heuristic(decision):
        told.extend([decision, decision.target, decision.candidates[0]])

    told = []
    convplan.make_plan(ConvDescriptor.parse("ic4ih4oc4kh1"), passes="fwd", heuristic=heuristic)
    names = [
        "descriptor pass_name threads constant_filter",
        "isa features vector_bytes registers l1 l2 l3",
        "cycles arithmetic copying traffic work_items",
    ]
    assert all(hasattr(each, name) for each, listed in zip(told, names, strict=True) for name in listed.split())


@pytest.mark.parametrize("case", PLANS, ids=lambda case: f"{case['solver']}-{case['pass']}")
def test_a_released_plan_opens_whole_and_computes(case):
    desc, plan = ConvDescriptor.parse(case["layer"], **case["keywords"]), Plan.from_json(case["plan"])
    knobs = json.loads(json.dumps(plan.knobs(case["pass"])))
    assert knobs.items() >= json.loads(case["plan"])["passes"][case["pass"]].items()
    options = {"plan": plan, "threads": 2, "precision": case.get("precision", "highest")}
    assert convplan.make_plan(desc, passes=case["pass"], target=case["target"], **options) == plan
    lacks_dots = options["precision"] == "medium" and not bfloat16_atoms(host_target())
    if case["target"] in host_targets() and not lacks_dots:
        tolerance = {"highest": 1e-5, "high": 1e-3, "medium": 5e-3}[options["precision"]]
        assert relative_error(desc, case["pass"], isa=case["target"], **options) < tolerance


@pytest.mark.parametrize("case", COMPANION_PLANS + MATRIX_PLANS, ids=lambda case: case["solver"])
def test_a_released_plan_of_a_companion_opens_whole_and_computes(case):
    desc, plan = (
        eval(case["layer"], {name: getattr(convplan, name) for name in convplan.__all__}),
        Plan.from_json(case["plan"]),
    )
    for name, knobs in json.loads(case["plan"])["passes"].items():
        assert plan.knobs(name).items() >= knobs.items()
    if "options" in case:  # for a GPU, or with more rounding
        assert convplan.make_plan(desc, plan=plan, threads=2, **{"target": "avx2", **case["options"]}) == plan
    else:
        companion_harness.check(desc, plan=plan, threads=2)


def test_released_companions_unpickle_and_find_their_tuning(recwarn):
    descs = unpickled("companions")
    assert descs == [
        eval(case["layer"], {name: getattr(convplan, name) for name in convplan.__all__}) for case in COMPANION_PLANS
    ]
    convplan.import_tuning(RELEASED / "tuning-v1-companions.json")
    target = convplan.describe_target("avx2", features=(), l1=32 << 10, l2=512 << 10, l3=32 << 20)
    assert all("saved tuning" in convplan.explain(desc, passes="fwd", target=target, threads=2) for desc in descs)
    assert not recwarn


def test_a_released_slice_unpickles():
    part = unpickled("slice")
    assert part.layout == convplan.Layout("NCW4c", within=10)
    np.testing.assert_array_equal(part.numpy(), np.arange(60).reshape(2, 10, 3)[:, 4:])


def test_every_solver_has_a_released_plan():
    assert {case["solver"] for case in PLANS + COMPANION_PLANS + MATRIX_PLANS} == {solver.name for solver in SOLVERS}


def test_released_tuning_opens_whole_and_is_used(recwarn):
    entries = json.loads((RELEASED / "tuning-v1.json").read_text())["entries"]
    assert convplan.import_tuning(RELEASED / "tuning-v1.json") == len(entries) == 3
    desc = ConvDescriptor.parse("mb2ic32ih14oc48kh3ph1", bias=True, input_layout="NHWC", output_halo=1)
    target = convplan.describe_target("avx2", features=(), l1=32 << 10, l2=512 << 10, l3=32 << 20)
    plan = convplan.make_plan(desc, target=target, threads=2)
    assert convplan.explain(desc, target=target, threads=2).count("saved tuning") == 3 and not recwarn
    assert all(json.loads(plan.to_json())["passes"][entry["pass"]] == entry["knobs"] for entry in entries)


def unpickled(name):
    return pickle.loads((RELEASED / "pickles-v1" / f"{name}.pickle").read_bytes())


def test_a_released_descriptor_plan_and_layout_unpickle():
    fused = {"bias": True, "post_ops": ["relu", ("clamp", 0, 6)], "stats": "max"}
    geometry = {"groups": 2, "stride": (1, 2), "padding": [(2, 0), 1], "input_layout": "NCHW8c", "output_halo": 1}
    desc, plan = unpickled("descriptor"), unpickled("plan")
    assert desc == ConvDescriptor((2, 8, 9, 9), (12, 4, 3, 3), **geometry, **fused)
    assert type(plan) is Plan and relative_error(desc, "fwd", plan=plan, isa="generic", threads=2) < 1e-5
    assert unpickled("layout") == convplan.Layout("NCHW16c", (1, 2))


def test_a_released_descriptor_of_a_range_unpickles():
    height, width = convplan.Size("height", 8, 640, typical=224, multiple_of=4), convplan.Size("width", 3, 99)
    assert unpickled("sizes") == ConvDescriptor((1, 8, height, width), (8, 8, 3, 3), stride=2, padding="same")


def test_a_released_tensor_unpickles():
    tensor = unpickled("tensor")
    assert (type(tensor), tensor.layout, tensor.dtype) == (convplan.Tensor, convplan.Layout("NCHW4c", 1), "bfloat16")
    np.testing.assert_array_equal(tensor.numpy(), np.arange(120).reshape(2, 5, 3, 4))


def test_a_released_converted_model_unpickles():
    model, x = unpickled("model"), torch.randn(2, 3, 6, 6)
    first, _, last = model
    assert (type(first), type(last)) == (convplan.torch.Conv2d, convplan.torch.ConvTranspose2d)
    hidden = torch.conv2d(torch.nn.functional.pad(x, (1, 1, 1, 1), "reflect"), first.weight, first.bias).relu()
    torch.testing.assert_close(model(x), torch.conv_transpose2d(hidden, last.weight, last.bias, 2))


def test_what_released_experiments_returned_unpickles():
    gpu = convplan.describe_target("sm_90", l1=99 << 10, multiprocessors=10)
    assert unpickled("targets") == [convplan.describe_target("avx2", l2=1 << 20), gpu]
    tuning, (layer,) = unpickled("tuning"), unpickled("layers")
    assert type(tuning) is convplan.Tuning and type(tuning.trials[0]) is convplan.Trial
    assert tuning.plan == tuning.trials[0].plan
    assert layer == workbench.NamedLayer("small", ConvDescriptor.parse("mb1ic8ih8oc8kh3ph1"), 2)


def test_released_comparisons_and_candidates_unpickle():
    (first,), (search, second) = unpickled("comparisons"), unpickled("experiment")
    desc = ConvDescriptor.parse("mb1ic8ih8oc8kh3ph1")
    assert first.layer == workbench.NamedLayer("a", desc) and first.plan == first.trials[0].plan
    assert search == workbench.RandomSearch(2, seed=1) and second.regret.keys() == {"convplan", "random"}
    assert (second.trials[0].descriptor, second.trials[0].threads, second.trials[0].target.isa) == (desc, 2, "avx512")
    candidate = unpickled("candidate")
    assert type(candidate) is convplan.Candidate and candidate["solver"] == "gather"


def test_a_released_decision_unpickles_and_proposes():
    (decision,) = unpickled("decisions")
    assert (decision.descriptor.filter_shape, decision.pass_name, decision.threads) == ((16, 64, 1, 1), "fwd", 2)
    assert decision.descriptor.prologue.activations == (("relu",),) and decision.candidates


def test_released_small_values_unpickle():
    assert unpickled("descriptors-2") == stored.descriptors_with_later_keywords()
    assert unpickled("target-90a") == convplan.describe_target("sm_90a")
    assert unpickled("node-arg")._asdict() == {"name": "x", "type": "tensor(float)", "shape": [1, "length", None]}
    assert "4 steps take" in str(unpickled("profile"))


def test_a_released_graph_unpickles_and_can_be_extended():
    def results(graph, last):
        graph.output("more", graph.channels(last, 1, 5))
        network = convplan.create_network(graph)
        network.resize(width=10)
        outputs = {name: np.empty(network.shape(name), "float32") for name in ("y", "more")}
        network.bind(x=network.tensor("x", np.random.default_rng(0).normal(size=network.shape("x"))), **outputs)
        network.execute("fwd")
        return outputs

    np.testing.assert_equal(results(*unpickled("graph")), results(*stored.graph_of_every_kind()))


@pytest.mark.filterwarnings("ignore:.*compiled again")
def test_a_released_saved_network_opens():
    loaded, made = convplan.load(RELEASED / "network-v1.cvp"), convplan.create_network(stored.graph_of_every_kind()[0])
    for network in (loaded, made):
        network.resize(width=10)
    data = {"x": np.random.default_rng(0).normal(size=made.shape("x"))}
    assert loaded.passes == made.passes and loaded.threads == 2
    np.testing.assert_allclose(graphs.run(loaded, data)["y"], graphs.run(made, data)["y"], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*compiled again")
def test_a_released_saved_session_opens():
    """Its model sums 300 channels with weights that lay in external data, and then sums along the length."""
    session = convplan.load(RELEASED / "session-v1.cvp")
    (y,) = session.run(None, {"x": np.ones((1, 300, 5), "f")})
    assert y.tolist() == [[[44850.0 * count for count in range(1, 6)]]]
    with pytest.raises(convplan.BindError, match="length"):
        session.run(None, {"x": np.ones((1, 3, 5), "f")})
    assert session._model.settings[:2] == (2, "direct") and session._model.settings.sizes == {"length": (2, 50)}


def test_a_released_converted_subclass_unpickles():
    module, x = unpickled("subclass"), torch.randn(2, 3, 6, 6)
    assert isinstance(module, stored.Doubled) and isinstance(module, convplan.torch.Conv2d)
    assert module.algorithm == "direct"
    torch.testing.assert_close(module(x), 2 * torch.conv2d(x, module.weight, module.bias))


def values_of_every_kind():
    files = [path.stem for path in (RELEASED / "pickles-v1").iterdir() if path.stem != "gpu-tensor"]
    graph = convplan.Graph()
    x = graph.input("x", (1, 2, 3))
    graph._builder.cast(x._renamed.variable, FLOAT64)
    in_decisions = [  # a heuristic meets these in a network
        Rows(convplan.Layout("NHWC"), 9),
        TabledResize.along(2, (1, 2, 3), 5, 2, "float32"),
        ExactResize((1, 2, 3), (5,), lines=[Line(3, 0, 5)]),
    ]
    made = {"widening graph": graph, "in decisions": in_decisions}
    made["matrices"] = convplan.ProductDescriptor((2, 3), (3, 4)), convplan.AttentionDescriptor((1, 8, 5), causal=True)
    flat = {"input_layout": "auto", "output_layout": "auto", "input_halo": (), "output_halo": ()}
    terms = {"operands": (Operand((1, 2), "float32"),), "terms": (Term("add", (), (0, 1)),)}
    made["formula"] = FormulaDescriptor((3, 2), "float32", "float32", **flat, **terms)
    made["gradients"] = graph = convplan.Graph()
    graph.gradients(graph.stop_gradient(weight := graph.state("w", [1])).sum(), [weight])
    made["metadata"] = ModelMetadata("producer", "graph", "", "", "", 1, {"stride": "32"})
    return made | {name: unpickled(name) for name in sorted(files)}


class Recorder(pickle.Unpickler):
    """Notes the names of ours that a pickle uses, and the version and fields of each kind of value in it."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.names, self.kinds = set(), set()

    def find_class(self, module, name):
        if module.startswith("convplan"):
            self.names.add(f"{module}.{name}")
        return self.restore if (module, name) == ("convplan", "restore") else super().find_class(module, name)

    def restore(self, name, version, state):
        self.kinds.add((name, version, *sorted(state)))
        return convplan.restore(name, version, state)


def test_pickles_use_only_public_names():
    reader = Recorder(pickle.dumps(values_of_every_kind()))
    reader.load()
    assert reader.names == {"convplan.restore", "convplan.torch.Conv2d", "convplan.torch.ConvTranspose2d"}
    assert {name for name, *_ in reader.kinds} == set(KINDS)


@pytest.mark.parametrize("file", sorted(RELEASED.glob("pickles-*.pickle")), ids=lambda path: path.stem)
def test_a_kind_whose_fields_change_has_a_new_version(file):
    then = Recorder(file.read_bytes())
    now = Recorder(pickle.dumps(then.load()))
    assert now.load()["in decisions"] == values_of_every_kind()["in decisions"]
    versions = {kind[:2] for kind in then.kinds}
    assert {kind for kind in now.kinds if kind[:2] in versions} <= then.kinds


def test_a_value_of_a_later_release_is_refused():
    with pytest.raises(convplan.UnsupportedError, match=r"this Layout has version 9 .* upgrade convplan"):
        convplan.restore("Layout", 9, {})
    with pytest.raises(convplan.UnsupportedError, match="'Hologram', which is from a later release"):
        convplan.restore("Hologram", 1, {})


@pytest.mark.parametrize("name", ["profile", "node-arg", "graph", "tuning"])
def test_a_pickle_opens_in_a_process_that_has_imported_nothing(name):
    program = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    for data in (RELEASED / "pickles-v1" / f"{name}.pickle").read_bytes(), pickle.dumps(unpickled(name)):
        subprocess.run([sys.executable, "-c", program], input=data, check=True)


def test_every_kind_is_found_by_a_process_that_has_imported_nothing():
    names = [name for name in KINDS if not name.startswith("torch")]
    program = """if True:
        import os, sys, numpy, llvmlite.binding
        from convplan.layouts.stored import kind_named
        for word in {name.split()[0] for name in sys.argv[1:]}:
            if not os.fork():
                [kind_named(name) for name in sys.argv[1:] if name.split()[0] == word]
                os._exit(0)
            assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", program, *names], check=True)


def test_a_released_calibration_opens_whole(monkeypatch, recwarn):
    file = RELEASED / "calibration-v1.json"
    saved = json.loads(file.read_text())
    monkeypatch.setattr(calibrated, "calibration_path", lambda: file)
    monkeypatch.setattr(calibrated, "_machine", lambda: saved["machine"])
    target, numbers = calibrated.calibrated(typical_cpu("avx512")), saved["isas"]["avx512"]
    assert dict(target.fitted) == numbers.pop("factors") and not recwarn
    assert {name: getattr(target, name) for name in numbers} == numbers


def test_a_released_journal_opens_and_its_result_is_used(monkeypatch, tmp_path):
    file = shutil.copy(RELEASED / "journal-v1.jsonl", tmp_path)
    line = json.loads(Path(file).read_text())
    find = Journal.find
    monkeypatch.setattr(Journal, "find", lambda self, _: find(self, line["question"]))  # it was another machine's
    rules, layers = {"random": workbench.RandomSearch(2, seed=1)}, workbench.read_layers("mb1ic8ih8oc8kh3ph1")
    (found,) = workbench.compare_heuristics(layers, rules, passes="fwd", resume=file, isa="generic")
    assert (found.seconds, found.regret) == (line["result"]["seconds"], line["result"]["regret"])
    assert [[trial.seconds, trial.spread] for trial in found.trials] == [each[1:] for each in line["result"]["trials"]]


def test_trials_keep_their_released_columns(tmp_path):
    def first_rows(stem):
        with stem.with_suffix(".csv").open(newline="") as table:
            return next(csv.DictReader(table)), json.loads(stem.with_suffix(".jsonl").read_text().splitlines()[0])

    for suffix in (".csv", ".jsonl"):
        workbench.write_trials(unpickled("experiment")[1].trials, tmp_path / f"trials{suffix}")
    for now, then in zip(first_rows(tmp_path / "trials"), first_rows(RELEASED / "trials-v1"), strict=True):
        assert (int(now.pop("version")), int(then.pop("version"))) == (2, 1) and now.items() >= then.items()
