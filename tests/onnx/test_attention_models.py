"""Attention as ONNX models write it becomes one layer, and other products stay in the network too."""

import numpy as np
import pytest
from onnx_models import Model, agree, normal, steps, summary

WHOLE = "1 network and 0 pieces on ONNX Runtime"


def tokens(m):
    """(batch, length, 32)"""
    return m.Transpose(m.Conv("x", normal(32, 16, 3) / 7, pads=[1, 1]), perm=[0, 2, 1])


def heads(m, x, order=(0, 2, 1, 3), seed=0):
    projected = m.MatMul(x, np.random.default_rng(seed).normal(size=(32, 32)) / 6)
    return m.Transpose(m.Reshape(projected, [0, 0, 2, 16]), perm=order)


def joined(m, mixed):
    return m.MatMul(m.Reshape(m.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 32]), normal(32, 32) / 6)


def kinds(session):
    return [each.split()[0] for each in steps(session)]


SCORES = {
    "divided": lambda m, q, k: m.Div(m.MatMul(q, k), 4.0),
    "both scaled": lambda m, q, k: m.MatMul(m.Mul(q, 0.5), m.Mul(-0.5, k)),
    "with a bias for each head": lambda m, q, k: m.Add(normal(2, 1, 1), m.Mul(m.MatMul(q, k), 0.25)),
}


@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("shape", [(2, 16, 50), ("n", 16, "t")], ids=str)
def test_spelt_out_attention_is_one_layer_with_no_copy_of_the_heads(scores, shape):
    m = Model(x=shape)
    x = tokens(m)
    weights = m.Softmax(SCORES[scores](m, heads(m, x), heads(m, x, (0, 2, 3, 1), 1)), axis=-1)
    proto = m.proto(joined(m, m.MatMul(weights, heads(m, x, seed=2))))
    session = agree(proto, (2, 16, 50), *[(1, 16, 211)] * (shape[0] == "n"))
    assert summary(session) == (WHOLE, 1)
    assert [kind for kind in kinds(session) if kind != "conv"] in (["attention", "permute"], ["masked", "permute"])


@pytest.mark.parametrize("shape", [(2, 16, 50), ("n", 16, "t")], ids=str)
@pytest.mark.parametrize("what", ["softmax of columns", "scaled mask", "weights are read"])
def test_what_only_resembles_attention_is_computed_as_written(shape, what):
    m = Model(x=shape)
    x = tokens(m)
    scores = m.MatMul(heads(m, x), heads(m, x, (0, 2, 3, 1), 1))
    scores = m.Mul(m.Add(scores, m.ReduceMax(scores, [2])), 0.1) if what == "scaled mask" else scores
    weights = m.Softmax(scores, axis=2 if what == "softmax of columns" else 3)
    outputs = [joined(m, m.MatMul(weights, heads(m, x, seed=2))), *[weights] * (what == "weights are read")]
    assert summary(agree(m.proto(*outputs), (2, 16, 50)))[0] == WHOLE


@pytest.mark.parametrize("mask", [None, normal(50, 50), normal(2, 1, 50, 50) > -1], ids=["none", "bias", "truth"])
@pytest.mark.parametrize("is_joined", [False, True])
def test_the_attention_operator(mask, is_joined):
    m, given = Model(opset=23, x=(2, 16, 50)), [] if mask is None else [mask]
    x = tokens(m)
    if is_joined:
        half = m.MatMul(x, normal(32, 16) / 6)
        y = m.Attention(x, half, half, *given, q_num_heads=4, kv_num_heads=2, is_causal=int(mask is None))
    else:
        y = m.Attention(*(heads(m, x, seed=seed) for seed in range(3)), *given, scale=0.1)
    assert summary(agree(m.proto(y), (2, 16, 50)))[0] == WHOLE


def test_attention_by_einsum_from_one_projection():
    m = Model(x=(2, 16, 50))
    all_three = m.Transpose(m.Reshape(m.MatMul(tokens(m), normal(32, 96) / 6), [2, 50, 3, 2, 16]), perm=[2, 0, 3, 1, 4])
    q, k, v = (m.Gather(all_three, number) for number in range(3))
    weights = m.Softmax(m.Einsum(q, k, equation="bhlk,bhtk->bhlt"), axis=-1)
    session = agree(m.proto(joined(m, m.Einsum(weights, v, equation="bhlt,bhtv->bhlv"))), (2, 16, 50))
    assert kinds(session) == ["conv", "conv", "attention", "conv", "permute"]


@pytest.mark.parametrize(
    "other",
    [
        lambda m, x: m.MatMul(m.Transpose(x, perm=[0, 2, 1]), x),
        lambda m, x: m.MatMul(x, m.ReduceMin(m.MatMul(m.Transpose(x, perm=[0, 2, 1]), x), [0], keepdims=0)),
        lambda m, x: m.MatMul(m.ReduceL2(x, [0, 2], keepdims=0), x),
        lambda m, x: m.Einsum(x, x, equation="ntc,ntd->dnc"),
    ],
)
def test_other_products_of_activations(other):
    m = Model(x=("n", 16, "t"))
    assert summary(agree(m.proto(m.Mul(other(m, tokens(m)), 0.001)), (2, 16, 50), (3, 16, 77)))[0] == WHOLE


def test_a_mask_as_pytorch_exports_it():
    m = Model(x=(2, 16, 50))
    x = tokens(m)
    of_ones = m.CumSum(m.Resize(np.ones((2, 1, 1, 7)), "", "", [2, 1, 1, 50]), 3)  # which all folds away
    is_seen = m.And(m.Less(of_ones, 40.0), m.Unsqueeze(m.Greater(m.ReduceMax(x, [2]), 2.0), [1]))
    scores = m.Add(m.MatMul(heads(m, x), heads(m, x, (0, 2, 3, 1), 1)), m.Where(is_seen, 0.0, -np.inf))
    weights = m.Softmax(scores, axis=-1)
    proto = m.proto(joined(m, m.MatMul(m.Where(m.IsNaN(weights), 0.0, weights), heads(m, x, seed=2))))
    session = agree(proto, (2, 16, 50), fallback=False)
    assert "masked" in kinds(session) and not {"softmax", "product"} & set(kinds(session))


@pytest.mark.parametrize("rows, wanted", [(4, "0 networks and 1 piece"), (2000, "1 network and 0 pieces")])
def test_a_model_of_products_alone_runs_whole_if_it_is_large_enough(rows, wanted):
    m = Model(x=(rows, 256))
    session = agree(m.proto(m.Relu(m.MatMul("x", m.random.normal(size=(256, 256)) / 16))), (rows, 256))
    assert summary(session)[0].startswith(wanted)
