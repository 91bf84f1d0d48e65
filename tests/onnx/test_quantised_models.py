"""Models from ONNX Runtime's quantiser, in both of its formats."""

import numpy as np
import onnx
import pytest
from onnx_models import Model, normal, on_onnx_runtime, steps, summary
from onnxruntime import quantization

from convplan.onnx import Session

SHAPE = (1, 16, 12, 12)


def residual(m):
    y = m.Relu(m.conv(m.Pad(m.conv("x", 16, 32), [0, 0, 0, 0, 0, 0, 1, 1]), 32, 32, strides=[2, 2], pads=None))
    y = m.Relu(m.Add(m.conv(m.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4), 32, 32, 1), y))
    return m.Gemm(m.Flatten(m.GlobalAveragePool(y)), normal(32, 10), normal(10))


def branching(m):
    y = m.conv("x", 16, 16)
    y = m.Concat(m.Mul(y, m.Sigmoid(y)), m.LeakyRelu(m.conv(y, 16, 16, 1)), axis=1)
    return m.conv(m.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2]), 32, 8)


def quantised(build, folder, shape=SHAPE, **keywords):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": normal(*SHAPE)}])

        def get_next(self):
            return next(self.feeds, None)

    m = Model(x=shape)
    proto = m.proto(build(m))
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(proto, folder / "float.onnx")
    # With 7-bit weights ONNX Runtime's own sums cannot saturate.
    quantization.quantize_static(folder / "float.onnx", folder / "bytes.onnx", Samples(), reduce_range=True, **keywords)
    return onnx.load(folder / "bytes.onnx")


def assert_within_steps(session, proto, shape):
    feeds = {"x": normal(*shape)}
    (ours,), (theirs,) = session.run(None, feeds), on_onnx_runtime(proto, feeds)
    step = np.diff(np.unique(theirs)).min()
    assert abs(ours - theirs).max() < 2.5 * step and (ours == theirs).mean() > 0.6


@pytest.mark.parametrize("build", [residual, branching])
@pytest.mark.parametrize("form", quantization.QuantFormat)
@pytest.mark.parametrize(
    "kind, per_channel", [(quantization.QuantType.QUInt8, True), (quantization.QuantType.QInt8, False)]
)
def test_a_model_stays_in_bytes(build, form, kind, per_channel, tmp_path):
    proto = quantised(build, tmp_path, quant_format=form, activation_type=kind, per_channel=per_channel)
    session = Session(proto, fallback=False)
    assert_within_steps(session, proto, SHAPE)
    layers = [desc for step in session._main.arrangements[0].pieces[0].code.steps for _, desc in step.report.layers]
    assert all(desc.dtype in ("int8", "uint8") for desc in layers if hasattr(desc, "filter_shape"))
    if kind == quantization.QuantType.QUInt8:  # with int8, the quantiser leaves each ReLU in floats
        assert all(desc.output_dtype == "uint8" for desc in layers[:-1])
        assert build is branching or "conv 1x1 32>32 at 6x6, clamp, round, add" in steps(session)


def test_sizes_may_change_and_a_cut_carries_bytes(tmp_path):
    def build(m):
        return m.conv(m.CumSum(m.conv(m.conv("x", 16, 128), 128, 128), 2), 128, 128)

    proto = quantised(build, tmp_path, (1, 16, "height", "width"), activation_type=quantization.QuantType.QUInt8)
    session = Session(proto)
    for shape in [(1, 16, 20, 24), (1, 16, 13, 30)]:
        assert_within_steps(session, proto, shape)
    assert summary(session) == ("2 networks and 1 piece on ONNX Runtime", 2)


@pytest.mark.parametrize("zero_point", [0, 100])
def test_padding_alone_is_the_zero_point(zero_point):
    m, numbers = Model(x=SHAPE), (0.05, np.uint8(zero_point))
    y = m.Pad(m.DequantizeLinear(m.QuantizeLinear("x", *numbers), *numbers), [0, 1, 2, 0, 0, 0, -1, 3])
    proto, feeds = m.proto(m.QuantizeLinear(y, *numbers)), {"x": normal(*SHAPE)}
    assert np.array_equal(
        Session(proto, fallback=False).run(None, feeds), on_onnx_runtime(proto, feeds, optimised=False)
    )
