"""The convolutions of whole models: shapes that must be computed, quantised forms, and what cannot be sized."""

import itertools
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from convplan import ConvDescriptor, DescriptorError
from convplan.onnx import Session, convolutions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def model_of(body, inputs="float[1, 4, 9, 8] x", opset=21, **weights):
    """`body` computes y. The filter w is there for it to use."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "custom": 1]>
        main ({inputs}) => (float[?, ?, ?, ?] y) {{ {body} }}
    """)
    weights = {"w": np.ones((4, 4, 1, 1), "float32")} | weights
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def inputs_of(model, sizes=None):
    return [desc.input_shape for _, desc in convolutions(model, sizes)]


NUMBERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "four": [4], "back": [-1], "last": -1}
COMPUTED = {
    "pad": """none = ConstantOfShape <value = int64[1] {0}> (two)  s = Shape <start = 3> (x)  odd = Mod (s, three)
        all = Concat <axis = 0> (none, one, zero, none, odd, three)  pads = Cast <to = 7> (all)  a = Pad (x, pads)""",
    "slice": "s = Shape (x)  h = Gather (s, two)  half = Div (h, two)  a = Slice (x, zero, half, two)",
    "division of a negative": """s = Shape (x)  h = Gather (s, two)  n = Neg (h)  half = Div (n, two)
        a = Slice (x, zero, half, two)""",
    "split": """s = Shape <start = 3> (x)  rest = Sub (s, three)  parts = Concat <axis = 0> (three, rest)
        b, a = Split <axis = 3> (x, parts)""",
    "uneven chunks": "n = Squeeze (four)  parts = SplitToSequence <axis = 2> (x, n)  a = SequenceAt (parts, last)",
    "resize": """s = Shape (x)  f = Cast <to = 1> (s)  by = Constant <value_floats = [1.0, 1.0, 1.5, 0.7]> ()
        big = Mul (f, by)  whole = Floor (big)  to = Cast <to = 7> (whole)  a = Resize (x, , , to)""",
    "reshape": "n = Size (x)  m = Mod (n, four)  to = Concat <axis = 0> (m, four, back, two)  a = Reshape (x, to)",
    "pooling that rounds up": """a = MaxPool
        <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x)""",
    "known branch": """flag = Less (one, two)  a = If (flag) <
        then_branch = g () => (float[?, ?, ?, ?] b) { b = Concat <axis = 2> (x, x) },
        else_branch = h () => (float[?, ?, ?, ?] c) { c = Relu (x) }>""",
    "loop": """n = Squeeze (three)  b, rows = Loop (n, , x) <body = g (int64 i, bool go, float[?, ?, ?, ?] v)
        => (bool on, float[?, ?, ?, ?] u, float[?, ?, ?] r) { on = Identity (go) u = Relu (v) r = Squeeze (v, zero) }>
        a = Add (rows, b)""",
    "scan": """a = Scan (x) <num_scan_inputs = 1, scan_input_axes = [2], scan_output_axes = [3],
        body = g (float[?, ?, ?] v) => (float[?, ?, ?] u) { u = Relu (v) }>""",
    "fused product": "a = com.microsoft.FusedMatMul <transB = 1> (x, x)",
    "fused activation": 'b = com.microsoft.FusedConv <activation = "Relu", strides = [2, 1]> (x, w)  a = Neg (b)',
    "operators without inference": "b = com.microsoft.QuickGelu (x)  a = MeanVarianceNormalization (b)",
}


@pytest.mark.parametrize("case", COMPUTED)
def test_computed_shapes_agree_with_onnx_runtime(case):
    model = model_of(COMPUTED[case] + " y = Conv (a, w)", **NUMBERS)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (y,) = session.run(None, {"x": np.ones((1, 4, 9, 8), "float32")})
    assert inputs_of(model)[-1] == y.shape


def test_constants_in_another_file(tmp_path):
    model = model_of("a = Reshape (x, to)  y = Conv (a, w)", to=[1, 4, 6, 12])
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert inputs_of(tmp_path / "model.onnx") == [(1, 4, 6, 12)]


def test_nodes_out_of_order():
    assert inputs_of(model_of("y = Conv (a, w)  a = Concat <axis = 3> (x, x)")) == [(1, 4, 9, 16)]


def test_stale_records_are_not_believed():
    model = onnx.shape_inference.infer_shapes(model_of("a = Conv (x, w)  b = Conv (a, w)  y = Conv (b, w)"))
    axes = model.graph.input[0].type.tensor_type.shape.dim
    axes[0].dim_value, axes[2].dim_param, axes[3].dim_value = -1, "height", 20
    untouched = model.SerializeToString()
    assert inputs_of(model, {"height": 5}) == [(1, 4, 5, 20)] * 3
    assert inputs_of(model, {"height": 5, "x[0]": 8}) == [(8, 4, 5, 20)] * 3
    assert model.SerializeToString() == untouched


def test_a_custom_operators_record_counts_while_it_is_fresh():
    model = model_of("a = Conv (x, w)  b = custom.Shrink (a)  y = Conv (b, w)", "float[n, 4, 9, 8] x")
    with pytest.warns(UserWarning, match="custom.Shrink.*record the type and shape of b.*concerns y"):
        assert len(convolutions(model)) == 1
    for name, shape in {"a": ["n", 4, 9, 8], "b": ["n", 4, 3, 3]}.items():
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    assert inputs_of(model, {"n": 2}) == [(2, 4, 9, 8), (2, 4, 3, 3)]
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 18
    with pytest.warns(UserWarning, match=r"axes b\[0\], b\[1\], b\[2\], b\[3\]"):
        assert len(convolutions(model)) == 1
    assert inputs_of(model, {"b[0]": 1, "b[1]": 4, "b[2]": 6, "b[3]": 3})[1] == (1, 4, 6, 3)


def test_a_length_that_depends_on_the_data_is_named_and_can_be_given():
    body = """first = Conv (x, w)  start = Squeeze (zero)  step = Squeeze (one)  frames = Range (start, length, step)
        s = Shape (frames)  repeats = Concat <axis = 0> (one, one, one, s)  long = Tile (x, repeats)
        second = Conv (long, w)  y = Conv (second, w)"""
    model = model_of(body, "float[1, 4, 9, 8] x, int64 length", **NUMBERS)
    with pytest.warns(UserWarning, match=r"Range node.*give sizes to its axes frames\[0\]\. This concerns second, y$"):
        assert len(convolutions(model)) == 1
    assert inputs_of(model, {"frames[0]": 3})[1:] == [(1, 4, 9, 24)] * 2
    with pytest.raises(DescriptorError, match=r"open axes are \['frames\[0\]'\]"):
        convolutions(model, {"long[9]": 3})


def test_an_open_axis_that_no_layer_needs():
    body = "s = Shape (z)  n = Gather (s, zero)  to = Concat <axis = 0> (n, four, back, one)  a = Reshape (x, to)"
    model = model_of(body + " y = Conv (a, w)", "float[1, 4, 9, 8] x, float[2, time] z", **NUMBERS)
    assert inputs_of(model) == [(2, 4, 36, 1)]


def test_a_loop_that_grows_its_tensor_is_not_sized_by_its_first_turn():
    body = """first = Conv (x, w)  y = Loop (n, , x) <body = g (int64 i, bool go, float[?, ?, ?, ?] v)
        => (bool on, float[?, ?, ?, ?] u) {
        on = Identity (go)  inner = Conv (v, w)  u = Concat <axis = 3> (v, inner) }>"""
    with pytest.warns(UserWarning, match=r"axes v\[3\]\. This concerns inner$"):
        assert len(convolutions(model_of(body, n=3))) == 1


@pytest.mark.parametrize(
    "body, words",
    [
        ("y = DeformConv (a, w, x)", "does not read DeformConv.*concerns y"),
        ("b = Concat <axis = 1> (a, w)  y = Conv (b, w)", "node b does not fit its inputs.*concerns y"),
        ("y = custom.Map (a) <body = g (float v) => (float u) { u = Conv (v, w) }>", "custom.Map.*concerns u"),
        ("y = If (a) <then_branch = g (float v) => (float u) { u = Conv (v, w) }>", "If node.*concerns u"),
        ("y = Conv (nowhere, w)", "nothing computes nowhere.*concerns y"),
    ],
)
def test_what_is_left_out_is_named(body, words):
    with pytest.warns(UserWarning, match=words):
        assert len(convolutions(model_of(f"a = Conv (x, w)  {body}"))) == 1


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"x": np.random.default_rng(0).standard_normal((1, 4, 9, 8), "float32")}]

    def get_next(self):
        return self.left.pop() if self.left else None


def quantised(form, folder):
    """A network with each kind of node that the quantiser replaces by one of ONNX Runtime's own."""
    body = """a = Conv (x, w, bias)  b = Add (a, x)  c = Sigmoid (b)  d = Mul (c, b)  e = Concat <axis = 2> (d, a)
        f = LeakyRelu (e)  g = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (f)  h = Conv (g, w2)
        i = GlobalAveragePool (h)  j = Flatten (i)  k = Gemm <transB = 1> (j, matrix, bias)  l = Softmax (k)
        m = Reshape (l, to)  y = Conv (m, w3)"""
    rng = np.random.default_rng(0)
    shapes = {"w": (4, 4, 1, 1), "w2": (6, 4, 3, 3), "w3": (2, 4, 1, 1), "matrix": (4, 6), "bias": 4}
    weights = {name: rng.standard_normal(shape, "float32") for name, shape in shapes.items()}
    model = model_of(body, to=[1, 4, 1, 1], **weights)
    del model.opset_import[1:]
    onnx.save(model, folder / "float.onnx")
    path = folder / f"{form.name}.onnx"
    with warnings.catch_warnings(action="ignore"):
        quantization.quantize_static(
            folder / "float.onnx",
            path,
            Samples(),
            form,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    return [desc for _, desc in convolutions(path)]


def test_both_quantised_forms_give_the_same_8_bit_layers(tmp_path):
    qdq, operators = (
        quantised(form, tmp_path) for form in (quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator)
    )
    assert qdq == operators
    assert [desc.input_shape for desc in qdq] == [(1, 4, 9, 8), (1, 4, 9, 4), (1, 4, 1, 1)]
    types = {"dtype": "uint8", "filter_dtype": "int8", "output_dtype": "uint8", "bias_dtype": "int32"}
    fused = {"bias": True, "scaled": True, "zero_points": ["input", "output"]}
    assert qdq[0] == ConvDescriptor((1, 4, 9, 8), (4, 4, 1, 1), **types, **fused)


def qdq_model(rest, **changes):
    weights = {"scale": np.float32(0.1), "point": np.int8(0), "stored": np.ones((4, 4, 1, 1), "int8")}
    weights["scales"] = np.full(4, 0.1, "float32")
    return model_of(
        f"q = QuantizeLinear (x, scale, point)  a = DequantizeLinear (q, scale, point)  {rest}", **weights | changes
    )


PER_CHANNEL = "f = DequantizeLinear <axis = 0> (stored, scales)"
TURNED = "t = DequantizeLinear <axis = 1> (stored, scales)  f = Transpose <perm = [1, 0, 2, 3]> (t)"


@pytest.mark.parametrize(
    "rest, wanted",
    [
        (f"{PER_CHANNEL}  y = Conv (a, f)", ("int8", "float32")),
        (f"{TURNED}  c = Conv (a, f)  r = QuantizeLinear (c, scale)  y = Cast <to = 1> (r)", ("int8", "uint8")),
        (f"{PER_CHANNEL}  y = Conv (a, f)  r = QuantizeLinear (y, scale)", ("int8", "float32")),
        ("f = DequantizeLinear (stored, scales)  y = ConvTranspose (a, f)", ("int8", "float32")),
        (f"{PER_CHANNEL}  y = Conv (x, f)", ("float32", "float32")),
    ],
)
def test_qdq_types(rest, wanted):
    ((_, desc),) = convolutions(qdq_model(rest))
    assert (desc.dtype, desc.output_dtype, desc.zero_points) == (*wanted, ())


@pytest.mark.parametrize(
    "model",
    [
        qdq_model("f = DequantizeLinear <axis = 1> (stored, scales)  y = Conv (a, f)"),
        qdq_model(f"{PER_CHANNEL}  y = Conv (a, f)", point=np.int16(0)),
    ],
    ids=["scales within a sum", "16 bits"],
)
def test_qdq_that_no_8_bit_layer_computes_is_named(model):
    with pytest.warns(UserWarning, match="(?s)read as float layers.*concerns y"):
        assert convolutions(model)[0][1].dtype == "float32"


def test_a_channels_last_convolution():
    body = """c = com.microsoft.QLinearConv <channels_last = 1> (x, s, p, f, s, p, s, p)
        d = com.microsoft.NhwcMaxPool <kernel_shape = [2, 1], strides = [2, 1]> (c)
        y = com.microsoft.QLinearConv <channels_last = 1> (d, s, p, f, s, p, s, p)"""
    model = model_of(body, "uint8[1, 10, 8, 4] x", s=np.float32(1), p=np.uint8(0), f=np.ones((4, 4, 3, 3), "uint8"))
    assert inputs_of(model) == [(1, 4, 10, 8), (1, 4, 4, 6)]


def test_damaged_models_are_read_or_refused():
    """Each model has one input of one node changed or removed."""
    whole = [model_of(body + " y = Conv (a, w)", **NUMBERS) for body in COMPUTED.values()]
    whole.append(qdq_model(f"{TURNED}  c = Conv (a, f)  y = QuantizeLinear (c, scale)"))
    rng = np.random.default_rng(0)
    for original, _ in itertools.product(whole, range(20)):
        model = onnx.ModelProto.FromString(original.SerializeToString())
        names = ["", "w", "x", "y", *(each.name for each in model.graph.initializer)]
        nodes = [node for node in model.graph.node if node.input]
        inputs = nodes[rng.integers(len(nodes))].input
        if rng.random() < 0.2:
            del inputs[-1]
        else:
            inputs[rng.integers(len(inputs))] = rng.choice(names)
        with warnings.catch_warnings(action="ignore"):
            try:
                assert convolutions(model)
            except DescriptorError as error:
                assert "node" in str(error) or "left out" in str(error)


@pytest.mark.parametrize(
    "node",
    [
        'MaxPool <kernel_shape = [2, 3], strides = [2, 2], auto_pad = "VALID", ceil_mode = 1> (x)',
        'ConvTranspose <strides = [3, 3], auto_pad = "SAME_UPPER"> (x, w)',
        'AveragePool <kernel_shape = [2, 2], dilations = [2, 2], strides = [2, 2], auto_pad = "SAME_LOWER"> (x)',
    ],
)
def test_shapes_are_a_sessions_where_runtimes_differ(node):
    model = model_of(f"a = {node}  y = Conv (a, w)")
    (y,) = Session(model, fallback=False).run(None, {"x": np.ones((1, 4, 9, 8), "float32")})
    assert inputs_of(model)[-1] == y.shape


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_qdq(dtype):
    rest = f"{TURNED}  c = Conv (a, f)  y = QuantizeLinear (c, scale, point)"
    ((_, desc),) = convolutions(qdq_model(rest, point=np.zeros((), dtype), stored=np.ones((4, 4, 1, 1), dtype)))
    assert {desc.dtype, desc.filter_dtype, desc.output_dtype} == {np.dtype(dtype).name} and desc.scaled


@pytest.mark.parametrize(("between", "dtype"), [([4, 2, 2], "int8"), ([2, 8], "float32")])
def test_a_filters_scales_survive_a_reshape_that_keeps_their_axis(between, dtype):
    rest = "t = DequantizeLinear <axis = 0> (stored, scales)  u = Reshape (t, between)  f = Reshape (u, back)"
    with warnings.catch_warnings(record=True, action="always") as caught:
        ((_, desc),) = convolutions(qdq_model(f"{rest}  y = Conv (a, f)", between=between, back=[4, 4, 1, 1]))
    assert (desc.dtype, len(caught)) == (dtype, dtype == "float32")


def test_quantised_weights_in_a_missing_file_are_not_needed(tmp_path):
    model = qdq_model(f"{PER_CHANNEL}  y = Conv (a, f)")
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0, location="weights")
    (tmp_path / "weights").unlink()
    ((_, desc),) = convolutions(tmp_path / "model.onnx")
    assert (desc.dtype, desc.zero_points) == ("int8", ("input",))  # a zero point that cannot be read may not be 0
