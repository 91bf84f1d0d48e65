"""Float16 models compute in float32, so statistics that float16 cannot hold are still right."""

import numpy as np
import onnx
import pytest
from onnx_models import Model, normal, on_onnx_runtime, summary

from convplan.onnx import Session

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
SMALL = np.float16(1e-3)


def half_model(*shape):
    m = Model(x=shape)
    m.inputs[0].type.tensor_type.elem_type = HALF
    return m


def conv(m, x, channels, gain):
    return m.Conv(x, (normal(channels, channels, 3, 3) * gain / (3 * channels**0.5)).astype("e"), pads=[1] * 4)


def check(proto, shape, **keywords):
    session, feeds = Session(proto, threads=1, **keywords), {"x": normal(*shape).astype("e")}
    for ours, theirs in zip(session.run(None, feeds), on_onnx_runtime(proto, feeds), strict=True):
        assert np.isfinite(theirs).all() and theirs.any()
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3, strict=True)
    return session


def by_product(m, x):
    centred = m.Sub(x, m.ReduceMean(x, [1]))
    return m.Div(centred, m.Sqrt(m.Add(m.ReduceMean(m.Mul(centred, centred), [1]), SMALL)))


def by_moments(m, x):
    mean = m.ReduceMean(x, [2, 3])
    variance = m.Sub(m.ReduceMean(m.Pow(x, np.float16(2)), [2, 3]), m.Mul(mean, mean))
    return m.Mul(m.Sub(x, mean), m.Reciprocal(m.Sqrt(variance)))


def by_length(m, x):
    return m.Div(x, m.Sqrt(m.Clip(m.ReduceSum(m.Cast(m.Mul(x, x), to=HALF), [1]), SMALL)))


def by_exponentials(m, x):
    powers = m.Exp(m.Div(x, np.float16(50)))
    return m.Div(powers, m.ReduceSum(powers, [1]))


def of_constants(m, x):
    weights = m.name_of(300 * normal(8, 1, 1).astype("e"))
    return m.Div(x, m.Sqrt(m.ReduceSum(m.Mul(weights, weights))))


@pytest.mark.parametrize(
    "statistic", [by_product, by_moments, by_length, by_exponentials, of_constants, lambda m, x: m.LRN(x, size=3)]
)
def test_statistics_do_not_overflow(statistic):
    m = half_model(1, 8, 6, 6)
    check(m.proto(statistic(m, conv(m, "x", 8, 300))), (1, 8, 6, 6), fallback=False)


def test_nothing_is_rounded_at_a_cut():
    m = half_model(1, 64, 32, 32)
    y = conv(m, "x", 64, 300)
    y = m.Div(y, m.Sqrt(m.Floor(m.ReduceMean(m.Mul(y, y), [1]))))
    assert summary(check(m.proto(conv(m, y, 64, 1)), (1, 64, 32, 32)))[0] == "2 networks and 1 piece on ONNX Runtime"


def test_statistics_after_an_unknown_operator_do_not_overflow():
    m = half_model(1, 64, 32, 32)
    y = m.QuickGelu(conv(m, "x", 64, 300), domain="com.microsoft")
    y = m.Div(y, m.Sqrt(m.Add(m.ReduceMean(m.Mul(y, y), [1]), SMALL)))
    assert summary(check(m.proto(conv(m, y, 64, 1)), (1, 64, 32, 32)))[0] == "2 networks and 1 piece on ONNX Runtime"


def test_a_cast_to_float16_rounds():
    m, x = Model(x=(1, 4)), np.array([[1.0001, 1e5, -1e-9, 2049]], "f")
    proto = m.proto(m.Cast(m.Neg(m.Cast("x", to=HALF)), to=FLOAT))
    assert Session(proto, fallback=False).run(None, {"x": x})[0].tolist() == [[-1, -np.inf, 0, -2048]]


def test_nodes_that_depend_on_the_type_still_get_float16():
    m = half_model(1, 4, 4, 4)
    y = conv(m, "x", 4, 1)
    branch = onnx.helper.make_graph(
        [onnx.helper.make_node("Neg", [y], ["r"])], "g", [], [onnx.ValueInfoProto(name="r")]
    )
    others = m.If(True, then_branch=branch, else_branch=branch), m.SequenceAt(m.SequenceConstruct(y, "x"), 0)
    check(m.proto(y, *others, m.CastLike(2.5, y), m.QuantizeLinear(y, np.float16(0.5))), (1, 4, 4, 4))


def test_single_numbers_and_parameters_may_be_inputs():
    m = Model(x=(1, 4), gain=(), power=())
    for each in m.inputs:
        each.type.tensor_type.elem_type = HALF
    session = Session(m.proto(m.Pow(m.Mul("x", "gain"), "power"), m.Identity("gain")), fallback=False)
    for power in (2, 3):
        x, gain = np.arange(4, dtype="e")[None], np.array(2, "e")
        y, same = session.run(None, {"x": x, "gain": gain, "power": np.array(power, "e")})
        np.testing.assert_array_equal(y, (2 * x) ** power, strict=True)
        np.testing.assert_array_equal(same, gain, strict=True)
