import runpy
from pathlib import Path

import numpy as np
import pytest
from harness import small_integers
from reference import WRITES, expected

from convplan import ConvDescriptor
from convplan.bench.spot_check import is_right
from convplan.bench.suites import SUITES
from convplan.cli import main

ROOT = Path(__file__).parents[2]


def test_bench_prints_every_pass_beside_pytorch(capsys):
    assert main(["bench", "resnet50", "--batch", "1", "--match", "stage5 3x3/2"]) == 0
    *_, fwd, bwd, upd, total, _ = capsys.readouterr().out.splitlines()
    for number, (line, pass_name) in enumerate(zip((fwd, bwd, upd), WRITES, strict=True), 1):
        assert line.startswith(f"{number}/3") and pass_name in line and "%" in line and " - " not in line
    assert "all checked" in total


@pytest.mark.parametrize(
    "arguments", [["resnet"], ["--match", "nothing"], ["--dtype", "half"], ["--batch", "0"], ["--passes", "all"]]
)
def test_bench_refuses(arguments, capsys):
    assert main(["bench", *arguments]) == 2
    assert capsys.readouterr().err.startswith("convplan: ")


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


@pytest.mark.parametrize("example", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda path: path.stem)
def test_examples_check_themselves(example, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_the_readme_example_runs():
    names = {}
    exec((ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0], names)
    assert names["y"].shape == names["desc"].output_shape
