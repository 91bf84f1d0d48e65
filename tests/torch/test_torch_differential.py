"""Seeded random calls, right and wrong, against eager PyTorch: values, strides and the types of exceptions.

CONVPLAN_TRUST=long runs 30 times as many.
"""

import copy
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from effort import either
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch_fixtures import fresh_torch  # noqa: F401

import convplan.torch as ours
from convplan.memory.strides import memory_order, runs_along_channels

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Initializing zero-element")

FACTOR = either(1, 45)
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10, torch.bfloat16: 4e-2, torch.float16: 5e-3}


@dataclass
class Case:
    name: str  # of the module's class
    keywords: dict
    module: nn.Module
    x: torch.Tensor

    def __repr__(self):
        weight = self.module.weight
        return f"{self.name}({self.keywords}), weight strides {weight.stride()}, x {self.x.shape} {self.x.stride()}"


def scattered(chance, tensor):
    """The same values with other strides."""
    axes = list(range(tensor.dim()))
    form = chance.choice(["same", "same", "channels_last", "channels_last", "to", "permuted", "sliced"])
    if form == "same" or tensor.dim() < 3:
        return tensor
    if form == "to" and tensor.dim() > 3:
        return tensor.to(memory_format=torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d)
    order = chance.sample(axes, len(axes)) if form == "permuted" else [0, *axes[2:], 1]
    step = 2 if form == "sliced" else 1
    shape = [*tensor.shape[:-1], step * tensor.shape[-1]]
    return torch.empty_permuted(shape, order, dtype=tensor.dtype)[..., ::step].copy_(tensor)


def draw(seed):
    """Many sizes are 1, where strides are ambiguous. Some layers do not fit their input."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    rank, transposed, groups = chance.choice([1, 2, 2, 3]), chance.random() < 0.3, chance.choice([1, 1, 2])

    def per_axis(*choices):
        return tuple(chance.choice(choices) for _ in range(rank))

    keywords = {
        "in_channels": groups * chance.choice([1, 2, 3]),
        "out_channels": groups * chance.choice([1, 2, 3]),
        "kernel_size": per_axis(1) if chance.random() < 0.3 else per_axis(1, 2, 3, 4),
        "stride": per_axis(1, 1, 1, 2),
        "padding": per_axis(0) if chance.random() < 0.3 else per_axis(0, 1, 1, 2),
        "dilation": per_axis(1, 1, 1, 1, 2),
        "groups": groups,
        "bias": chance.random() < 0.5,
        "dtype": chance.choice([torch.float32, torch.float32, *TOLERANCES]),
    }
    if transposed:
        keywords["output_padding"] = per_axis(0, 0, 0, 0, 1)
    else:
        keywords["padding_mode"] = chance.choice(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"])
        if chance.random() < 0.2:
            keywords |= {"padding": chance.choice(["same", "same", "valid"]), "stride": 1}
    name = f"ConvTranspose{rank}d" if transposed else f"Conv{rank}d"
    module = getattr(nn, name)(**keywords)
    module.weight = nn.Parameter(scattered(chance, module.weight.detach()))
    batch = chance.choice([(), (0,), (1,), (1,), (1,), (1,), (2,), (2,), (2,), (16,)])
    sizes = per_axis(1) if chance.random() < 0.15 else per_axis(1, 3, 4, 5, 6)
    x = torch.randn(*batch, keywords["in_channels"], *sizes).to(keywords["dtype"])
    return Case(name, keywords, module, scattered(chance, x))


def outcome(function, *tensors, backward=True, inputs=()):
    """The result and the gradients of `tensors` and `inputs`, or the exception."""
    tensors = [each.detach().requires_grad_(backward) for each in tensors]
    try:
        with torch.set_grad_enabled(backward):
            y = function(*tensors)
    except Exception as error:
        return error
    if not backward:
        return [y]
    dy = torch.arange(y.numel()).cos().reshape(y.shape).to(y.dtype)
    try:
        return [y, *torch.autograd.grad(y, [*tensors, *inputs], dy)]
    except RuntimeError as error:
        if "grad_weight" in str(error) and "be contiguous" in str(error):  # PyTorch fails on some odd strides
            return [y]
        raise


def module_outcome(module, x, backward=True):
    return outcome(module, x, backward=backward, inputs=list(module.parameters()))


def telling_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def check_strides(found, wanted, case):
    assert [each.shape for each in found] == [each.shape for each in wanted], case
    assert found[0].stride() == wanted[0].stride(), case
    if (case.name, case.x.dim()) == ("Conv3d", 4) and case.keywords["padding_mode"] in ("reflect", "replicate"):
        return  # the backward of PyTorch's padding takes an unbatched volume for a batch of images
    for got, expected in zip(found[1:], wanted[1:], strict=True):
        assert telling_strides(got) == telling_strides(expected), case
        if case.keywords["padding"] != "same":  # PyTorch's gradient may then be cut from a larger one
            assert got.stride() == expected.stride(), case


def check_values(found, wanted, case):
    for got, expected in zip(found, wanted, strict=True):
        tolerance = TOLERANCES[expected.dtype]
        scale = math.ceil(expected.detach().abs().max()) if expected.numel() else 0
        assert_close(got, expected, rtol=tolerance, atol=tolerance * scale, msg=lambda text: f"{case}: {text}")


def both_succeed(found, wanted, case):
    if isinstance(wanted, Exception):
        assert isinstance(found, type(wanted)), (case, wanted)
        return False
    assert not isinstance(found, Exception), case
    del found[len(wanted) :]  # gradients that PyTorch failed to give
    return True


def check(found, wanted, case):
    if both_succeed(found, wanted, case):
        check_strides(found, wanted, case)
        check_values(found, wanted, case)


def allow_onednn(monkeypatch, case, wanted=True):
    """Never for a strided axis with one tap: on some of those PyTorch 2.13 alone crashes, or corrupts the heap."""
    may_crash = any(
        taps == 1 < stride for taps, stride in zip(case.module.kernel_size, case.module.stride, strict=True)
    )
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", wanted and not may_crash)


@pytest.mark.parametrize("seed", range(40 * FACTOR))
def test_functions_modules_and_convert(seed, monkeypatch):
    case = draw(seed)
    allow_onednn(monkeypatch, case)
    wanted = module_outcome(case.module, case.x)
    converted = ours.convert(copy.deepcopy(case.module))
    converted.weight = case.module.weight  # a copy may have other strides
    check(module_outcome(converted, case.x), wanted, case)
    made = getattr(ours, case.name)(**case.keywords)
    made.weight, made.bias = case.module.weight, case.module.bias
    check(module_outcome(made, case.x, backward=False), module_outcome(case.module, case.x, backward=False), case)

    name = case.name.lower().replace("transpose", "_transpose")
    names = ("stride", "padding", "dilation", "groups", "output_padding")
    keywords = {key: value for key, value in case.keywords.items() if key in names}
    if case.keywords.get("padding_mode", "zeros") == "zeros":
        found = outcome(lambda *a: getattr(ours, name)(*a, **keywords), case.x, *case.module.parameters())
        check(found, wanted, case)


# Seed 51,131 has a group of one pixel, which alone looks channels-last.
@pytest.mark.parametrize("first", sorted({*range(0, either(800, 1600 * FACTOR), 200), 41_000}))
def test_strides_and_exceptions_of_many_more(first, monkeypatch):
    """Without kernels, which take all the time."""

    def empty_result(call, arrays):
        return call.library.empty(*call._forms[call.result], arrays[min(arrays)])

    monkeypatch.setattr("convplan.oneshot.checked_call.CheckedCall.run", empty_result)
    for seed in range(10_000 + first, 10_200 + first):
        case = draw(seed)
        allow_onednn(monkeypatch, case, wanted=seed % 5 > 0)
        wanted = module_outcome(case.module, case.x)
        found = module_outcome(ours.convert(case.module), case.x)
        if both_succeed(found, wanted, case):
            check_strides(found, wanted, case)


def test_fake_operators_have_the_strides_of_eager_pytorch(monkeypatch):
    for seed in range(150 * FACTOR):
        case = draw(seed)
        allow_onednn(monkeypatch, case)
        module, x, w = case.module, case.x, case.module.weight.detach()
        wanted = module_outcome(module, x, backward=False)
        if isinstance(wanted, Exception) or x.dim() < w.dim() or not wanted[0].numel():
            continue
        reversed_pads = module._reversed_padding_repeated_twice
        padding = np.reshape(reversed_pads, (-1, 2))[::-1].ravel().tolist()
        geometry = module.dilation, module.groups, module.transposed, module.output_padding, module.padding_mode
        with FakeTensorMode() as mode:
            y = torch.ops.convplan.conv(
                mode.from_tensor(x), mode.from_tensor(w), None, module.stride, padding, *geometry
            )
        assert (y.shape, y.stride()) == (wanted[0].shape, wanted[0].stride()), case


def in_its_own_format(x):
    last = x.dim() > 2 and runs_along_channels(x.shape, x.stride())
    return torch.empty_permuted(x.shape, memory_order(x.dim(), last))


# 1123 pads before its convolution, 1255 has no batch axis, and 1457 has an empty result.
@pytest.mark.parametrize("seed", sorted({*range(1000, 1000 + 16 * FACTOR), 1123, 1255, 1457}))
def test_the_back_end(seed, monkeypatch):
    case, chance = draw(seed), random.Random(-seed)
    allow_onednn(monkeypatch, case)
    backward, activation = chance.random() < 0.4, chance.choice([nn.Identity(), nn.Tanh()])
    model = nn.Sequential(case.module, activation)
    wanted = module_outcome(model, case.x, backward)
    if chance.random() < 0.4:
        ours.convert(model)
    options = {"freeze": chance.random() < 0.5}
    fast = torch.compile(model, backend="convplan", dynamic=chance.random() < 0.3, options=options)
    for _ in range(3):  # dynamic sizes are prepared on the third call
        found = module_outcome(fast, case.x, backward)
        if isinstance(wanted, Exception):
            assert isinstance(found, RuntimeError | type(wanted)), case  # the compiler wraps what it meets
            return
        assert both_succeed(found, wanted, case)
        check_values(found, wanted, case)
        allowed = [[telling_strides(each)] for each in wanted]
        is_read_directly = case.x.dim() == case.module.weight.dim() and case.module.padding_mode == "zeros"
        if len(wanted) > 1 and not is_read_directly:  # then its gradient may have its own format
            allowed[1].append(telling_strides(in_its_own_format(case.x)))
        assert all(telling_strides(each) in strides for each, strides in zip(found, allowed, strict=True)), case


X, W = torch.arange(100.0).reshape(1, 4, 5, 5).cos(), torch.arange(144.0).reshape(4, 4, 3, 3).sin()
HUGE = 70_000
ODD_NUMBERS = [0, -1, 1.0, True, None, "same", "1", (), (1,), [1, 1, 1], (1, 1.0), ((1, 1), (1, 1)), HUGE]
ODD_NUMBERS += [np.int32(1), (np.int64(1), 1), np.array([1, 1]), torch.tensor(1), torch.Size([1, 1])]
ODD_TENSORS = {
    "input": [None, X.numpy(), X[0, 0], X[None], X[:0], X[:, :0], X[:, :, :0], X.long(), X.double(), X.to_sparse()],
    "weight": [None, W[0], W[:0], W[:, :0], W[:, :, :0], W[:, :3], W.half(), W.cfloat(), W.to_sparse()],
    "bias": [1.0, [0.0] * 4, X[0, 0, 0], X[0, :, 0, 0], X[0, :, :1, 0], X[0, 0, 0, 0], X[0, :, 0, 0].double()],
}


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_odd_arguments(name):
    odd = ODD_TENSORS | dict.fromkeys(["stride", "padding", "dilation", "groups", "output_padding"], ODD_NUMBERS)
    for argument, values in odd.items():
        for value in values:
            if value is HUGE and (name, argument) != ("conv2d", "stride"):
                continue  # the result would be huge
            keywords, case = {"input": X, "weight": W, argument: value}, f"{argument}={value!r}"
            wanted = outcome(lambda given=keywords: getattr(F, name)(**given), backward=False)
            found = outcome(lambda given=keywords: getattr(ours, name)(**given), backward=False)
            if both_succeed(found, wanted, case) and not wanted[0].is_meta:
                assert_close(found, wanted, check_stride=True, rtol=1e-4, atol=1e-4, msg=case)
