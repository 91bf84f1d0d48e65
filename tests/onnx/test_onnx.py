import importlib
import warnings

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import convplan
from convplan.onnx import convolutions, layer_from_node, run_node


def generated_cases():
    """The onnx package's own tests of the four operators. Importing a module registers its cases."""
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"):
        for name in ("conv", "convtranspose", "convinteger", "qlinearconv"):
            importlib.import_module(f"{node.__name__}.{name}")
    return list(node._NodeTestCases)


CASES = generated_cases()


def test_all_generated_cases_are_here():
    assert len(CASES) >= 20


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_generated_case(case):
    (node,) = case.model.graph.node
    for inputs, (output,) in case.data_sets:
        np.testing.assert_array_equal(run_node(node, inputs, algorithm="direct"), output, strict=True)
    assert convolutions(case.model)[0][1].output_shape == output.shape


def model_of(nodes, inputs, weights, output_type=TensorProto.FLOAT):
    """`inputs` maps names to (type, shape)."""
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, *form) for name, form in inputs.items()],
        [helper.make_tensor_value_info(nodes[-1].output[0], output_type, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def by_onnx_runtime(node, values, output_type=TensorProto.FLOAT):
    model = model_of([node], {}, values, output_type)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0]


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("Conv", {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
        ("Conv", {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
        ("Conv", {"auto_pad": "VALID", "dilations": [2, 1]}),
        ("Conv", {"pads": [0, 1, 2, 3]}),
        ("ConvTranspose", {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
        ("ConvTranspose", {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        ("ConvTranspose", {"output_shape": [10, 7], "strides": [2, 1]}),
        ("ConvTranspose", {"output_shape": [10, 7], "strides": [2, 1], "auto_pad": "SAME_UPPER"}),
        ("ConvTranspose", {"output_shape": [20, 8], "strides": [3, 1]}),
        ("ConvTranspose", {"pads": [0, 1, 2, 3], "strides": [2, 2], "output_padding": [1, 0]}),
    ],
    ids=str,
)
def test_padding_agrees_with_onnx_runtime(operator, attributes):
    rng = np.random.default_rng(0)
    shapes = {"x": (2, 4, 6, 7), "w": (4, 2, 3, 2), "b": (4,)}
    values = {name: rng.integers(-3, 4, shape).astype("float32") for name, shape in shapes.items()}
    node = helper.make_node(operator, list(values), ["y"], group=2, **attributes)
    np.testing.assert_array_equal(run_node(node, values, algorithm="direct"), by_onnx_runtime(node, values))


@pytest.mark.parametrize(("data", "weights"), [("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8")])
def test_per_channel_quantisation(data, weights):
    rng = np.random.default_rng(0)
    values = {
        "x": rng.integers(0, 100, (1, 3, 6, 6)).astype(data),
        "x_scale": np.float32(0.02),
        "x_zero": np.array(50, data),
        "w": rng.integers(0, 100, (5, 3, 3, 3)).astype(weights),
        "w_scale": rng.uniform(0.01, 0.03, 5).astype("float32"),
        "w_zero": rng.integers(40, 60, 5).astype(weights),
        "y_scale": np.float32(0.03),
        "y_zero": np.array(60, data),
        "b": rng.integers(-999, 999, 5).astype("int32"),
    }
    x, w = values["x"] - np.int64(50), values["w"] - values["w_zero"].astype(int).reshape(5, 1, 1, 1)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    sums = np.einsum("ncpqrs,kcrs->nkpq", windows, w)
    node = helper.make_node("ConvInteger", ["x", "w", "x_zero", "w_zero"], ["y"], pads=[1] * 4)
    np.testing.assert_array_equal(run_node(node, values), sums)
    scale = (values["x_scale"] * values["w_scale"] / values["y_scale"]).reshape(5, 1, 1)
    rounded = np.rint((sums + values["b"].reshape(5, 1, 1)).astype("float32") * scale) + 60
    node = helper.make_node("QLinearConv", list(values), ["y"], pads=[1] * 4)
    wanted = rounded.clip(np.iinfo(data).min, np.iinfo(data).max).astype(data)
    np.testing.assert_array_equal(run_node(node, values), wanted, strict=True)


def test_a_layer_runs_again_on_new_input():
    node = helper.make_node("ConvInteger", ["x", "w", "", "zero"], ["y"])
    layer = layer_from_node(node, [np.ones((1, 1, 3), "uint8"), np.full((1, 1, 2), 5, "int8"), np.int8(2)])
    layer.bound("input").copy_from([[[1, 2, 3]]])
    layer.execute("fwd")
    assert layer.bound("output").numpy().tolist() == [[[9, 15]]]


def test_no_later_sample_reaches_an_unpadded_lines_output():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((4, 128, 400), "float32"), rng.standard_normal((128, 128, 3), "float32")
    node = helper.make_node("Conv", ["x", "w"], ["y"])
    before = run_node(node, [x, w])
    for start, later in [(200, 1e6), (201, np.nan), (202, 1e6), (203, np.nan)]:
        changed = x.copy()
        changed[..., start:] = later
        np.testing.assert_array_equal(run_node(node, [changed, w])[..., : start - 2], before[..., : start - 2])


@pytest.mark.parametrize("keywords", [{}, {"algorithm": "auto"}, {"plan": "heuristic"}], ids=str)
def test_a_whole_number_filter_gives_exact_results(keywords):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 2, (2, 64, 28, 28)), rng.integers(-3, 4, (64, 64, 3, 3))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    result = run_node(node, [x.astype("float32"), w.astype("float32")], **keywords)
    np.testing.assert_array_equal(result, np.einsum("ncpqrs,kcrs->nkpq", windows, w))


def test_the_callers_algorithm_is_kept():
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    inputs = [np.ones((1, 16, 12, 12), "float32"), np.ones((16, 16, 3, 3), "float32")]
    assert layer_from_node(node, inputs, algorithm="winograd").plan.knobs("fwd")["solver"] == "winograd_gather"


def two_layers(length):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], name="first", strides=[2]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("ConvTranspose", ["b", "w"], ["y"]),
    ]
    return model_of(nodes, {"x": (TensorProto.FLOAT, ["batch", 2, length])}, {"w": np.ones((4, 2, 3), "float32")})


def test_convolutions_of_a_file(tmp_path):
    onnx.save(two_layers(9), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert convolutions(tmp_path / "model.onnx") == [
        ("first", convplan.ConvDescriptor((1, 2, 9), (4, 2, 3), stride=2)),
        ("y", convplan.ConvDescriptor((1, 4, 4), (4, 2, 3), transposed=True)),
    ]
    assert convolutions(two_layers("time"), {"batch": 3, "time": 21})[1][1].input_shape == (3, 4, 10)


def test_convolutions_inside_branches_and_functions():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "local": 1]>
        main (float[1, 2, 9] x, float[4, 2, 3] w, bool flag) => (float[?, ?, ?] y) {
            y = If (flag) <
                then_branch = first () => (float[?, ?, ?] a) { a = Conv (x, w) },
                else_branch = second () => (float[?, ?, ?] b) { b = local.Strided (x, w) }>
        }
        <domain: "local", opset_import: ["": 21]>
        Strided (x, w) => (y) { y = Conv <strides = [2]> (x, w) }
    """)
    assert sorted(desc.output_shape for _, desc in convolutions(model)) == [(1, 4, 4), (1, 4, 7)]


X, W = np.ones((1, 2, 4), "float32"), np.ones((3, 2, 2), "float32")


def conv_node(**attributes):
    return helper.make_node("Conv", ["x", "w"], ["y"], **attributes)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: convolutions(two_layers("time")), "give sizes to its axes time"),
        (lambda: convolutions(two_layers("time"), {"tiem": 3}), "open axes"),
        (lambda: convolutions(two_layers(1)), "node first.*no output"),
        (lambda: convolutions(__file__), "cannot read"),
        (lambda: convolutions("absent.onnx"), "cannot read"),
        (lambda: run_node(helper.make_node("Relu", ["x"], ["y"]), [X]), "Relu node"),
        (lambda: run_node(conv_node(), [X]), "inputs lacks w"),
        (lambda: run_node(conv_node(kernel_shape=[3]), [X, W]), "contradicts"),
        (lambda: run_node(conv_node(pads=[1]), [X, W]), "starts, then the ends"),
        (lambda: run_node(conv_node(auto_pad="SAME"), [X, W]), "SAME_UPPER"),
        (lambda: run_node(conv_node(), [X.astype("int8"), W.astype("int8")]), "does not take"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(convplan.ConvPlanError, match=words):
        mistake()
