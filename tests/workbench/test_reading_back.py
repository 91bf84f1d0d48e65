"""What the commands and `write_trials` write reads back as the very layer, or is refused."""

import csv
import json
from pathlib import Path

import companion_harness
import geometries
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ranges import over_range

import convplan
from convplan import ConvDescriptor, DescriptorError, Size
from convplan.cli import main
from convplan.tuning import timing
from convplan.workbench import NamedLayer, measure, read_layers, write_trials
from convplan.workbench.options import identity
from convplan.workbench.report import Report

FUSED = "Conv((1,4,6,6),(4,4,3,3),padding=1,padding_mode=reflect,bias=True,post_ops=[relu],input_layout=NHWC)"
LENGTH = Size("length", 16, 400, typical=64, multiple_of=2)
ANY_LAYER = st.one_of(
    geometries.descriptors(typed=True, fused=True),
    geometries.geometries().map(lambda keywords: ConvDescriptor(**keywords)),
    st.sampled_from(companion_harness.KINDS).flatmap(companion_harness.descriptors),
)


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)


@settings(max_examples=120)
@given(desc=ANY_LAYER, style=st.sampled_from(["csv", "json"]), seed=st.integers(0, 99))
def test_a_row_reads_back_as_its_layer(desc, style, seed, capsys, tmp_path):
    if seed % 4 == 0 and desc.input_shape[0]:
        desc = over_range(desc, np.random.default_rng(seed))
    layer = NamedLayer("'=a, b", desc, 3, ("bwd",))
    with Report(style) as report:
        report.add(identity(layer, "bwd"))
    (tmp_path / "rows").write_text(capsys.readouterr().out)
    assert read_layers(tmp_path / "rows") == [layer]
    (tmp_path / "printed").write_text(f"# layers\n{desc}\n\n{desc!r}  # again\n")
    assert [each.descriptor for each in read_layers(tmp_path / "printed")] == [desc] * 2
    assert not isinstance(desc, ConvDescriptor) or ConvDescriptor.parse(str(desc)) == desc


@pytest.mark.parametrize("style", ["--csv", "--json"])
@pytest.mark.parametrize("command", ["explain", "bench --alone", "tune --budget 0"])
def test_each_commands_output_reads_back(command, style, capsys, tmp_path):
    assert main([*command.split(), FUSED, "--passes", "fwd", style]) == 0
    (tmp_path / "rows").write_text(capsys.readouterr().out)
    assert read_layers(tmp_path / "rows") == [read_layers(FUSED)[0]._replace(passes=("fwd",))]


def test_a_plain_layer_keeps_the_short_notation():
    (layer,) = read_layers("mb1ic4ih6oc4kh3", dtype="bf16")
    assert identity(layer, "fwd")["problem"] == "mb1ic4oc4_ih6oh4kh3ph0_iw6ow4kw3pw0"


@pytest.mark.parametrize("name", ["trials.csv", "trials.jsonl"])
@pytest.mark.parametrize(
    "desc",
    [
        ConvDescriptor((1, 4, 6), (4, 4, 3), dtype="bfloat16", output_dtype="float32", bias=True),
        ConvDescriptor((1, 4, LENGTH), (4, 4, 7), stride=3, padding="same"),
        convplan.PoolDescriptor((1, 4, 6), 2, kind="average"),
    ],
    ids=["types", "range", "companion"],
)
def test_trials_read_back(desc, name, tmp_path):
    write_trials(measure(desc, [{}], "fwd") * 2, tmp_path / name)
    assert [layer.descriptor for layer in read_layers(tmp_path / name)] == [desc] * 2


def test_released_trials_open_and_a_type_that_they_leave_out_is_float32(tmp_path):
    for name in ("trials-v1.csv", "trials-v1.jsonl"):
        (layer,) = read_layers(Path(__file__).parents[1] / "released" / name)
        assert layer.descriptor == ConvDescriptor.parse("mb1ic8ih8oc8kh3ph1")
    text = "ConvDescriptor((1, 4, 6), (4, 4, 3), dtype='bfloat16', filter_dtype='bfloat16')"
    with open(tmp_path / "old.csv", "w", newline="") as file:
        csv.writer(file).writerows([("descriptor", "benchdnn"), (text, "mb1ic4oc4_iw6ow4kw3pw0")])
    assert read_layers(tmp_path / "old.csv")[0].descriptor.output_dtype == "float32"


def test_a_repr_says_a_float32_that_is_not_the_default():
    desc = ConvDescriptor((1, 4, 6), (4, 4, 3), output_dtype="float16", grad_filter_dtype="float32")
    assert eval(repr(desc), {name: getattr(convplan, name) for name in convplan.__all__}) == desc


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"version": 1, "rows": [{"problem": "ic1oc1iw4kw1"}', "is damaged"),
        ('// mine\n{\n"version": 1, "rows": []}', "looks like JSON.*line 1"),
        ("descriptor,benchdnn\n,ic1oc1iw4kw1", "line 2: its descriptor is empty"),
        ("name,problem\nTotal,", "line 2: its problem is empty"),
        ('{"version": 2, "rows": []}', "has version 2"),
        ('{"version": 1, "entries": []}', "JSON without rows of layers"),
        ('{"version": 1, "rows": [{"problem": {}}]}', "row 1 has no layer"),
        ('{"version": 1, "rows": [{"problem": "ic1oc1iw4kw1", "dtype": 3}]}', "row 1: .*dtype"),
        ('descriptor,benchdnn\n"Conv((1,1,4),(1,1,1))",mb9ic1oc1iw4kw1', "line 2: .*other shapes"),
    ],
)
def test_what_is_no_list_of_layers_is_refused(text, words, tmp_path):
    (tmp_path / "file").write_text(text)
    with pytest.raises(DescriptorError, match=words):
        read_layers(tmp_path / "file")


def test_a_column_that_would_change_the_layer_is_not_passed_over_in_silence(tmp_path):
    (tmp_path / "file").write_text("problem,Bias,ms\nic1oc1iw4kw1,true,3")
    with pytest.warns(UserWarning, match="passed over.*descriptor: Bias$"):
        read_layers(tmp_path / "file")


@pytest.mark.parametrize("command", ["explain", "bench --alone", "tune --budget 0"])
def test_the_commands_take_a_range(command, capsys, tmp_path):
    desc = ConvDescriptor((Size("n", 1, 4), 4, LENGTH), (4, 4, 7), stride=3, padding="same")
    assert main([*command.split(), str(desc), "--passes", "fwd", "--json"]) == 0
    (tmp_path / "rows").write_text(output := capsys.readouterr().out)
    assert read_layers(tmp_path / "rows")[0].descriptor == desc
    if timed := json.loads(output)["rows"][0].get("timed_as"):
        assert ConvDescriptor.parse(timed) == ConvDescriptor((2, 4, 64), (4, 4, 7), stride=3, padding="same")


def test_a_range_can_be_fixed_or_overridden():
    text = str(ConvDescriptor((1, 4, LENGTH), (4, 4, 7), stride=3, padding="same"))
    fixed = ConvDescriptor((1, 4, 20), (4, 4, 7), stride=3, padding="same")
    assert read_layers(text, sizes={"length": 20})[0].descriptor == fixed
    assert ConvDescriptor.parse(text, input_shape=(1, 4, 20), padding="same") == fixed
    with pytest.raises(DescriptorError, match=r"length=21 is outside.*from 16 to 400 in multiples of 2"):
        read_layers(text, sizes={"length": 21})
    with pytest.raises(DescriptorError, match="one call of ConvDescriptor;"):
        ConvDescriptor.parse("Softmax((2, 4))")


def test_a_layers_own_type_changes_nothing():
    text = "Conv((1, 4, 6), (4, 4, 3), scaled=True, stats=max)"
    assert read_layers(text, dtype="f32") == read_layers(text)


def test_bench_says_what_it_timed_in_place_of_a_fused_layer(capsys):
    assert main(["bench", FUSED, "--alone", "--passes", "fwd", "--json"]) == 0
    output = capsys.readouterr()
    (timed,) = read_layers(json.loads(output.out)["rows"][0]["timed_as"])
    assert timed.descriptor == ConvDescriptor((1, 4, 6, 6), (4, 4, 3, 3), padding=1, input_layout="NHWC")
    assert "nothing fused" in output.err
