"""Runs the manual's commands and Python blocks, on less work than they ask for."""

import importlib.util
import pkgutil
import re
import shlex
import shutil
import sys
import tomllib
from types import SimpleNamespace

import manual
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.distributed.run
from manual import PAGES, ROOT

import convplan
from convplan import cli
from convplan.bench import command as bench
from convplan.calibration import measuring
from convplan.workbench import options

X, W, BIAS = np.ones((2, 8, 12, 12), "f"), np.ones((8, 8, 3, 3), "f"), np.ones(8, "f")
NODE = onnx.helper.make_node("Conv", ["x", "w", "b"], ["y"], name="conv", pads=[1] * 4)


def commands():
    """Each command of the shell blocks, and each that the prose quotes with its arguments."""
    found = []
    for page in PAGES:
        for block in manual.blocks(page, "sh|bash|shell"):
            found += re.split(r"\n| && ", block.replace("\\\n", " "))
        found += [text for text in manual.quoted(page) if re.match(r"convplan \w+ |python |pytest ", text)]
    without_comments = [command.partition(" #")[0].strip() for command in found]
    return sorted(set(without_comments) - {""})


def settings():
    """The examples of --set: whole options, and the assignments that stand beside one in a table."""
    found = []
    for page in PAGES:
        for line in page.read_text("utf-8").splitlines():
            if "`--set " in line:
                found += re.findall(r"`(?:--set )?([a-z_]+=[^` ]+)`", line)
    return sorted(set(found))


@pytest.fixture
def named_files(tmp_path, monkeypatch):
    """A working folder with the files that the manual names."""
    monkeypatch.chdir(tmp_path)
    (table, *_) = [block for block in manual.blocks(ROOT / "docs/cli.md", "|csv") if block.startswith("name,")]
    (tmp_path / "layers.csv").write_text(table)
    (tmp_path / "rules.py").write_text("def wide(decision):\n    return decision.candidates[-1]\n")
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", *X.shape[1:]])
    y = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    weights = [onnx.numpy_helper.from_array(W, "w"), onnx.numpy_helper.from_array(BIAS, "b")]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([NODE], "model", [x], [y], weights)), "model.onnx")


def run_convplan(arguments, monkeypatch):
    """Commands that measure get one pass of their smallest layer, one image and little time."""
    every_pass = options.layer_passes

    def smallest(layers, passes):
        return sorted(every_pass(layers, passes), key=lambda pair: getattr(pair[0].descriptor, "flops", 0))[:1]

    def only_find(name):
        pkgutil.resolve_name(name)
        return lambda *_: None

    if arguments[0] == "bench" and any(map(bench._kind, arguments)):  # these take minutes; tests/bench runs them small
        monkeypatch.setattr(bench, "pkgutil", SimpleNamespace(resolve_name=only_find))
    elif arguments[0] in ("bench", "tune"):
        monkeypatch.setattr(options, "layer_passes", smallest)
        arguments = [*arguments, "--batch", "1"]
    if arguments[0] == "calibrate":
        monkeypatch.setattr(measuring, "_CASES_AT_ONCE", 2)
        monkeypatch.setattr(measuring, "_PLANS", 2)
    if arguments[0] in ("tune", "calibrate"):
        arguments = [*arguments, "--budget", "0.1"]
    assert cli.main(arguments) == 0


def check_what_it_names(program, arguments):
    """For commands that would install packages, need other machines or take minutes."""
    if program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        for listed in re.findall(r"\[(.*?)\]", " ".join(arguments)):
            assert set(listed.split(",")) <= extras.keys()
    elif program == "cc":  # tests/shipping builds it
        assert all((ROOT / word).exists() for word in arguments if word.endswith(".c"))
    elif program == "torchrun":
        torch.distributed.run.get_args_parser().parse_args(arguments)
    elif program in ("python", "python3") and arguments[0] == "-m":
        assert importlib.util.find_spec(arguments[1])
    elif program in ("python", "python3", "pytest"):
        assert all((ROOT / word).exists() for word in arguments if "/" in word and not word.startswith("-"))
    else:
        assert shutil.which(ROOT / program), f"{program} is no script of this repository; teach this test to check it"


@pytest.mark.parametrize("command", commands())
def test_commands(command, named_files, monkeypatch):
    words = shlex.split(command.partition(" > ")[0])
    while re.match(r"[A-Z_]+=", words[0]):
        monkeypatch.setenv(*words.pop(0).split("=", 1))
    program = words[0].removeprefix(".venv/bin/")
    if program == "convplan":
        run_convplan(words[1:], monkeypatch)
    else:
        check_what_it_names(program, words[1:])


@pytest.mark.parametrize("setting", settings())
def test_examples_of_set(setting, capsys):
    assert cli.main(["explain", "mb8ic64ih56oc64kh3ph1", "--set", setting]) == 0
    name, value = setting.split("=")
    output = capsys.readouterr()
    assert f"{name}={value}" in re.sub(r"[()']", "", output.out).replace(", ", ",") and not output.err


@pytest.fixture
def lone_rank(tmp_path, monkeypatch):
    """Makes `init_process_group` start a group of this process alone."""
    real = torch.distributed.init_process_group
    alone = {"init_method": (tmp_path / "group").as_uri(), "rank": 0, "world_size": 1}
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend: real(backend, **alone))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


# tests/gpu/test_cuda_docs.py runs the blocks that need a GPU.
@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "cuda.md"], ids=lambda page: page.name)
def test_python_blocks(page, named_files, lone_rank, monkeypatch):
    """A page's blocks run in order, and may take these values for granted. They import their own modules."""
    names = {
        "desc": convplan.ConvDescriptor(X.shape, W.shape),
        "x": X,
        "another_x": X,
        "other": X,
        "w": W,
        "bias": BIAS,
        "dy": X[:, :, ::2, ::2],
        "node": NODE,
        "model": torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3)),
    }
    monkeypatch.setattr(onnxruntime, "InferenceSession", onnxruntime.InferenceSession)  # one page replaces it
    for block in manual.blocks(page, "python|py"):
        exec(block, names)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_examples_are_found():
    assert {"tests/run", "convplan info"} <= set(commands()) and "solver=gather" in settings()
    assert len(manual.blocks(ROOT / "README.md", "python|py")) >= 2
