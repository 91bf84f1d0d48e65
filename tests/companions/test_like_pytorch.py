"""Where a definition leaves a choice, the result is PyTorch's: ties, NaN, kinks, borders and rounding."""

import dataclasses

import numpy as np
import pytest
import torch
from companion_harness import operands, results
from torch.nn import functional

import convplan
from convplan import ElementwiseDescriptor, NormDescriptor, PoolDescriptor, ResizeDescriptor, SoftmaxDescriptor
from convplan.codegen.maths.postops import POST_OPS


def compare(desc, function, tolerance=2e-5, **data):
    """`function` takes the input, and then whichever of the residual, the scale and the bias the layer has."""
    data = operands(desc) | {role: np.asarray(values, desc.dtype) for role, values in data.items()}
    ours = results(convplan.create_layer(desc), data)
    names = [role for role in ("input", "residual", "scale", "bias") if role in data]
    leaves = [torch.tensor(data[role], requires_grad=True) for role in names]
    output = function(*leaves)
    output.backward(torch.tensor(data["grad_output"]))
    theirs = {"output": output} | {f"grad_{role}": leaf.grad for role, leaf in zip(names, leaves, strict=True)}
    for role, want in theirs.items():
        np.testing.assert_allclose(ours[role], want.detach().numpy(), tolerance, tolerance, err_msg=role)
    return ours


def few_values(shape, *values):
    return np.random.default_rng(0).choice(values, shape)


@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel": 3, "stride": 2, "padding": 1},
        {"kernel": 2, "stride": 2, "padding": 1, "ceil_mode": True},  # which drops a window that starts in padding
        {"kernel": (3, 2), "stride": (2, 3), "ceil_mode": True},
        {"kernel": 3, "stride": 1, "padding": 1, "dilation": 2},
        {"kernel": 1, "stride": 4, "ceil_mode": True},
    ],
    ids=str,
)
def test_pooling_with_ties_nan_and_borders(geometry):
    shape, keywords = (2, 5, 8, 9), dict(geometry)
    kernel = keywords.pop("kernel")
    x = few_values(shape, 0, 0, 0, 1, 1, 1, -np.inf, -np.inf, np.nan)
    compare(PoolDescriptor(shape, **geometry), lambda x: functional.max_pool2d(x, kernel, **keywords), input=x)
    for counts in (False, True) if "dilation" not in geometry else ():
        desc = PoolDescriptor(shape, kind="average", count_padding=counts, **geometry)
        compare(desc, lambda x, c=counts: functional.avg_pool2d(x, kernel, count_include_pad=c, **keywords))


def test_a_window_wholly_in_padding():
    desc = PoolDescriptor((1, 2, 2), 2, stride=1, padding=1, dilation=3)
    ours = results(convplan.create_layer(desc), operands(desc))
    theirs = functional.max_pool1d(torch.ones(1, 2, 2, requires_grad=True), 2, 1, 1, 3)
    assert ours["output"].tolist() == theirs.tolist() == [[[-np.inf], [-np.inf]]]
    assert not ours["grad_input"].any()
    of_bytes = dataclasses.replace(desc, dtype="int8", output_dtype="float32")
    assert results(convplan.create_layer(of_bytes), operands(of_bytes))["output"].tolist() == theirs.tolist()


@pytest.mark.parametrize(
    "size, outputs",
    [(7, 20), (7, 224), (16, 97), (3, 2000), (26, 22), (46, 14), (1, 5), (9, 1), (16000, 44100), (3001, 1003)],
)
@pytest.mark.parametrize("how", [{}, {"kind": "linear"}, {"kind": "linear", "align_corners": True}], ids=str)
def test_resizing_rounds_its_positions_alike(size, outputs, how):
    desc = ResizeDescriptor((1, 3, size), outputs, **how)
    theirs = {"mode": desc.kind, "align_corners": desc.align_corners or None}
    compare(desc, lambda x: functional.interpolate(x, outputs, **theirs))


def test_an_infinity_at_the_border_is_resized_as_one():
    desc = ResizeDescriptor((1, 1, 4), 8, kind="linear")
    compare(desc, lambda x: functional.interpolate(x, 8, mode="linear"), input=[[[0, 1, 2, np.inf]]])


@pytest.mark.parametrize("outputs", [3, 10, 15, 17, 120])
def test_a_nan_reaches_the_same_gradients_of_a_resize(outputs):
    """Each channel has it in another place. It passes through weights of zero too."""
    desc = ResizeDescriptor((1, outputs, 5), outputs, kind="linear")
    gradient = np.where(np.eye(outputs), np.nan, 1)[None]
    compare(desc, lambda x: functional.interpolate(x, outputs, mode="linear"), grad_output=gradient)


@pytest.mark.parametrize("outputs", [5, 10, 21, 49])
def test_bwd_of_a_resize_has_the_very_weights_of_fwd(outputs):
    desc = ResizeDescriptor((1, outputs + 7, 7), outputs, kind="linear")
    ones = np.eye(outputs + 7, dtype="float32")[None]
    found = results(convplan.create_layer(desc), {"input": ones[..., :7], "grad_output": ones[..., 7:]})
    weights = found["output"][0, :7, : outputs * 6 // 7]  # the last outputs read the last input twice
    np.testing.assert_array_equal(found["grad_input"][0, 7:].T[:, : weights.shape[1]], weights)


def test_trilinear():
    desc = ResizeDescriptor((2, 5, 3, 4, 9), (7, 4, 5), kind="linear")
    compare(desc, lambda x: functional.interpolate(x, (7, 4, 5), mode="trilinear"))


THEIR_POST_OPS = {
    "clamp": lambda x: x.clamp(-1, 3),
    "hardtanh": lambda x: functional.hardtanh(x, -1, 3),
    "hardsigmoid": lambda x: functional.hardtanh(x, -3, 3) / 6 + 0.5,  # PyTorch's own slope is a float32 sixth
    "leaky_relu": lambda x: functional.leaky_relu(x, 0.125),
    "elu": lambda x: functional.elu(x, 0.125),
    "gelu_coarse": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "max": torch.maximum,
    "prelu": torch.ops.aten._prelu_kernel,
    "min": torch.minimum,
    "plus": lambda x: x + 0.125,
    "times": lambda x: x * 0.125,
    "divided_by": lambda x: x / 0.125,
    # Each is written so that autograd reaches both operands, and gives the gradient zero.
    "equal_to": lambda x, y: torch.where(x == y, 1, 0 * x.nan_to_num() * y.nan_to_num()),
    "less_than": lambda x, y: torch.where(x < y, 1, 0 * x.nan_to_num() * y.nan_to_num()),
    "greater_than": lambda x, y: torch.where(x > y, 1, 0 * x.nan_to_num() * y.nan_to_num()),
    "selects": lambda x, y: torch.where(x != 0, y, 0 * x.nan_to_num()),
    "keep": lambda x: x + 0,
    "plus_kept": lambda x: x.tanh() + x,
    "times_kept": lambda x: x.tanh() * x,
}


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-6), ("float64", 1e-13)])
@pytest.mark.parametrize("name", POST_OPS)
def test_every_post_op_and_its_gradient(name, dtype, tolerance):
    # With every kink. NaN is first, because PyTorch's loop over the last few elements differs on its gradient.
    x = [np.nan, *np.linspace(-12, 12, 97), -80, 80, 1e-20]
    numbers = (-1, 3) if POST_OPS[name].is_clamp else (0.125,) * len(POST_OPS[name].parameters)
    before = ["keep", "tanh"] if POST_OPS[name].uses_kept else []
    desc = ElementwiseDescriptor((1, 3, len(x)), [*before, (name, *numbers)], dtype=dtype)
    residual = {"residual": [[x, x[::-1], [2] * len(x)]]} if POST_OPS[name].uses_residual else {}
    theirs = THEIR_POST_OPS.get(name) or getattr(torch, name, None) or getattr(functional, name)
    compare(desc, theirs, tolerance, input=[[x] * 3], **residual)


def over_last_axis(function):
    return lambda x, scale, bias: function(x.movedim(1, -1), scale, bias).movedim(-1, 1)


@pytest.mark.parametrize(
    "keywords, function",
    [
        ({}, lambda x, scale, bias: functional.batch_norm(x, None, None, scale, bias, True)),
        ({"kind": "group", "groups": 4}, lambda x, scale, bias: functional.group_norm(x, 4, scale, bias)),
        ({"kind": "instance"}, lambda x, scale, bias: functional.instance_norm(x, weight=scale, bias=bias)),
        ({"kind": "layer"}, over_last_axis(lambda x, scale, bias: functional.layer_norm(x, [20], scale, bias))),
        ({"kind": "rms"}, over_last_axis(lambda x, scale, bias: functional.rms_norm(x, [20], scale, 1e-5) + bias)),
    ],
    ids=["batch", "group", "instance", "layer", "rms"],
)
def test_norms(keywords, function):
    desc = NormDescriptor((3, 20, 5, 6), post_ops=["add", "relu"], **keywords)
    compare(desc, lambda x, residual, scale, bias: (function(x, scale, bias) + residual).relu())


def test_running_statistics_are_kept_and_then_used():
    shape, mean, variance = (3, 20, 5), torch.zeros(20), torch.ones(20)
    training = NormDescriptor(shape, momentum=0.1)
    before = {"running_mean": mean.numpy().copy(), "running_variance": variance.numpy().copy()}
    ours = compare(training, lambda x, *affine: functional.batch_norm(x, mean, variance, *affine, True), **before)
    after = {role: ours[role] for role in before}
    np.testing.assert_allclose(list(after.values()), [mean, variance], 1e-6)
    inference = NormDescriptor(shape, statistics="running")
    compare(inference, lambda x, *affine: functional.batch_norm(x, mean, variance, *affine), **after)


@pytest.mark.parametrize("log", [False, True])
def test_softmax_of_extremes(log):
    x = np.random.default_rng(0).normal(0, 1, (6, 37))
    x[0] *= 1e4
    x[1, ::2] = x[2] = -np.inf
    x[3, 5], x[4, 36] = np.inf, np.nan
    compare(SoftmaxDescriptor(x.shape, log=log), lambda x: x.log_softmax(1) if log else x.softmax(1), input=x)


@pytest.mark.parametrize("shape, kind", [((1, 4, 1, 1), "batch"), ((1, 4), "batch"), ((3, 4, 1), "instance")])
def test_a_single_value_per_channel_is_refused(shape, kind):
    with pytest.raises(ValueError, match="more than 1"):
        x = torch.ones(shape)
        functional.batch_norm(x, None, None, training=True) if kind == "batch" else functional.instance_norm(x)
    with pytest.raises(convplan.DescriptorError, match="single value per channel"):
        NormDescriptor(shape, kind=kind)
