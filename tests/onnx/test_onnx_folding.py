"""What is worked out in advance: random graphs of constants against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from constant_graphs import DRAWS, ConstantGraph
from effort import either
from onnx_models import Model, agree, normal, on_onnx_runtime

from convplan.onnx import Session, convolutions
from convplan.onnx.reading.evaluation import FOLDED


def test_every_folded_operator_is_drawn():
    assert DRAWS.keys() >= FOLDED


@pytest.mark.parametrize("opset", range(7, 29))
def test_random_constant_graphs(opset):
    for seed in range(either(1, 40)):
        graph = ConstantGraph([opset, seed], opset)
        if not graph.add("Identity"):
            pytest.skip("this ONNX Runtime or onnx package is older than the opset")
        assert sum(map(graph.add, graph.random.permutation(list(DRAWS)).tolist())) > 25
        found = Session(graph.proto(), fallback=False).run(None, {})
        for ours, (name, theirs) in zip(found, graph.results.items(), strict=True):
            tolerance = 4 * np.finfo(theirs.dtype).eps if theirs.dtype.kind == "f" else 0
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"{name}, seed {seed}", strict=True)


@pytest.mark.parametrize("axes", [[2, 0], [-2, -1], [-1, 0]])
def test_unsqueeze_counts_the_axes_of_its_result(axes):
    m = Model(opset=11, x=(1, 4, 4, 4))
    agree(m.proto(m.Add(m.conv("x", 4, 4), m.Unsqueeze(normal(4), axes=axes))), (1, 4, 4, 4), fallback=False)


def test_the_shapes_of_single_convolutions_follow_from_the_same_values():
    m = Model(opset=11, x=(1, 4, 8, 8))
    pads = m.Slice([3, 7], [-9], [-99], [0], [-1])  # which takes the first, where NumPy takes nothing
    ((_, desc),) = convolutions(m.proto(m.conv(m.Pad("x", m.Concat([0] * 7, pads, axis=0)), 4, 4)))
    assert desc.input_shape == (1, 4, 8, 11)


@pytest.mark.parametrize(
    "dtype, least, most",
    [("int8", -128, 127), ("uint16", 0, 65535), (ml_dtypes.int4, -8, 7), (ml_dtypes.float8_e4m3fn, -448, 448)],
)
def test_quantising_saturates(dtype, least, most):
    m, zero = Model(opset=21), np.zeros((), dtype)
    proto = m.proto(m.DequantizeLinear(m.QuantizeLinear([-np.inf, -1e12, 2, 1e12, np.inf], 1.0, zero), 1.0, zero))
    assert Session(proto, fallback=False).run(None, {})[0].tolist() == [least, least, 2, most, most]


def test_what_cannot_be_worked_out_is_handed_over():
    m = Model(x=(1, 4, 4, 4))
    number = m.Cast(m.Cast(2.5, to=onnx.TensorProto.STRING), to=onnx.TensorProto.FLOAT)
    proto, feeds = m.proto(m.Add(m.conv("x", 4, 4), number)), {"x": normal(1, 4, 4, 4)}
    np.testing.assert_allclose(Session(proto).run(None, feeds), on_onnx_runtime(proto, feeds), atol=1e-5)


@pytest.mark.parametrize("rounding", ["Ceil", "Floor", "Identity"])
def test_padding_that_is_worked_out_in_floats_serves_any_length(rounding):
    m = Model(x=(1, 2, "length"))
    length = m.Slice(m.Shape("x"), [2], [3])
    frames = m.Add(m.Div(m.Cast(m.Sub(length, [3]), to=1), [5.0]), [2.0])
    extra = m.Sub(m.Mul(m.Cast(getattr(m, rounding)(frames), to=7), [5]), length)
    proto = m.proto(m.Conv(m.Pad("x", m.Concat([0] * 5, extra, axis=0)), normal(2, 2, 5), strides=[5]))
    session = Session(proto, fallback=False, sizes={"length": (5, 100_000)})
    for size in (*range(5, 12), 99_998, 99_999):
        feeds = {"x": normal(1, 2, size)}
        np.testing.assert_allclose(*session.run(None, feeds), *on_onnx_runtime(proto, feeds), atol=1e-5, strict=True)
