import concurrent.futures
import copy
import gc
import weakref

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch_fixtures import fresh_torch  # noqa: F401

import convplan.torch
from convplan.execution.compiled_pass import CompiledPass
from convplan.torch import steps


@pytest.fixture
def layers(monkeypatch):
    """The layers that the back end prepares."""
    made, create = [], steps.compile_layer
    monkeypatch.setattr(steps, "compile_layer", lambda *a, **k: (made.append(create(*a, **k)), made[-1])[1])
    return made


@pytest.fixture
def output_addresses(monkeypatch):
    """Where each compiled pass last wrote."""

    def recording(compiled_pass, addresses):
        found[compiled_pass] = addresses["output"]
        run_at(compiled_pass, addresses)

    found, run_at = {}, CompiledPass.run_at
    monkeypatch.setattr(CompiledPass, "run_at", recording)
    return found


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


@pytest.mark.parametrize(("memory_format", "freeze"), [(torch.contiguous_format, True), (torch.channels_last, False)])
def test_inference_is_fused_and_stays_in_our_layouts(output_addresses, memory_format, freeze, layers):
    model, x = network().to(memory_format=memory_format), torch.randn(2, 3, 12, 14).to(memory_format=memory_format)
    fast = compiled(model, options={"freeze": freeze})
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
    assert [str(layer.roles["output"].layout).endswith("c") for layer in layers] == [False, *[True] * 5, False]
    assert len({output_addresses[layer.passes["fwd"]] for layer in layers[1:-1]}) == 2


def fused_step(parameter):
    parameter.grad = torch.zeros_like(parameter)
    parameter.grad[5] = 1
    torch.optim.SGD([parameter], 0.5, fused=True).step()


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_call_sees_the_current_weights(dynamic):
    model, x = nn.Sequential(nn.Conv2d(16, 24, 3), norm(24)).eval(), torch.randn(1, 16, 6, 6)
    fast, (conv, batch_norm) = compiled(model, dynamic=dynamic), model
    agree(fast, model, x)
    for change in (
        lambda: conv.weight[3, 1, 2, 0].fill_(7),
        lambda: conv.weight.data[20, 11, 1, 1].fill_(-3),
        lambda: conv.weight.detach().numpy()[7, 5, 0].fill(2),
        lambda: fused_step(conv.weight),
        lambda: fused_step(conv.bias),
        lambda: setattr(conv.weight, "data", torch.randn(24, 16, 3, 3)),
        lambda: setattr(conv, "weight", nn.Parameter(torch.randn(24, 16, 3, 3))),
        lambda: batch_norm.running_var.data[5].fill_(9),
        lambda: setattr(batch_norm, "running_mean", torch.randn(24)),
        lambda: conv.load_state_dict(nn.Conv2d(16, 24, 3).state_dict()),
    ):
        with torch.no_grad():
            change()
        agree(fast, model, x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_frozen_model_derives_its_weights_once(dynamic, monkeypatch):
    conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 8, 3))
    model, x = nn.Sequential(conv, norm(8)).eval(), torch.randn(2, 3, 6, 6)
    fast = compiled(model, dynamic=dynamic, options={"freeze": True})
    for _ in range(3):
        wanted = agree(fast, model, x)
    for name in ("resolve", "scale_and_bias"):
        monkeypatch.delattr(steps, name)
    with torch.no_grad(), torch.profiler.profile() as profile:
        for tensor in (*model.parameters(), model[1].running_mean):
            tensor.fill_(torch.nan)
        assert torch.equal(fast(x), wanted)
    assert not [each.key for each in profile.key_averages() if "norm" in each.key]


@pytest.mark.parametrize(("setting", "options"), [(True, {}), (False, {}), (True, {"freeze": False})], ids=str)
def test_freeze_defaults_to_inductors_setting(setting, options):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1, bias=False)), torch.randn(1, 2, 5)
    with torch._inductor.config.patch(freezing=setting), torch.no_grad():
        fast = compiled(model, options=options)
        before = agree(fast, model, x)
        model[0].weight.data.mul_(2)
        assert_close(fast(x), before if options.get("freeze", setting) else 2 * before)


def test_frozen_models_that_share_some_weights_keep_the_others_apart():
    first, x = Block(4).eval(), torch.randn(1, 4, 5, 5)
    models = [first, copy.deepcopy(first), copy.deepcopy(first)]
    for model in models:
        model.first = first.first
    models[1].second[0].weight.data.normal_()
    models[2].second[0] = first.second[0]
    models[2].second[1].running_mean.normal_()
    for model in models * 2:
        agree(compiled(model, options={"freeze": True}), model, x)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("growing", torch.ones(2, 2, 1))
        self.plain = torch.ones(2, 1)

    def forward(self, x, w):
        y = F.conv1d(F.conv1d(x, self.growing), w) * self.plain
        self.growing += 1
        return y


def test_freezing_spares_arguments_plain_attributes_and_what_the_graph_writes():
    model, twin, x, w = Stateful(), Stateful(), torch.randn(1, 2, 5), torch.randn(2, 2, 1)
    fast = compiled(model, options={"freeze": True})
    for _ in range(3):
        assert_close(fast(x, w), twin(x, w))
        for tensor in (w, model.plain, twin.plain):
            tensor *= 2


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"options": {"frozen": True}}, "no option 'frozen'; its options are algorithm and freeze"),
        ({"options": {"freeze": "no"}}, "freeze must be True or False"),
        ({"options": {"algorithm": "fft"}}, "use one of auto, local, direct"),
        ({"mode": "max-autotune"}, "no mode='max-autotune', only 'default'; its options are algorithm and freeze"),
    ],
)
def test_bad_options_are_refused(keywords, words):
    with pytest.raises(RuntimeError, match=words):
        compiled(nn.Conv1d(1, 1, 1), **keywords)(torch.ones(1, 1, 1))


class Cast(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("kernel", torch.tensor([[[1, 0, 3]], [[0, 2, 1]]]).to(dtype))
        self.register_buffer("gain", torch.tensor([[0], [2]]).to(dtype))

    def forward(self, x):
        return F.conv1d(x, self.kernel.float(), self.gain.float()[:, 0]) * self.gain


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float64], ids=str)
def test_buffers_of_other_types(dtype, freeze):
    model = Cast(dtype)
    agree(compiled(model, options={"freeze": freeze}), model, torch.randn(1, 1, 9))


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv_transpose3d"])
def test_our_functions_compile_with_dynamic_sizes_and_arguments(name):
    rank, function = int(name[-2]), getattr(convplan.torch, name)
    fast = compiled(function, dynamic=True)
    for size, stride, padding in ((5, 2, 1), (7, 2, 2)):
        x, w = torch.randn(2, 4, *[size] * rank), torch.randn(4, 2, *[3] * rank, requires_grad=True)
        found, wanted = (
            fast(x, w, None, stride, padding, groups=2),
            getattr(F, name)(x, w, None, stride, padding, groups=2),
        )
        assert_close(found, wanted, rtol=1e-4, atol=1e-4)
        assert_close(torch.autograd.grad(found.sum(), w), torch.autograd.grad(wanted.sum(), w), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_padded_volume_has_eager_pytorchs_format(mode):
    model, x = nn.Conv3d(2, 2, 2, padding=1, padding_mode=mode), torch.randn(2, 2, 3, 3, 3)
    agree(compiled(model), model, x.to(memory_format=torch.channels_last_3d))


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


@pytest.mark.parametrize(("dynamic", "freeze"), [(False, False), (True, False), (False, True)])
def test_awkward_graphs(dynamic, freeze):
    model = Awkward().eval()
    fast = compiled(model, dynamic=dynamic, options={"freeze": freeze})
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


@pytest.mark.parametrize("freeze", [False, True])
def test_models_of_one_class_keep_their_own_layers_until_they_die(freeze, layers):
    models, x = [Block(4).eval(), Block(4).eval()], torch.randn(1, 4, 5, 5)
    for index in (0, 1, 0, 1):
        agree(compiled(models[index], options={"freeze": freeze}), models[index], x)
    alive = [weakref.ref(layer) for layer in layers]
    layers.clear()
    del models[1]
    gc.collect()
    assert [each() is not None for each in alive] == [True, True, False, False]


def test_autocast_inference_mode_and_an_empty_batch(layers):
    model, x = Block(4).eval(), torch.randn(1, 4, 5, 5).bfloat16()
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        agree(compiled(model), model, x, tolerance=0.05)
    assert all(layer.descriptor.dtype == "bfloat16" for layer in layers) and len(layers) == 2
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
