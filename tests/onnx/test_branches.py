"""If: within a network where constants or shapes decide it, and otherwise with networks in its branches."""

import numpy as np
import onnx
import pytest
from onnx_models import Model, agree, compiled_run, normal, on_onnx_runtime, summary

from convplan import BindError, UnsupportedError
from convplan.onnx import Session

WHOLE = "1 network and 0 pieces on ONNX Runtime"
IMAGE = (1, 32, 64, 64)


def either(m, condition, then, otherwise, outputs=1):
    """An If. Each branch is a function that adds its nodes to `m`, and holds its own constants."""
    graphs = {}
    for name, branch in {"then_branch": then, "else_branch": otherwise}.items():
        nodes, constants = len(m.nodes), len(m.constants)
        found = branch()
        results = [onnx.ValueInfoProto(name=each) for each in (found if outputs > 1 else [found])]
        graphs[name] = onnx.helper.make_graph(
            [each for each in m.nodes[nodes:] if each],
            name,
            [],
            results,
            [each for each in m.constants[constants:] if each],
        )
        m.nodes[nodes:] = [None] * (len(m.nodes) - nodes)  # so that later names differ
        m.constants[constants:] = [None] * (len(m.constants) - constants)
    return m.If(condition, outputs=outputs, **graphs)


def finished(m, *outputs):
    m.nodes, m.constants = list(filter(None, m.nodes)), list(filter(None, m.constants))
    return m.proto(*outputs)


def with_input(m, name, kind, shape=()):
    m.inputs.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    return name


def check(session, proto, feeds, tolerance=1e-4):
    for ours, theirs in zip(compiled_run(session, feeds), on_onnx_runtime(proto, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
    assert "took the latest call" not in session.explain()


def is_positive(m, x):
    return m.Greater(m.ReduceMean(x, keepdims=0), 0.0)


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("holds", [False, True])
def test_a_constant_condition_leaves_one_network(holds, fallback):
    m = Model(x=(1, 8, 9, 9))
    y = m.conv("x", 8, 8)
    taken, other = (lambda: m.Relu(m.conv(y, 8, 8))), (lambda: m.CumSum(y, 1))
    z = either(m, np.array(holds), *((taken, other) if holds else (other, taken)))
    session = agree(finished(m, m.conv(z, 8, 8)), (1, 8, 9, 9), fallback=fallback)
    assert summary(session) == (WHOLE, 1)


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("comparison", ["Less", "Greater", "LessOrEqual", "GreaterOrEqual"])
def test_a_condition_on_a_size_has_a_network_for_each_side(comparison, fallback):
    m = Model(x=(1, 8, 4, "w"))
    y = m.conv("x", 8, 8)
    condition = getattr(m, comparison)(m.Gather(m.Shape(y), 3), 20)
    proto = finished(m, either(m, condition, lambda: m.conv(y, 8, 8), lambda: m.Neg(y)))
    session = agree(proto, *[(1, 8, 4, width) for width in (40, 9, 19, 20, 21, 70)], fallback=fallback)
    assert summary(session) == (WHOLE, 2)


def test_a_squeeze_as_pytorch_exports_it():
    m = Model(x=(2, 8, "h", 6))
    y = m.conv("x", 8, 8)
    is_one = m.Equal(m.Gather(m.Shape(y), 2), 1)
    z = either(m, is_one, lambda: m.Squeeze(y, [2]), lambda: m.Identity(y))
    session = agree(finished(m, m.Relu(z)), (2, 8, 5, 6), (2, 8, 1, 6), (2, 8, 2, 6), fallback=False)
    assert summary(session) == (WHOLE, 2)


def test_nested_branches_may_give_shapes_and_read_shapes_from_outside():
    m = Model(x=(1, 8, 4, "w"))
    y = m.conv("x", 8, 8)
    shape = m.Shape(y)
    has_axes = m.Cast(m.Size(shape), to=9)

    def inner():
        return either(m, m.Cast(m.Gather(shape, 3), to=9), lambda: m.Slice(shape, [3], [4]), lambda: m.Identity([1]))

    width = either(m, has_axes, inner, lambda: m.Identity([2]))
    proto = finished(m, m.Reshape(y, m.Concat([32], width, axis=0)))
    assert summary(agree(proto, (1, 8, 4, 12), (1, 8, 4, 7), fallback=False)) == (WHOLE, 1)


@pytest.mark.parametrize("fallback", [False, True])
def test_a_setting_chooses_the_branch(fallback):
    m = Model(x=IMAGE)
    condition = m.Equal(with_input(m, "rate", 7), 16000)
    proto = finished(m, either(m, condition, lambda: m.conv("x", 32, 32), lambda: m.conv("x", 32, 16, strides=[2, 2])))
    session = Session(proto, threads=2, fallback=fallback)
    for rate in (16000, 8000, 16000):
        check(session, proto, {"x": normal(*IMAGE), "rate": np.array(rate)})
    assert summary(session)[1] == 2


def test_each_if_on_the_data_adds_two_networks_and_not_a_factor_of_two():
    m = Model(x=(1, 32, "h", 64))
    y, tests = "x", []
    for number in range(4):
        tests.append(is_positive(m, m.Gather("x", number, axis=1)))
        y = either(m, tests[-1], lambda y=y: m.Relu(m.conv(y, 32, 32)), lambda y=y: m.Tanh(m.conv(y, 32, 32)))
    proto = finished(m, y)
    session = Session(proto, threads=2)
    for signs in range(16):
        x = normal(1, 32, 50 + signs, 64)
        x[0, :4] += np.array([1 if signs >> bit & 1 else -1 for bit in range(4)])[:, None, None]
        check(session, proto, {"x": x})
    assert summary(session) == ("0 networks and 1 piece on ONNX Runtime, and 4 Ifs with networks within", 8)


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_branch_has_cuts_and_ifs_of_its_own(is_constant):
    m = Model(x=IMAGE)
    y = m.conv("x", 32, 32)

    def long():
        z = m.conv(m.CumSum(m.conv(y, 32, 32), 1), 32, 32)
        z = either(m, is_positive(m, "x"), lambda: m.conv(z, 32, 32), lambda: m.Identity(z))
        return z, m.Identity(y)

    condition = np.array(True) if is_constant else with_input(m, "flag", 9)
    first, second = either(m, condition, long, lambda: (m.Neg(y), m.Abs("x")), outputs=2)
    proto = finished(m, m.conv(first, 32, 32), second)
    session = Session(proto, threads=2, algorithm="direct")
    for flag, shift in [(True, 1), (False, 1), (True, -1)]:
        check(session, proto, {"x": normal(*IMAGE) + shift} | ({} if is_constant else {"flag": np.array(flag)}), 1e-3)
    assert summary(session)[1] == 7


def test_a_branch_that_suits_only_other_sizes_is_compiled_when_it_is_taken():
    m = Model(x=(1, 32, "h", 64))
    flag = with_input(m, "flag", 9)

    def branch(height):
        return lambda: m.conv(m.Reshape("x", [1, 32, height, 64]), 32, 32)

    proto = finished(m, either(m, flag, branch(64), branch(80)))
    session = Session(proto, threads=2)
    for height in (64, 80, 64):
        check(session, proto, {"x": normal(1, 32, height, 64), "flag": np.array(height == 64)})
    assert summary(session)[1] == 2
    with pytest.raises(BindError):
        session.run(None, {"x": normal(1, 32, 80, 64), "flag": np.array(True)})


def test_branches_in_float16():
    m = Model()
    x, weights = with_input(m, "x", 10, IMAGE), (normal(32, 32, 3, 3) / 17).astype("e")
    y = either(m, with_input(m, "flag", 9), lambda: m.Relu(m.Conv(x, weights)), lambda: m.Conv(x, -weights))
    proto = finished(m, y)
    for fallback in (False, True):
        session = Session(proto, threads=2, fallback=fallback)
        for flag in (False, True):
            check(session, proto, {"x": normal(*IMAGE).astype("e"), "flag": np.array(flag)}, 1e-2)


def test_without_a_fallback_a_computed_condition_selects_between_both_branches():
    m = Model(x=(1, 8, 5, 5))
    condition = m.Greater(m.ReduceMean("x"), 0.0)
    proto = finished(m, either(m, condition, lambda: m.Sqrt(m.Abs(m.conv("x", 8, 8))), lambda: m.Log(m.Neg("x"))))
    session = Session(proto, fallback=False)
    for shift in (9, -9):
        check(session, proto, {"x": normal(1, 8, 5, 5) + shift}, 1e-3)


def test_a_refusal_names_the_node_within_the_branch():
    m = Model(x=(1, 8, 5, 5))
    proto = finished(m, either(m, np.array(True), lambda: m.CumSum(m.conv("x", 8, 8), 1), lambda: m.Neg("x")))
    with pytest.raises(UnsupportedError, match="in a branch, CumSum"):
        Session(proto, fallback=False)


@pytest.mark.parametrize("fallback", [False, True])
def test_given_sizes_are_compiled_on_every_side_of_the_conditions(fallback):
    m = Model(x=("n", 8, "h", 4))
    y = m.conv("x", 8, 8)
    z = either(m, m.Greater(m.Gather(m.Shape(y), 2), 16), lambda: m.Relu(y), lambda: m.Neg(y))
    z = either(m, m.Equal(m.Gather(m.Shape(y), 0), 1), lambda: m.Abs(z), lambda: m.Tanh(z))
    shapes = [(n, 8, h, 4) for n in (1, 2, 4) for h in (8, 16, 17, 32)]
    session = agree(finished(m, z), *shapes, fallback=fallback, sizes={"n": (1, 4), "h": (8, 32)})
    assert summary(session) == (WHOLE, 4) and "took the latest" not in session.explain()


def test_arithmetic_in_float16_follows_an_if():
    m = Model()
    y = m.Conv(with_input(m, "x", 10, (1, 4, 5, 5)), normal(4, 4, 1, 1).astype("e"))
    proto = finished(m, m.Relu(either(m, np.array(True), lambda: m.Neg(y), lambda: m.Abs(y))))
    proto = onnx.shape_inference.infer_shapes(proto)
    check(Session(proto, fallback=False), proto, {"x": normal(1, 4, 5, 5).astype("e")}, 1e-2)


@pytest.mark.parametrize("fallback", [False, True])
def test_a_boolean_scalar_keeps_its_rank(fallback):
    m = Model(x=IMAGE)
    flag, y = with_input(m, "flag", 9), m.conv("x", 32, 32)
    number = m.Cast(m.Not(flag), to=1)
    proto = finished(m, m.Where(flag, y, m.Mul(y, number)), number, m.Unsqueeze(flag, [0]))
    session = Session(proto, fallback=fallback)
    for holds in (False, True):
        check(session, proto, {"x": normal(*IMAGE), "flag": np.array(holds)})
