import ctypes
import platform
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import small_integers
from reference import WRITES, expected

from convplan import ConvDescriptor
from convplan.bench import onednn
from convplan.bench.spot_check import is_right
from convplan.cli import main
from convplan.workbench.suites import SUITES

ROOT = Path(__file__).parents[2]


def test_bench_prints_every_pass_beside_its_peers(capsys):
    assert main(["bench", "resnet50", "--batch", "1", "--match", "stage5 3x3/2"]) == 0
    _, headings, fwd, bwd, upd, total, *_ = capsys.readouterr().out.splitlines()
    for number, (line, pass_name) in enumerate(zip((fwd, bwd, upd), WRITES, strict=True), 1):
        assert line.startswith(f"{number}/3") and pass_name in line and "%" in line and " - " not in line
    assert "all checked" in total and "PyTorch" in headings and ("oneDNN" in headings) == bool(onednn.version())


def test_without_peers_the_table_has_no_empty_column_and_says_how_to_add_them(capsys, monkeypatch):
    monkeypatch.setattr(onednn, "_library", lambda: None)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["bench", "mb1ic16ih8oc16kh1", "--passes", "fwd"]) == 0
    _, headings, row, _, _, *legend = capsys.readouterr().out.splitlines()
    assert "ratio" not in headings and " - " not in row
    assert [words in line for words, line in zip(('"of roof" is', "[torch]", "[onednn]"), legend, strict=True)] == [
        True
    ] * 3


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="oneDNN's package needs x86-64")
@pytest.mark.parametrize("pass_name", WRITES)
@pytest.mark.parametrize("transposed", [False, True])
def test_onednn_computes_the_same_layer(pass_name, transposed):
    """With ones in both operands, the sum of the result counts the products, in whatever layout."""
    desc = ConvDescriptor(
        (2, 32, 9, 7),
        (32, 16, 3, 2),
        stride=(2, 1),
        dilation=(1, 2),
        padding=((1, 0), (0, 1)),
        groups=2,
        transposed=transposed,
        output_padding=(int(transposed), 0),
    )
    ones = {role: np.ones_like(values) for role, values in small_integers(desc, pass_name).items()}
    with onednn.prepared(desc, pass_name, 1) as theirs:
        library, arrays = theirs.library, []
        for argument in theirs.arguments:
            memory, layout, address = ctypes.c_void_p(argument.memory), ctypes.c_void_p(), ctypes.c_void_p()
            library.dnnl_memory_get_memory_desc(memory, ctypes.byref(layout))
            library.dnnl_memory_get_data_handle(memory, ctypes.byref(address))
            size = library.dnnl_memory_desc_get_size(layout)
            arrays.append(np.frombuffer((ctypes.c_char * size).from_address(address.value), "f"))
            arrays[-1][:] = 1
        theirs.run()
        total = arrays[{"fwd": 2, "bwd": 0, "upd": 1}[pass_name]].sum(dtype="d")
    assert total == expected(desc, pass_name, ones)[WRITES[pass_name]].sum(dtype="d")


def test_a_library_that_is_not_onednn_is_named(capsys, monkeypatch):
    monkeypatch.setenv("CONVPLAN_ONEDNN", "no-such-file.so")
    monkeypatch.setattr(onednn, "_library", onednn._library.__wrapped__)
    assert main(["bench", "mb1ic16ih8oc16kh1"]) == 2
    assert "no-such-file.so is not oneDNN 3" in capsys.readouterr().err


def test_against_picks_the_peers(capsys):
    assert main(["bench", "mb1ic16ih8oc16kh1", "--passes", "fwd", "--against", "pytorch", "--rounds", "1"]) == 0
    output = capsys.readouterr().out
    assert "PyTorch" in output and "oneDNN" not in output


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("resnet", "is not a file"),
        ("--match nothing", "leave no layer"),
        ("--dtype half", "half"),
        ("--batch 0", "batch"),
        ("--passes all", "passes"),
        ("--rounds 0", "--rounds"),
        ("--against openvino", "use pytorch, onednn"),
        ("resnet50 torch:unet", "one command for each kind"),
        ("study:everything", "use study:overheads"),
        ("study:growth --batch 2", "study:growth does not use --batch"),
        ("torch:unet --input-density 0.5", "torch does not use --input-density"),
        ("torch:resnet", "use all, resnet50"),
        ("torch:unet --size depth=8", "height, width"),
        ("onnx:unet --dtype float16", "float32, uint8"),
        ("cudnn:tf16", "tf32"),
        ("cliffs:nothing", "no family has 'nothing'"),
    ],
)
def test_bench_refuses(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 2
    error = capsys.readouterr().err
    assert error.startswith("convplan: ") and message in error


@pytest.mark.parametrize(
    "arguments, module",
    [("torch:unet --against openvino", "openvino"), ("study:fusion", "torch"), ("study:text", "huggingface_hub")],
)
def test_a_missing_package_is_named(arguments, module, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["bench", *arguments.split()]) == 2
    assert module in capsys.readouterr().err.partition("pip install")[2]


@pytest.mark.parametrize("suite, billions", [("resnet50", 4.09), ("vgg19", 19.5)])
def test_suites_have_the_published_multiply_adds(suite, billions):
    flops = sum(e.repeats * ConvDescriptor.parse("mb1" + e.geometry).flops for e in SUITES[suite].entries())
    assert flops / 2e9 == pytest.approx(billions, rel=0.005)


@pytest.mark.parametrize("pass_name", WRITES)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_spot_check_tells_right_from_wrong(pass_name, transposed):
    desc = ConvDescriptor.parse("g2mb2ic4oc6ih9kh3sh2ph1iw7kw2dw1", transposed=transposed)
    data, role = small_integers(desc, pass_name), WRITES[pass_name]
    right = expected(desc, pass_name, data)[role]
    assert is_right(desc, role, data | {role: right})
    assert not is_right(desc, role, data | {role: np.roll(right, 1)})


EXAMPLES = sorted(path for path in ROOT.glob("docs/examples/*.py") if path.stem != "drop_in")  # tests/onnx runs that


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_examples_check_themselves(example, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_the_readme_example_runs():
    names = {}
    exec((ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0], names)
    assert names["y"].shape == names["desc"].output_shape
