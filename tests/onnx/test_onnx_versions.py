"""Operators whose meaning changed between opsets, and opsets that convplan has not been checked against."""

import numpy as np
import onnx
import pytest
from onnx_models import Model, agree, normal

from convplan import UnsupportedError
from convplan.onnx import Session
from convplan.onnx.reading import versions

SHAPE = (2, 4, 4, 4)
X = normal(*SHAPE)
VECTORS = np.arange(1, 17).reshape(4, 4) / 8


def run(m, y):
    return Session(m.proto(y), threads=1, fallback=False).run(None, {"x": X})[0]


@pytest.mark.parametrize(
    "opset, how", [(7, {"outputs": 5}), (13, {"outputs": 5}), (15, {"outputs": 3, "training_mode": 1})]
)
def test_batch_norm_in_training_form_uses_the_batch(opset, how):
    m = Model(opset, x=SHAPE)
    proto = m.proto(m.BatchNormalization(m.conv("x", 4, 4), *VECTORS, **how)[0])
    assert "for inference" in agree(proto, SHAPE).explain()


def test_opset_6_trains_unless_it_is_told_to_test():
    m, (scale, bias, mean, variance) = Model(6, x=SHAPE), VECTORS[..., None, None]
    y = m.Dropout(m.BatchNormalization("x", *VECTORS, is_test=1), is_test=1)
    np.testing.assert_allclose(run(m, y), (X - mean) / np.sqrt(variance + 1e-5) * scale + bias, atol=1e-5)
    for y in (m.BatchNormalization("x", *VECTORS), m.Dropout("x")):
        with pytest.raises(UnsupportedError, match="for inference"):
            run(m, y)


@pytest.mark.parametrize("opset, along", [(6, (4, 1, 1)), (7, (4,))])
def test_the_slopes_of_prelu_ran_along_the_channels_before_opset_7(opset, along):
    m, slope = Model(opset, x=SHAPE), normal(4)
    assert np.array_equal(run(m, m.PRelu("x", slope)), np.where(X < 0, X * slope.reshape(along), X))


@pytest.mark.parametrize(
    "opset, build",
    [
        (6, lambda m: m.Add("x", normal(4), broadcast=1, axis=1)),
        (6, lambda m: m.Add("x", m.Mul(normal(4, 4), normal(4), broadcast=1, axis=0), broadcast=1)),
        (5, lambda m: m.Selu("x")),
        (5, lambda m: m.Neg(normal(4))),
    ],
)
def test_an_old_form_is_refused_with_the_way_to_convert_it(opset, build):
    m = Model(opset, x=SHAPE)
    with pytest.raises(UnsupportedError, match=r"onnx\.version_converter"):
        run(m, build(m))


def test_a_newer_operator_is_neither_translated_nor_folded(monkeypatch):
    monkeypatch.setattr(versions, "_STANDARD", range(6, 20))
    monkeypatch.setattr(versions, "_why_unchecked", versions._why_unchecked.__wrapped__)
    m = Model(21, x=SHAPE)
    proto = m.proto(m.Add(m.conv("x", 4, 4), m.Reshape(normal(4), [4, 1, 1])))
    assert "Reshape [Reshape1_0]: convplan has it only up to opset 19" in agree(proto, SHAPE).explain()


def test_an_opset_that_nobody_knows_is_refused():
    m = Model(onnx.defs.onnx_opset_version() + 1, x=SHAPE)
    with pytest.raises(UnsupportedError, match="does not have it in opset"):
        run(m, m.Relu("x"))
    m = Model(x=SHAPE)
    proto = m.proto(m.Gelu("x", domain="com.microsoft"))
    proto.opset_import[1].version = 2
    with pytest.raises(UnsupportedError, match=r"opset 1 of com\.microsoft"):
        Session(proto, fallback=False)


@pytest.mark.parametrize("opset, inputs, attributes", [(10, [], {"min": 0.0}), (13, [0.0], {}), (13, ["", 1.0], {})])
def test_a_bound_that_clip_leaves_out_is_finite(opset, inputs, attributes):
    m = Model(opset, x=SHAPE)
    agree(m.proto(m.Clip(m.Div("x", 0.0), *inputs, **attributes)), SHAPE, fallback=False)
