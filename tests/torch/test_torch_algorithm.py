"""`algorithm`, and the layers that "auto" must keep exact. Sizes are those at which Winograd would be chosen."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch_fixtures import fresh_torch  # noqa: F401

import convplan
import convplan.torch as ours
from convplan.execution.compiled_layer import compile_layer
from convplan.network.compiling import compiler as networks
from convplan.oneshot import cache
from convplan.planning.layer_planner import planner_for


def compiled(model, **keywords):
    return torch.compile(model, backend="convplan", fullgraph=True, **keywords)


WAYS = {
    "convert": ours.convert,
    "compile": compiled,
    "frozen": lambda model: compiled(model, options={"freeze": True}),
    "dynamic": lambda model: compiled(model, dynamic=True),
}


@pytest.fixture
def asked(monkeypatch):
    """The pass and the algorithm of each layer that is made."""

    def create_layer(desc, **keywords):
        found.append((keywords["passes"], keywords["algorithm"]))
        return compile_layer(desc, **keywords)

    def plan_step(desc, target, pass_name, threads, algorithm, *options):
        if isinstance(desc, convplan.ConvDescriptor):
            found.append((pass_name, algorithm))
        return planner_for(desc, target, pass_name, threads, algorithm, *options)

    found = []
    cache.layers_slot.cache_clear()
    monkeypatch.setattr(cache, "compile_layer", create_layer)
    monkeypatch.setattr(networks, "planner_for", plan_step)
    return found


@pytest.mark.parametrize(
    "name", ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]
)
def test_modules_and_functions_take_an_algorithm(name, asked):
    module, x = getattr(ours, name)(2, 2, 2, algorithm="local"), torch.randn(1, 2, *[3] * int(name[-2]))
    function = getattr(ours, name.lower().replace("transpose", "_transpose"))
    assert_close(function(x, module.weight, module.bias, algorithm="direct"), module(x))
    assert asked == [("fwd", "direct"), ("fwd", "local")]
    for mistake in (lambda: function(x, module.weight, algorithm=None), lambda: type(module)(2, 2, 2, algorithm="fft")):
        with pytest.raises(convplan.DescriptorError, match="use one of auto, local, direct"):
            mistake()


@pytest.mark.parametrize("training", [False, True])
def test_the_back_ends_algorithm_yields_only_to_a_modules_own(training, asked):
    layers = nn.Conv2d(2, 3, 3), ours.Conv2d(3, 4, 3), ours.Conv2d(4, 5, 3, algorithm="local")
    fast, x = compiled(nn.Sequential(*layers), options={"algorithm": "direct"}), torch.randn(1, 2, 8, 8)
    with torch.set_grad_enabled(training):
        y = fast(x)
    assert asked[:3] == [("fwd", "direct"), ("fwd", "direct"), ("fwd", "local")]
    if training:
        y.sum().backward()
        assert sorted(algorithm for _, algorithm in asked[3:]) == ["direct"] * 3 + ["local"] * 2


@pytest.mark.parametrize("way", WAYS)
def test_ordinary_layers_may_use_any_plan(way, asked):
    with torch.no_grad():
        WAYS[way](nn.Conv2d(4, 4, 3, padding=1))(torch.randn(1, 4, 6, 6))
    assert asked == [("fwd", "auto")]


class CausalConv2d(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0, 1, 1)))


def causal_model(name):
    if name == "1-D":
        return nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(64, 64, 3)), torch.randn(1, 64, 512)
    if name == "subclass":
        return CausalConv2d(64, 64, 3), torch.randn(1, 64, 24, 40)
    return nn.Sequential(nn.ReplicationPad2d((2, 0, 1, 1)), nn.Conv2d(64, 64, 3)), torch.randn(1, 64, 24, 40)


@pytest.mark.parametrize(
    ("name", "way"), [*[("1-D", way) for way in WAYS], ("subclass", "convert"), ("2-D", "compile"), ("2-D", "dynamic")]
)
def test_the_future_reaches_neither_results_nor_gradients(name, way):
    model, x = causal_model(name)
    fast = WAYS[way](model)
    with torch.no_grad():
        for now in range(20, 26):
            spoilt = x.clone()
            spoilt[..., now:] = torch.nan
            assert_close(fast(spoilt)[..., :now], ours.revert(copy.deepcopy(model))(x)[..., :now], rtol=1e-4, atol=1e-4)
    x.requires_grad_()
    for now in range(20, 26):
        (gradient,) = torch.autograd.grad(fast(x)[..., now].square().sum(), x)
        assert gradient[..., now].any() and not gradient[..., now + 1 :].any()


@pytest.mark.parametrize("way", WAYS)
def test_a_mask_is_counted_exactly(way):
    count, mask = nn.Conv2d(64, 64, 3, padding=1, bias=False), (torch.rand(1, 64, 28, 28) < 0.5).float()
    nn.init.ones_(count.weight)
    with torch.no_grad():
        wanted = count(mask)
        assert torch.equal(WAYS[way](count)(mask), wanted)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("way", ["convert", "compile", "dynamic"])
def test_a_mask_that_is_set_between_calls_lets_nothing_through(way, training):
    conv, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 28, 28, requires_grad=training)
    fast, other = WAYS[way](nn.Sequential(conv, nn.Conv2d(64, 64, 1))), x.detach().clone()
    other[:, :, 14:] += 100
    with torch.set_grad_enabled(training):
        for _ in range(3):
            before = fast(x)
        weights = conv.weight.detach().clone()
        conv.weight.data[:, :, 2] = 0  # as PixelCNN masks the rows below
        masked = fast(x)
        assert torch.equal(masked[:, :, :14], fast(other.requires_grad_(training))[:, :, :14])
        if training:
            assert not torch.autograd.grad(masked[:, :, :14].square().sum(), x)[0][:, :, 14:].any()
        conv.weight.data.copy_(weights)
        assert torch.equal(fast(x), before)


class Masked(nn.Conv2d):
    def __init__(self):
        super().__init__(64, 64, 3, padding=1)
        self.register_buffer("mask", torch.tensor([[1, 1, 1], [1, 0, 0], [0, 0, 0]]))

    def forward(self, x):
        return self._conv_forward(x, self.weight * self.mask, self.bias)


@pytest.mark.parametrize("way", WAYS)
def test_a_filter_that_is_masked_in_forward_lets_nothing_through(way):
    fast, x = WAYS[way](Masked()), torch.randn(1, 64, 28, 28)
    other = torch.cat([x[:, :, :14], 2 * x[:, :, 14:]], 2)
    with torch.no_grad():
        fast(x)
        assert torch.equal(fast(x)[:, :, :14], fast(other)[:, :, :14])


@pytest.mark.parametrize("way", WAYS)
def test_a_pixel_without_data_spoils_only_its_neighbours(way):
    layers = [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)]
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 32, 40, 40)
    x[0, 3, 17, 20] = torch.nan
    with torch.no_grad():
        wanted = model(x)
        assert wanted[0, 0].isnan().sum() == 25
        assert_close(WAYS[way](model)(x), wanted, equal_nan=True, rtol=1e-4, atol=1e-4)
