import concurrent.futures
import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch_fixtures import fresh_torch  # noqa: F401

import convplan.torch
from convplan.torch import steps


@pytest.fixture
def layers(monkeypatch):
    """The layers that the back end prepares."""
    made, create = [], steps.create_layer
    monkeypatch.setattr(steps, "create_layer", lambda *a, **k: (made.append(create(*a, **k)), made[-1])[1])
    return made


def norm(channels, **keywords):
    module = nn.BatchNorm2d(channels, **keywords)
    for tensor in (module.running_mean, module.running_var, *module.parameters()):
        tensor.data.uniform_(0.5, 1.5)
    return module


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(channels, 5, 1), norm(5), nn.ReLU(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(5, channels, 3, padding=1, bias=False), norm(channels, affine=False))

    def forward(self, x):
        y = self.second(self.first(x))
        y += x
        return F.relu(y)


def network():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.MaxPool2d(2), Block(16), Block(16), Block(16)).eval()


def compiled(model, **keywords):
    return torch.compile(model, backend="convplan", fullgraph=True, **keywords)


def agree(fast, model, *inputs, tolerance=1e-4):
    with torch.no_grad():
        found = fast(*inputs)
        assert_close(found, model(*inputs), rtol=tolerance, atol=tolerance, check_stride=True)
    return found


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_inference_is_fused_and_stays_in_our_layouts(memory_format, layers):
    model, x = network().to(memory_format=memory_format), torch.randn(2, 3, 12, 14).to(memory_format=memory_format)
    fast = compiled(model)
    first = agree(fast, model, x)
    kept = first.clone()
    with torch.profiler.profile() as profile, torch.no_grad():
        fast(x)
    assert not [
        each.key for each in profile.key_averages() if any(w in each.key for w in ("conv", "norm", "relu", "add"))
    ]
    agree(fast, model, torch.randn_like(x))
    assert torch.equal(first, kept)
    assert [layer.descriptor.post_ops for layer in layers] == [(), *[(("relu",),), (("add",), ("relu",))] * 3]
    assert [str(layer.layout("output")).endswith("c") for layer in layers] == [False, *[True] * 5, False]
    assert len({layer.bound("output").data.ctypes.data for layer in layers[1:-1]}) == 2


def test_filters_are_prepared_once_and_again_when_they_change(monkeypatch):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), norm(8)).eval(), torch.randn(1, 3, 6, 6)
    fast, (conv, batch_norm) = compiled(model), model
    agree(fast, model, x)
    with monkeypatch.context() as patch:
        patch.delattr(convplan.Tensor, "copy_from")
        agree(fast, model, x)
    for change in (
        lambda: conv.weight[3, 1, 2, 0].fill_(7),
        lambda: conv.weight.data.mul_(2),
        lambda: setattr(conv.weight, "data", torch.randn(8, 3, 3, 3)),
        lambda: setattr(conv, "weight", nn.Parameter(torch.randn(8, 3, 3, 3))),
        lambda: batch_norm.running_var.data[5].fill_(9),
        lambda: conv.load_state_dict(nn.Conv2d(3, 8, 3).state_dict()),
    ):
        with torch.no_grad():
            change()
        agree(fast, model, x)


def test_a_filter_made_in_inference_mode_is_never_stale():
    with torch.inference_mode():
        model, x = nn.Conv2d(16, 16, 3), torch.randn(1, 16, 6, 6)
        fast = compiled(model)
        for place in range(1, 4):
            model.weight.view(-1)[place] = 50
            torch.testing.assert_close(fast(x), model(x), atol=1e-2, rtol=1e-3)


class Awkward(nn.Module):
    """Results that several nodes read, and neighbours that must not be fused."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv1d(4, 4, 3, padding=1), nn.ConvTranspose1d(4, 4, 3, padding=1)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 1))
        self.reflecting = convplan.torch.Conv1d(4, 4, 3, padding=1, padding_mode="reflect")
        self.register_buffer("gain", torch.rand(4, 1))

    def forward(self, x):
        shared = self.a(x)
        itself = self.a(shared) + shared
        doubled = (y := self.b(itself)) + y
        gated = torch.tanh(self.a(doubled)) * torch.sigmoid(self.b(doubled))
        affine = F.gelu(self.normed(gated) * self.gain + self.gain, approximate="tanh") + self.gain
        weighted = torch.add(self.reflecting(affine), x, alpha=2)
        as_filter = F.conv1d(x, F.relu6(self.a(x)))
        turned = F.leaky_relu(self.a(x.mT.contiguous().mT), 0.2) + x
        return weighted, as_filter, turned, F.elu(self.b(x)) + x[:1], self.a(x) + x.double(), self.b(x[..., ::2]) * 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_awkward_graphs(dynamic):
    model = Awkward().eval()
    fast = compiled(model, dynamic=dynamic)
    for _ in range(4):
        agree(fast, model, torch.randn(2, 4, 9))


def test_changing_sizes_are_prepared_only_when_they_recur(layers):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.Conv1d(4, 4, 3, stride=2)).eval()
    fast = compiled(model, dynamic=True)
    for length in range(20, 30):
        agree(fast, model, torch.randn(3, 2, length))
    assert not layers
    for _ in range(4):
        agree(fast, model, torch.randn(5, 2, 40))
    assert [layer.descriptor.input_shape for layer in layers] == [(5, 2, 40), (5, 4, 38)]


def test_models_of_one_class_keep_their_own_layers_until_they_die(layers):
    models, x = [Block(4).eval(), Block(4).eval()], torch.randn(1, 4, 5, 5)
    for index in (0, 1, 0, 1):
        agree(compiled(models[index]), models[index], x)
    alive = [weakref.ref(layer) for layer in layers]
    layers.clear()
    del models[1]
    gc.collect()
    assert [each() is not None for each in alive] == [True, True, False, False]


def test_autocast_inference_mode_and_an_empty_batch(layers):
    model, x = Block(4).eval(), torch.randn(1, 4, 5, 5).bfloat16()
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        agree(compiled(model), model, x, tolerance=0.05)
    assert all(layer.bound("filter").dtype == "bfloat16" for layer in layers) and len(layers) == 2
    with torch.no_grad():
        assert compiled(model)(torch.ones(0, 4, 5, 5)).shape == (0, 4, 5, 5)


def test_threads_may_share_a_compiled_model():
    model, inputs = Block(4).eval(), torch.randn(40, 1, 4, 9, 9).unbind()
    fast = compiled(model)
    agree(fast, model, inputs[0])
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(lambda x: agree(fast, model, x), inputs))) == 40


def test_training_graphs_run_all_three_passes_on_convplan():
    model, x = Block(4), torch.randn(2, 4, 5, 5, requires_grad=True)
    twin = copy.deepcopy(model)
    fast = compiled(model)
    fast(x), twin(x)
    with torch.profiler.profile() as profile:
        found = torch.autograd.grad(fast(x).square().sum(), [x, *model.parameters()])
    names = {each.key for each in profile.key_averages() if "conv" in each.key}
    assert names == {"convplan::conv", "convplan::conv_grad_input", "convplan::conv_grad_weight"}
    assert_close(found, torch.autograd.grad(twin(x).square().sum(), [x, *twin.parameters()]), rtol=1e-3, atol=1e-3)
    assert_close(model.state_dict(), twin.state_dict())
