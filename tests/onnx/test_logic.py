"""Comparisons, logic and Where, within a network and across its cuts."""

import numpy as np
import onnx
import pytest
from onnx_models import Model, agree, normal, on_onnx_runtime, steps, summary

from convplan.onnx import Session

ODD = np.array([-np.inf, -1, -0.0, 0, 1e-45, 1, np.inf, np.nan], "f")


@pytest.mark.parametrize("comparison", ["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"])
def test_every_pair_of_odd_numbers(comparison):
    m = Model(x=(8, 1), y=(8,))
    holds = getattr(m, comparison)("x", "y")
    either = m.Xor(m.Or(m.Not(holds), m.IsNaN("x")), m.Cast("y", to=9))
    proto = m.proto(m.Transpose(holds), m.Cast(either, to=1), m.Where(holds, "x", "y"))
    feeds = {"x": ODD[:, None], "y": ODD}
    ours, (first, second, _) = Session(proto, fallback=False).run(None, feeds), on_onnx_runtime(proto, feeds)
    np.testing.assert_array_equal(ours[0], first, strict=True)
    np.testing.assert_array_equal(ours[1], second, strict=True)
    assert ours[2].tobytes() == np.where(first.T, feeds["x"], feeds["y"]).tobytes()


def test_booleans_cross_a_cut_both_ways():
    m = Model(x=("n", 32, "h", 64))
    y = m.conv("x", 32, 32)
    counts = m.CumSum(m.Cast(m.Greater(y, 0.0), to=6), 1)
    z = m.conv(m.Where(m.Less(counts, np.int32(9)), y, 0.5), 32, 32)
    session = agree(m.proto(z), (1, 32, 64, 64), (2, 32, 70, 64), algorithm="direct")
    assert summary(session)[0] == "2 networks and 1 piece on ONNX Runtime"


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset, operator", [(9, "Upsample"), (10, "Resize")])
@pytest.mark.parametrize("factor", [2, 1.5])
def test_enlarging_before_opset_11(opset, operator, mode, factor):
    m = Model(opset=opset, x=(1, 8, 6, 7))
    agree(
        m.proto(getattr(m, operator)(m.conv("x", 8, 8), [1.0, 1, factor, 3], mode=mode)), (1, 8, 6, 7), fallback=False
    )


def test_a_mask_comes_in_as_booleans_and_selects_in_one_pass():
    m = Model(x=(2, 8, 5, 6), y=(2, 8, 5, 6))
    m.inputs.append(onnx.helper.make_tensor_value_info("mask", 9, (2, 1, 5, 6)))
    proto = m.proto(m.Where(m.Not("mask"), "x", "y"))
    feeds = {"x": normal(2, 8, 5, 6), "y": -normal(2, 8, 5, 6), "mask": normal(2, 1, 5, 6) > 0}
    session = Session(proto, fallback=False)
    np.testing.assert_array_equal(session.run(None, feeds), on_onnx_runtime(proto, feeds))
    assert sum(each.startswith("formula") for each in steps(session)) == 1


@pytest.mark.parametrize("fill", [-np.inf, -1e4])
@pytest.mark.parametrize("fills_if", [False, True])
def test_scores_that_where_replaces_are_still_one_layer_of_attention(fill, fills_if):
    m = Model(x=(1, 2, 20, 16))
    scores, is_seen = (
        m.MatMul("x", m.Transpose("x", perm=[0, 1, 3, 2])),
        np.tri(20, k=-int(np.isfinite(fill)), dtype=bool),
    )
    masked = m.Where(~is_seen, fill, scores) if fills_if else m.Where(is_seen, scores, fill)
    session = agree(m.proto(m.MatMul(m.Softmax(masked), "x")), (1, 2, 20, 16), fallback=False)
    assert "masked attention" in session.explain() and "product of" not in session.explain()
