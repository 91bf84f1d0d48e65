"""Corners of sessions and single nodes: no axes, dropped arrangements, calibration, and inputs that are no arrays."""

import dataclasses
import gc
import weakref

import numpy as np
import onnx
import pytest

from convplan import BindError
from convplan.codegen.targets.cpu import host_target
from convplan.frontend.ranges import MOST_RANGES
from convplan.onnx import Session, run_node
from convplan.planning import calibrated


def session_of(text):
    return Session(onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 18]>' + text), fallback=False, threads=1)


@pytest.mark.parametrize(("operator", "rule"), [("ReduceL2", np.abs), ("ReduceSum", np.positive)])
def test_a_reduction_over_no_axes_still_does_its_other_steps(operator, rule):
    node = f"y = {operator}<noop_with_empty_axes = 1>(x)"
    x = np.arange(-3, 3, dtype="float32").reshape(1, 2, 3)
    (y,) = session_of(f"model (float[1, 2, 3] x) => (float[1, 2, 3] y) {{ {node} }}").run(None, {"x": x})
    np.testing.assert_array_equal(y, rule(x))


def test_a_dropped_arrangement_frees_its_networks():
    session = session_of("model (float[1, 720] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    networks = []
    for rows in [each for each in range(1, 721) if 720 % each == 0][: MOST_RANGES + 1]:  # each compiles again
        (y,) = session.run(None, {"x": np.ones((1, 720), "float32"), "shape": np.array([rows, -1])})
        assert len(y) == rows
        networks.append(weakref.ref(session._main.arrangements[-1].pieces[0]))
    gc.collect()
    assert [each() is not None for each in networks] == [False] + [True] * MOST_RANGES


def test_a_session_plans_with_the_saved_calibration_even_if_it_is_cached():
    text = """model (float[2, 64, 28, 28] x, float[64, 64, 3, 3] w) => (float[2, 64, 28, 28] y) {
        y = Conv<pads = [1, 1, 1, 1]>(x, w)
    }"""
    assert "winograd" in session_of(text).explain()
    calibrated.save(dataclasses.replace(host_target(), fitted=(("transform_start", 1e5),)))
    assert "winograd" not in session_of(text).explain()


@pytest.mark.parametrize(("inputs", "words"), [(None, "must be a list"), ([[[1], [1, 2]], 1], "'x' is no array")])
def test_a_node_refuses_inputs_that_are_no_arrays(inputs, words):
    with pytest.raises(BindError, match=words):
        run_node(onnx.helper.make_node("Conv", ["x", "w"], ["y"]), inputs)
