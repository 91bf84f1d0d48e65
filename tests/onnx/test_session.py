"""Whole models: what runs where, sizes that change, and what is refused."""

import concurrent.futures
import json
import pickle
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx_models import Model, agree, compiled_run, normal, on_onnx_runtime, steps, summary

from convplan import BindError, DescriptorError, UnsupportedError, cli
from convplan.onnx import Session
from convplan.onnx.session.fallback import RuntimeSession

OPEN = ["batch", 16, "height", "width"]
SIZES = [(1, 16, 20, 20), (1, 16, 9, 33), (1, 16, 64, 7)]
ALONE = "1 network and 0 pieces on ONNX Runtime"


def classifier(shape=(1, 16, 8, 8)):
    m = Model(x=shape)
    y = m.Relu(m.BatchNormalization(m.conv("x", 16, 16), *m.random.random((4, 16))))
    y = m.Flatten(m.GlobalAveragePool(m.Relu(m.Add(m.conv(y, 16, 16, 1), "x"))))
    return m.proto(m.Softmax(m.Gemm(y, normal(10, 16), normal(10), transB=1)))


def with_a_gap(middle, shape=(1, 64, 32, 32)):
    m = Model(x=shape)
    return m.proto(m.conv(middle(m, m.conv("x", 64, 64)), 64, 64))


def test_a_model_from_a_path_bytes_or_a_proto(tmp_path):
    proto, x = classifier(), normal(1, 16, 8, 8)
    before, (name,) = proto.SerializeToString(), [each.name for each in proto.graph.output]
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    for source in (tmp_path / "model.onnx", str(tmp_path / "model.onnx"), before, onnx.load_from_string(before)):
        (y,) = Session(source, fallback=False).run([name], {"x": x})
        np.testing.assert_allclose(y, on_onnx_runtime(classifier(), {"x": x})[0], atol=1e-5)
    assert source.SerializeToString() == before
    assert {"conv 3x3 16>16 at 8x8, relu", "conv 1x1 16>16 at 8x8, add, relu"} < set(steps(Session(before)))


def test_inputs_and_outputs_are_described_as_by_onnx_runtime():
    session = Session(classifier(["batch", 16, None, 8]))
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        ("x", "tensor(float)", ["batch", 16, None, 8])
    ]
    assert [each.name for each in session.get_outputs()] == [classifier().graph.output[0].name]
    assert "for x of shape [1, 16, 64, 8]" in session.explain()
    with pytest.raises(UnsupportedError, match="cannot be copied"):
        pickle.dumps(session)


def test_results_are_new_arrays_and_any_strides_are_read():
    m = Model(x=(2, 16, 4, 4))
    proto = m.proto(m.conv("x", 16, 16), "x", m.Shape("x"), m.name_of([1.5]))
    session, x = agree(proto, (2, 16, 4, 4), fallback=False), normal(4, 4, 16, 2).T
    first, second = session.run(None, {"x": x}), session.run(None, {"x": x.copy().tolist()})
    for a, b in zip(first, second, strict=True):
        assert np.array_equal(a, b) and not np.shares_memory(a, b) and not np.shares_memory(a, x) and a.flags.writeable


def test_threads_may_share_a_session():
    session = Session(with_a_gap(lambda m, y: m.Floor(y), (1, 64, "height", 32)), threads=2)
    inputs = [normal(1, 64, 20 + number % 5, 32) + number for number in range(30)]
    wanted = [compiled_run(session, {"x": x})[0] for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(lambda x: session.run(None, {"x": x})[0], inputs), wanted))


def test_threads_run_side_by_side_where_onnx_runtime_has_the_whole_model(monkeypatch):
    m, both = Model(x=(2, 8)), threading.Barrier(2, timeout=20)
    session, run = Session(m.proto(m.Neg("x"))), RuntimeSession.run
    monkeypatch.setattr(RuntimeSession, "run", lambda *arguments: (both.wait(), run(*arguments))[1])
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda x: session.run(None, {"x": x})[0], [normal(2, 8)] * 2)
        assert all(np.array_equal(y, -normal(2, 8)) for y in found)


def test_a_same_transposed_layer_fills_its_stride_beyond_the_kernel():
    m, x = Model(x=(1, 1, 4)), normal(1, 1, 4)
    proto = m.proto(m.ConvTranspose("x", np.ones((1, 1, 2)), strides=[3], auto_pad="SAME_UPPER"))
    (y,), (theirs,) = Session(proto, fallback=False).run(None, {"x": x}), on_onnx_runtime(proto, {"x": x})
    assert np.array_equal(y.reshape(4, 3), x.reshape(4, 1) * [1, 1, 0]) and theirs.shape == (1, 1, 11)


def gelu(m, x):
    return m.Mul(m.Mul(x, m.Add(m.Erf(m.Div(x, 2**0.5)), 1.0)), 0.5)


def paddle_hard_swish(m, x):
    return m.Add(m.Mul([0.7], m.Div(m.Mul(x, m.Clip(m.Add(x, 3.0), 0.0, 6.0)), 6.0)), [-0.2])


def layer_norm(m, x):
    centred = m.Sub(x, m.ReduceMean(x, [1]))
    y = m.Div(centred, m.Sqrt(m.Add(m.ReduceMean(m.Pow(centred, 2.0), [1]), 1e-3)))
    return m.Add(m.Mul(normal(16, 1, 1), y), normal(16, 1, 1))


def group_norm(m, x):
    y = m.Reshape(m.InstanceNormalization(m.Reshape(x, [0, 4, -1]), np.ones(4), np.zeros(4)), m.Shape(x))
    return m.Add(m.Mul(y, normal(16, 1, 1)), normal(16, 1, 1))


@pytest.mark.parametrize(
    "idiom, words",
    [
        (lambda m, x: m.Mul(m.Sigmoid(x), x), ", silu"),
        (lambda m, x: m.Mul(x, m.HardSigmoid(x, alpha=1 / 6)), ", hardswish"),
        (lambda m, x: m.Mul(x, m.HardSigmoid(x)), "clamp, times_kept"),
        (paddle_hard_swish, "keep, plus, clamp, times_kept, times, plus"),
        (gelu, ", gelu_coarse"),
        (layer_norm, "layer norm"),
        (group_norm, "group norm"),
    ],
)
def test_what_exporters_spell_out_is_one_layer(idiom, words):
    m = Model(x=OPEN)
    session = agree(m.proto(m.conv(idiom(m, m.conv("x", 16, 16)), 16, 16)), *SIZES, fallback=False)
    assert summary(session) == (ALONE, 1) and words in " ".join(steps(session))
    assert len([step for step in steps(session) if not step.startswith("copy")]) <= 3


def by_shape(m, x):
    """Flattened and restored by arithmetic on its shape, as PyTorch exports `view`."""
    height, width = (m.Unsqueeze(m.Gather(m.Shape(x), axis), [0]) for axis in (2, 3))
    rows = m.Transpose(m.Reshape(x, m.Concat([1, 16], m.Mul(height, width), axis=0)), perm=[0, 2, 1])
    return m.Reshape(
        m.Transpose(m.MatMul(rows, normal(16, 16)), perm=[0, 2, 1]), m.Concat([1, -1], height, width, axis=0)
    )


@pytest.mark.parametrize(
    "middle",
    [
        by_shape,
        lambda m, x: m.Add(x, m.Exp(m.ConstantOfShape(m.Shape(x)))),
        lambda m, x: m.Resize(m.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), "", "", m.Shape(x), mode="linear"),
        lambda m, x: m.Resize(x, "", [1.0, 1, 2, 3], coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
        lambda m, x: m.Slice(x, [-1, 1, 0], [-99, -1, 2**62], [1, 2, 3], [-1, 1, 2]),
        lambda m, x: m.Concat(x, m.Relu(x), axis=3),
        lambda m, x: m.Concat(*m.Split(x, [5, 11], axis=1, outputs=2)[::-1], axis=1),
        lambda m, x: m.Pad(x, [0, 0, 2, 1, 0, 0, 0, 3], mode="reflect"),
        lambda m, x: m.Mul(x, m.Sigmoid(m.ReduceMax(x, [1]))),
        lambda m, x: m.Div(1.0, m.Add(m.Abs(m.Sub(m.ReduceMean(x, [2, 3]), x)), 1.0)),
        lambda m, x: m.DepthToSpace(m.conv(x, 16, 64), blocksize=2, mode="CRD"),
        lambda m, x: m.conv(x, 16, 16, strides=[2, 2], auto_pad="SAME_LOWER", pads=None),
        lambda m, x: m.conv(x, 16, 16, 5, pads=None),
        lambda m, x: m.ConvTranspose(x, normal(16, 16, 4, 4) / 9, strides=[2, 2], auto_pad="SAME_UPPER"),
    ],
)
def test_one_network_serves_all_sizes(middle):
    m = Model(x=OPEN)
    assert summary(agree(m.proto(m.conv(middle(m, m.conv("x", 16, 16)), 16, 4)), *SIZES)) == (ALONE, 1)


def test_a_u_net_gets_the_multiples_that_it_needs():
    m = Model(x=OPEN)
    skip = m.conv("x", 16, 16)
    below = m.Resize(m.MaxPool(skip, kernel_shape=[4, 4], strides=[4, 4]), "", [1.0, 1, 4, 4])
    session = agree(
        m.proto(m.conv(m.Concat(skip, below, axis=1), 32, 4)), (1, 16, 32, 32), (1, 16, 12, 44), fallback=False
    )
    assert summary(session) == (ALONE, 1) and "in multiples of 4" in session.explain()
    with pytest.raises(BindError, match=r"Concat.*x of shape \[1, 16, 13, 44\]"):
        session.run(None, {"x": normal(1, 16, 13, 44)})


def test_a_batch_alone_is_fixed_until_it_changes():
    proto = classifier(["batch", 16, 8, 8])
    assert "sizes:" not in agree(proto, (1, 16, 8, 8)).explain()
    session = agree(proto, *[(batch, 16, 8, 8) for batch in (1, 3, 5, 2, 1)])
    assert summary(session) == (ALONE, 1) and "batch from 1 to 1024" in session.explain()
    assert session.run(None, {"x": normal(0, 16, 8, 8)})[0].shape == (0, 10) and "not empty" in session.explain()


def test_sizes_that_were_equal_may_part():
    m = Model(x=[1, 16, "a", 8], other=[1, 16, "b", 8])
    proto = m.proto(m.conv("x", 16, 4), m.conv("other", 16, 4))
    session = Session(proto, fallback=False)
    for a, b in [(9, 9), (11, 11), (9, 20), (30, 5)]:
        feeds = {"x": normal(1, 16, a, 8), "other": normal(1, 16, b, 8)}
        for ours, theirs in zip(session.run(None, feeds), on_onnx_runtime(proto, feeds), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert summary(session) == (ALONE, 1)


def test_a_parameter_that_is_an_input_is_never_stale():
    m = Model(x=(1, 2, 4, 4), scales=(4,))
    session, x = Session(m.proto(m.Resize("x", "", "scales")), fallback=False), normal(1, 2, 4, 4)
    scales = np.ones(4, "f")
    for factor in (2, 3, 2):
        scales[3] = factor
        assert np.array_equal(session.run(None, {"x": x, "scales": scales})[0], x.repeat(factor, 3))


@pytest.mark.parametrize(
    "middle, reason",
    [
        (lambda m, y: m.CumSum(y, 2), "convplan lacks it"),
        (lambda m, y: m.Pow(m.Abs(y), 1.5), "convplan has it only with an exponent"),
        (
            lambda m, y: m.Reshape(
                m.Compress(y, m.Greater(m.ReduceMax(y, [0, 1, 3], keepdims=0), -99.0), axis=2), m.Shape(y)
            ),
            "lacks",
        ),
    ],
)
def test_what_we_lack_makes_one_cut(middle, reason):
    proto = with_a_gap(middle)
    assert reason in Session(proto).explain()
    session = agree(proto, (1, 64, 32, 32))
    assert summary(session) == ("2 networks and 1 piece on ONNX Runtime", 2) and reason in session.explain()
    with pytest.raises(UnsupportedError, match=rf"(?s)fallback=True.*{reason}"):
        Session(proto, fallback=False)


def test_a_branch_reads_from_outside_and_large_weights_are_lent():
    def middle(m, y):
        sides = [onnx.helper.make_node(kind, [y, m.name_of(normal(64, 64, 64) + 1)], [kind]) for kind in ("Add", "Sub")]
        first, second = (
            onnx.helper.make_graph([each], "side", [], [onnx.ValueInfoProto(name=each.output[0])]) for each in sides
        )
        return m.Mul(m.If(m.Greater(m.ReduceMean(y, keepdims=0), -9.0), then_branch=first, else_branch=second), 0.5)

    big = Model(x=(1, 64, 80, 64))
    proto = big.proto(big.conv(big.Floor(big.Mul(big.Floor("x"), normal(64, 80, 64))), 64, 64))
    assert summary(agree(proto, (1, 64, 80, 64)))[0] == "1 network and 1 piece on ONNX Runtime"
    assert (
        summary(agree(with_a_gap(middle, (1, 64, 64, 64)), (1, 64, 64, 64)))[0]
        == "2 networks and 1 piece on ONNX Runtime"
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda m, y: m.Softmax(y, axis=2),
        lambda m, y: m.LogSoftmax(y, axis=-1),
        lambda m, y: m.Sub(m.ReduceMax(y, [2]), m.ReduceMax(y, [3])),
        lambda m, y: m.Expand(m.GlobalMaxPool(y), m.Shape(y)),
    ],
)
def test_softmax_and_broadcasting_along_open_axes_take_one_network(build):
    m = Model(x=(1, 4, "height", "width"))
    session = agree(m.proto(build(m, m.conv("x", 4, 4))), (1, 4, 9, 12), (1, 4, 20, 5), fallback=False)
    assert summary(session)[1] == 1


def test_a_node_behind_a_cut_is_handed_back_at_once_if_it_would_fix_a_length():
    """As in a Piper voice, whose tokens ONNX Runtime looks up."""
    proto = with_a_gap(
        lambda m, y: m.Resize(m.conv(m.Floor(y), 64, 64), "", [1.0, 1, 2, 2], mode="cubic"), (1, 64, "height", 32)
    )
    session = agree(proto, *[(1, 64, height, 32) for height in (20, 21, 22, 30)])
    assert summary(session) == ("3 networks and 2 pieces on ONNX Runtime", 3)
    assert "its sizes change" in session.explain()


def test_a_node_that_needs_fixed_sizes_is_handed_back_once_they_change():
    proto = with_a_gap(lambda m, y: m.Resize(y, "", [1.0, 1, 2, 2], mode="cubic"), (1, 64, "height", 32))
    session = agree(proto, *[(1, 64, height, 32) for height in (20, 21, 22, 30)])
    assert summary(session) == ("2 networks and 1 piece on ONNX Runtime", 2) and "its sizes change" in session.explain()


@pytest.mark.parametrize(
    "build, reason",
    [
        (lambda m: m.Floor(m.conv(m.Floor("x"), 4, 4)), "would not pay for its cuts"),
        (lambda m: m.Relu(m.MatMul("x", normal(8, 8))), "the model has no convolution"),
    ],
)
def test_what_would_gain_nothing_stays_on_onnx_runtime(build, reason):
    m = Model(x=(1, 4, 8, 8))
    session = agree(m.proto(build(m)), (1, 4, 8, 8))
    assert summary(session) == ("0 networks and 1 piece on ONNX Runtime", 0) and reason in session.explain()


def test_a_sequence_never_crosses_a_cut():
    m = Model(x=(1, 64, 32, 32))
    items = m.SequenceConstruct("x")
    proto = m.proto(m.SequenceAt(m.SequenceInsert(items, m.conv(m.SequenceAt(items, 0), 64, 64)), 1))
    assert "would cross a cut" in agree(proto, (1, 64, 32, 32)).explain()


def test_causal_and_masked_layers_stay_exact():
    m = Model(x=(1, 32, 24, 24))
    proto = m.proto(
        m.conv(m.Pad("x", [0, 0, 2, 2, 0, 0, 0, 0]), 32, 32, pads=None), m.Conv("x", np.ones((32, 32, 3, 3)))
    )
    session, x = Session(proto), np.rint(normal(1, 32, 24, 24))
    before, counts = session.run(None, {"x": x})
    assert (counts == np.rint(counts)).all()
    x[:, :, 13:] = 1e6
    assert np.array_equal(session.run(None, {"x": x})[0][:, :, :13], before[:, :, :13])


@pytest.mark.parametrize(
    "names, feeds, words",
    [
        (None, {"image": normal(1, 16, 8, 8)}, r"no input 'image'; its inputs are \['x'\]"),
        (None, {}, r"\['x'\] are missing"),
        (None, [normal(1, 16, 8, 8)], "pass a dict"),
        (None, {"x": np.ones((1, 16, 8, 8))}, "'x' has type float64; the model needs float32"),
        (None, {"x": normal(1, 16, 8, 8).astype(">f")}, "'x' has type >f4"),
        (None, {"x": None}, "'x' has type object"),
        (None, {"x": [[1], [1, 2]]}, "'x' is no array"),
        (None, {"x": normal(1, 3, 8, 8)}, r"'x' has shape \[1, 3, 8, 8\]; the model needs \['batch', 16,"),
        (None, {"x": normal(16, 8, 8)}, "'x' has shape"),
        (["scores"], {"x": normal(1, 16, 8, 8)}, "no output 'scores'"),
        ("scores", {"x": normal(1, 16, 8, 8)}, "must be a list"),
    ],
)
def test_wrong_feeds_are_named(names, feeds, words):
    with pytest.raises(BindError, match=words):
        Session(classifier(OPEN)).run(names, feeds)


def moved_data(folder, location, **more):
    proto = classifier()
    weight = proto.graph.initializer[0]
    (folder / "inner").mkdir()
    for each in (folder, folder / "inner"):
        (each / "data").write_bytes(weight.raw_data)
    (folder / "inner" / "link").symlink_to(folder / "data")
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location.replace("FOLDER", str(folder)), **more}.items():
        weight.external_data.add(key=key, value=value)
    (folder / "inner" / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "inner" / "model.onnx"


@pytest.mark.parametrize(
    "location, more, words",
    [
        ("absent", {}, "'absent', which is missing"),
        ("../data", {}, "outside the model's folder"),
        ("FOLDER/data", {}, "outside the model's folder"),
        ("link", {}, "outside the model's folder"),
        ("data", {"length": "999999"}, "too short"),
        ("data", {"offset": "4"}, "is damaged"),
        ("data", {"offset": "four"}, "cannot be read"),
    ],
)
def test_bad_external_data_is_named(location, more, words, tmp_path):
    with pytest.raises(DescriptorError, match=f"'constant0'.*{words}"):
        Session(moved_data(tmp_path, location, **more))


def test_damaged_models_are_named(tmp_path):
    data, unmade, twice = classifier().SerializeToString(), classifier(), classifier()
    del unmade.graph.node[0]
    twice.graph.node.append(twice.graph.node[0])
    damaged = {
        "cannot read these bytes": data[: len(data) // 2],
        "has no graph": b"",
        "cannot read .*absent.onnx": tmp_path / "absent.onnx",
        "pass the model's path": moved_data(tmp_path, "data").read_bytes(),
        "which nothing before it makes": unmade,
        "exists already": twice,
        "model is a int": 3,
        "is not UTF-8": data.replace(b"Relu2_0", b"Relu2\xff0"),
    }
    for words, source in damaged.items():
        with pytest.raises(DescriptorError, match=words):
            Session(source)


def test_an_operator_that_nobody_has_and_a_missing_onnx_runtime(monkeypatch):
    with pytest.raises(UnsupportedError, match="Mystery"):
        Session(with_a_gap(lambda m, y: m.Mystery(y, domain="com.microsoft")))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UnsupportedError, match=r"(?s)install onnxruntime.*Floor.*Ceil"):
        Session(with_a_gap(lambda m, y: m.Ceil(m.Floor(y))))


def test_it_needs_neither_pytorch_nor_onnx_runtime(tmp_path):
    onnx.save(classifier(), tmp_path / "model.onnx")
    script = (
        "import sys; sys.modules.update(torch=None, onnxruntime=None); import convplan.onnx, numpy;"
        "print(convplan.onnx.Session('model.onnx').run(None, {'x': numpy.ones((1, 16, 8, 8), 'f')})[0].sum().round(3))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "1.0"


def test_the_commands_take_the_whole_model(tmp_path, capsys):
    onnx.save(with_a_gap(lambda m, y: m.CumSum(y, 2), (1, 64, "height", 32)), file := str(tmp_path / "model.onnx"))
    assert cli.main(["explain", file, "--size", "height=24", "--inference"]) == 0
    assert "2 networks and 1 piece on ONNX Runtime, for x of shape [1, 64, 24, 32]" in capsys.readouterr().out
    assert cli.main(["bench", file, "--size", "height=24", "--inference", "--json"]) == 0
    (model,) = json.loads(capsys.readouterr().out)["models"]
    assert model["correct"] and model["ms"] > 0 and model["onnxruntime_ms"] > 0 and len(model["steps"]) >= 2


def test_a_variance_about_another_mean_is_no_layer_norm():
    m = Model(x=(1, 16, 4, 4))
    variance = m.ReduceMean(m.Pow(m.Sub("x", m.ReduceMean("x", [2])), 2.0), [1])
    y = m.Div(m.Sub("x", m.ReduceMean("x", [1])), m.Sqrt(m.Add(variance, 1e-3)))
    agree(m.proto(y), (1, 16, 4, 4), fallback=False)


@pytest.mark.parametrize("axes", [(2, 3), (1,), (0, 1, 3)])
def test_sums_and_means_of_whole_numbers_are_exact(axes):
    m, x = Model(x=(2, 41, 7, 7)), np.rint(3 * normal(2, 41, 7, 7))
    sums, means = Session(m.proto(m.ReduceSum("x", axes), m.ReduceMean("x", axes)), fallback=False).run(None, {"x": x})
    assert np.array_equal(sums, x.sum(axes, keepdims=True)) and np.array_equal(means, x.mean(axes, keepdims=True))


def test_a_long_sum_of_halves_is_finite():
    m = Model(x=(1, 1, 300, 300))
    proto = m.proto(m.ReduceSum(m.Cast("x", to=onnx.TensorProto.FLOAT16), [2, 3]))
    assert Session(proto, fallback=False).run(None, {"x": np.full((1, 1, 300, 300), 2**-7, "f")})[0] == 703


def test_an_output_that_is_asked_for_twice_is_two_arrays():
    m = Model(x=(1, 4, 4, 4))
    first, second = Session(m.proto(y := m.conv("x", 4, 4))).run([y, y], {"x": normal(1, 4, 4, 4)})
    assert np.array_equal(first, second) and not np.shares_memory(first, second)


@pytest.mark.parametrize("first", [(0, 64, 32, 32), (1, 64, 1, 2)])
def test_a_small_first_call_does_not_decide_for_large_ones(first):
    proto = with_a_gap(lambda m, y: m.CumSum(y, 2), ("batch", 64, "height", "width"))
    assert not summary(agree(proto, first))[1]
    assert summary(agree(proto, first, (1, 64, 32, 32)))[0] == "2 networks and 1 piece on ONNX Runtime"


def test_a_wrong_shape_in_the_first_call_is_the_callers():
    m = Model(x=OPEN)
    session = Session(m.proto(m.Add(m.conv("x", 16, 16), normal(8, 8))), fallback=False)
    with pytest.raises(BindError, match=r"Add.*x of shape \[1, 16, 9, 8\]"):
        session.run(None, {"x": normal(1, 16, 9, 8)})
    assert session.run(None, {"x": normal(1, 16, 8, 8)})[0].shape == (1, 16, 8, 8)


def test_what_onnx_runtime_lacks_is_never_handed_to_it(monkeypatch):
    monkeypatch.setattr("convplan.frontend.ranges.MOST_RANGES", 2)
    session = Session(
        onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["" : 20]> g (double[1, 1, n] x) => (double[1, 1, n] y)'
            "<double[1, 1, 1] w = {3}> { y = Conv(x, w) }"
        )
    )
    assert all((session.run(None, {"x": np.ones((1, 1, n))})[0] == 3).all() for n in (2, 200, 20_000))


@pytest.mark.parametrize("opset", [20, 16])
def test_local_functions_keep_their_defaults(opset):
    header = f'<domain: "own", opset_import: ["" : {opset}, "own" : 1]>'
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20, "own" : 1]> g (float[1, 1, 4] x) => (float[1, 1, 4] y)'
        "<float[1, 1, 1] w = {1}> { a = Conv(x, w) b = own.Leak(a) c = own.Outer(b) y = own.Leak<slope = 3.0>(c) }"
        f"{header} Leak <slope: float = 0.5> (v) => (r) {{ r = LeakyRelu<alpha: float = @slope>(v) }}"
        f"{header} Outer <steep> (v) => (r) {{ r = own.Leak<slope: float = @steep>(v) }}"
    )
    assert (Session(proto, fallback=opset != 20).run(None, {"x": -np.ones((1, 1, 4), "f")})[0] == -0.75).all()


def test_a_list_must_fit_the_type_of_its_input():
    text = '<ir_version: 10, opset_import: ["" : 20]> g (uint8[2] x) => (uint8[2] y) { y = Identity(x) }'
    session = Session(onnx.parser.parse_model(text))
    assert session.run(None, {"x": [1, 255]})[0].tolist() == [1, 255]
    with pytest.raises(BindError, match="'x' is uint8; give numbers from 0 to 255"):
        session.run(None, {"x": [1, 300]})


def test_a_function_that_stays_a_call_finds_its_weights_beside_the_model(tmp_path):
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20, "own" : 1, "com.microsoft" : 1]> g (float[2] x) => (float[2] y)'
        "{ a = com.microsoft.Gelu(x) y = own.Shift(a) }"  # onnx cannot convert Shift without the type of a
        '<domain: "own", opset_import: ["" : 19]> Shift (v) => (r) { c = Constant<value = float {0}>() r = Add(v, c) }'
    )
    proto.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.array([10, 20], "f"), "c"))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert Session(tmp_path / "model.onnx").run(None, {"x": np.array([0, 8], "f")})[0].tolist() == [10, 28]


@pytest.mark.parametrize("place", ["initializer", "attribute"])
def test_a_sparse_weight_in_a_branch_is_found_beside_the_model(place, tmp_path):
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20]> g (float[3] x, bool b) => (float[3] y) { y = If(b) <'
        "then_branch = t () => (float[3] r) { r = Add(x, c) }, else_branch = e () => (float[3] s) { s = Neg(x) } > }"
    )
    values = onnx.TensorProto(name="c", data_type=onnx.TensorProto.FLOAT, dims=[1], data_location="EXTERNAL")
    values.external_data.add(key="location", value="c.bin")
    np.array([10], "f").tofile(tmp_path / "c.bin")
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.array([1])), [3])
    branch = proto.graph.node[0].attribute[0].g
    if place == "initializer":
        branch.sparse_initializer.append(sparse)
    else:
        branch.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    (y,) = Session(tmp_path / "model.onnx").run(None, {"x": np.ones(3, "f"), "b": np.array(True)})
    assert y.tolist() == [1, 11, 1]


def test_gemm_scales_a_single_number():
    m = Model(x=(2, 3))
    agree(m.proto(m.Gemm("x", normal(3, 4), 2.0, beta=0.5)), (2, 3), fallback=False)
