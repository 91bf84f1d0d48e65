"""The cases that the onnx package generates for each operator."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node
from onnx_models import on_onnx_runtime

from convplan import ConvPlanError, UnsupportedError
from convplan.onnx import Session, operators  # noqa: F401  # which fills TRANSLATIONS
from convplan.onnx.reading.evaluation import FOLDED, evaluated
from convplan.onnx.translating.site import TRANSLATIONS

# The package counts what ceil_mode adds as padding. ONNX Runtime and PyTorch do not, and neither do we.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
OF_OTHER_TYPES = ("Cast", "Dropout", "QuantizeLinear")  # most of their cases are about masks or narrow types


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    """Thousands of entries would be written, and hardly any read."""
    monkeypatch.setenv("CONVPLAN_CACHE_MB", "0")


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in node.collect_testcases(None) if case.name != DISPUTED]


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case, run):
    def compare(ours, wanted):
        if isinstance(wanted, list):
            assert len(ours) == len(wanted)
            list(map(compare, ours, map(plain, wanted)))
        elif wanted is None or np.asarray(wanted).dtype.kind in "OU":
            assert np.array_equal(ours, wanted)
        else:
            assert (ours.shape, ours.dtype) == (wanted.shape, wanted.dtype), case.name
            np.testing.assert_allclose(
                ours.astype(float), wanted.astype(float), case.rtol, case.atol, err_msg=case.name
            )

    for inputs, outputs in case.data_sets:
        names = [each.name for each in case.model.graph.input]
        feeds = {
            name: np.asarray(each) if np.isscalar(each) else plain(each)
            for name, each in zip(names, inputs, strict=True)
        }
        compare(run(feeds), list(outputs))


def _is_plain_attention(node):
    """Most cases are about decoding with a cache, or return the scores."""
    is_windowed = any(each.name.endswith(("softcap", "window_size")) for each in node.attribute)
    return len(node.input) <= 4 and len(node.output) == 1 and not is_windowed


def test_without_fallback_each_case_is_right_or_refused_and_nine_in_ten_run():
    ran = []
    for case in cases():
        graph = case.model.graph
        if len(graph.node) == 1 and graph.node[0].op_type in TRANSLATIONS:
            try:
                check(case, functools.partial(Session(case.model, threads=1, fallback=False).run, None))
                has_run = True
            except UnsupportedError:
                has_run = False
            is_float32 = graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            is_float32 &= graph.node[0].op_type != "Attention" or _is_plain_attention(graph.node[0])
            ran += [has_run] * (is_float32 and graph.node[0].op_type not in OF_OTHER_TYPES)
    assert len(ran) > 300 and np.mean(ran) >= 0.9


def test_each_case_of_a_folded_operator_is_right():
    def fold(case, feeds):
        (node,) = case.model.graph.node
        return evaluated(node, [feeds[name] for name in node.input if name], case.model.opset_import[0].version)

    for case in cases():
        graph = case.model.graph
        is_refused = "e8m0" in case.name or "FNUZ" in case.name  # see `_converted`
        has_tensors = all(each.type.HasField("tensor_type") for each in graph.input)
        if len(graph.node) == 1 and graph.node[0].op_type in FOLDED and has_tensors and not is_refused:
            check(case, functools.partial(fold, case))


def test_every_case_that_onnx_runtime_passes():
    passed = 0
    for case in cases():
        try:
            check(case, functools.partial(on_onnx_runtime, case.model))
        except Exception:
            continue
        try:
            check(case, functools.partial(Session(case.model, threads=1).run, None))
        except ConvPlanError as error:
            pytest.fail(f"{case.name}: {error}")
        passed += 1
    assert passed > 500
