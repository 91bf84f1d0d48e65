import concurrent.futures
import copy
import gc
import weakref

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
import torch.utils.checkpoint
from random_models import Reversal
from torch import nn
from torch.testing import assert_close
from torch_fixtures import fresh_torch  # noqa: F401

import convplan.torch
from convplan.torch import explain
from convplan.torch.compile import backend, regions, trained_regions


@pytest.fixture
def networks(monkeypatch):
    """Those that the back end compiles."""
    made, create = [], regions.compile_network
    monkeypatch.setattr(regions, "compile_network", lambda *a, **k: (made.append(create(*a, **k)), made[-1])[1])
    return made


def convolutions(network, pass_name="fwd"):
    layers = [desc for step in network.passes[pass_name].steps for _, desc in step.report.layers]
    return [desc for desc in layers if isinstance(desc, convplan.ConvDescriptor)]


def explained(fast, *inputs):
    with torch.no_grad():
        return explain(fast, *inputs)


LOOKS = ("aten::detach", "aten::view", "aten::resolve_neg", "aten::alias")  # at a filter that is not frozen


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
def test_inference_is_one_fused_network(memory_format, freeze, networks):
    model, x = network().to(memory_format=memory_format), torch.randn(2, 3, 12, 14).to(memory_format=memory_format)
    fast = compiled(model, options={"freeze": freeze})
    first = agree(fast, model, x)
    kept = first.clone()
    with torch.profiler.profile() as profile, torch.no_grad():
        fast(x)
    assert {each.key for each in profile.key_averages() if "aten" in each.key} <= {"aten::empty_strided", *LOOKS}
    agree(fast, model, torch.randn_like(x))
    assert torch.equal(first, kept)
    (found,) = networks
    assert [desc.post_ops for desc in convolutions(found)] == [(), *[(("relu",),), (("add",), ("relu",))] * 3]
    assert "1 network and 0 calls of PyTorch's" in explained(fast, x)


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
def test_a_frozen_model_derives_its_weights_once(dynamic):
    conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 8, 3))
    model, x = nn.Sequential(conv, norm(8)).eval(), torch.randn(2, 3, 6, 6)
    fast = compiled(model, dynamic=dynamic, options={"freeze": True})
    for _ in range(3):
        wanted = agree(fast, model, x)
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
        (
            {"options": {"frozen": True}},
            "no option 'frozen'; its options are algorithm, precision, reproducible, freeze",
        ),
        ({"options": {"freeze": "no"}}, "freeze must be True or False"),
        ({"options": {"algorithm": "fft"}}, "use one of auto, local, direct"),
        (
            {"mode": "max-autotune"},
            "no mode='max-autotune', only 'default'; its options are algorithm, precision, reproducible, freeze",
        ),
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


def test_changing_sizes_share_one_network_for_each_range(networks, monkeypatch):
    monkeypatch.setattr("convplan.frontend.ranges.MOST_RANGES", 2)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.Conv1d(4, 4, 3, stride=2)).eval()
    fast = compiled(model, dynamic=True)
    for batch, length in [(3, 20), (2, 7), (9, 160), (200, 33), (2, 90_000)]:
        agree(fast, model, torch.randn(batch, 2, length))
    assert len(networks) == 1 and "1 network and 0 calls" in explained(fast, torch.randn(3, 2, 30))
    monkeypatch.setattr("convplan.frontend.ranges.WORK_FOR_A_PLAN", 0)
    for length in (100, 5000, 6000):  # the second is far from the first plan
        agree(fast, model, torch.randn(3, 2, length))
    assert len(networks) == 2
    agree(fast, model, x := torch.randn(2000, 2, 9))
    assert len(networks) == 2 and "outside the 2 ranges" in explained(fast, x)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up, self.head = (
            nn.Conv2d(3, 16, 3, padding=1),
            nn.Conv2d(32, 16, 3, padding=1),
            nn.Linear(16, 2),
        )

    def forward(self, x):
        skip = self.down(x).relu()
        y = self.up(torch.cat([skip, F.interpolate(F.max_pool2d(skip, 4), scale_factor=4)], 1))
        return y, self.head(F.adaptive_avg_pool2d(y, 1).flatten(1)), y.shape[2] * y.shape[3]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_pytorch_traces_once_for_all_sizes_that_a_model_takes(memory_format, networks):
    model = UNet().eval().to(memory_format=memory_format)
    fast = compiled(model, options={"freeze": True})
    for size in [(12, 16), (16, 24), (8, 8), (128, 100), (20, 12)]:  # PyTorch's choice of kernel changes between them
        agree(fast, model, torch.randn(1, 3, *size).contiguous(memory_format=memory_format))
    text = explained(fast, torch.randn(1, 3, 16, 20).contiguous(memory_format=memory_format))
    assert len(networks) == 2 and "1 network" in text and "in multiples of 4" in text


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_size_that_is_constant_in_one_range_is_not_taken_for_constant(has_gradients):
    first, second = nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 1)

    def by_number(x, k):
        return second(F.pad(first(x), (0, k // 32))).relu()

    def by_length(x):
        return first(F.pad(x, (0, -x.shape[2] % 128), value=-1.0)).relu()

    with torch.set_grad_enabled(has_gradients):
        fast, x = torch.compile(by_number, backend="convplan", dynamic=True), torch.randn(2, 4, 12)
        for k in (-40, 3, 100):
            assert_close(fast(x, k), by_number(x, k))
        assert "1 network and" in str(convplan.torch.explain(fast, x, 100))
        fast = torch.compile(by_length, backend="convplan", dynamic=True)
        for x in (torch.randn(2, 4, 10), torch.randn(2, 4, 150)):
            assert_close(fast(x), by_length(x))


def test_training_through_padding_is_traced_once_for_all_sizes():
    conv, traces = nn.Conv2d(4, 4, 3), torch._dynamo.utils.counters["stats"]

    def padded(x):
        return F.pad(conv(x), (1, 2, 0, 1)).relu()

    fast, before = torch.compile(padded, backend="convplan", dynamic=True), traces["unique_graphs"]
    for size in ((12, 13), (17, 15), (21, 25)):
        x = torch.randn(2, 4, *size)
        assert_close(fast(x), padded(x))
    assert traces["unique_graphs"] == before + 1


@pytest.mark.parametrize("has_hook", [False, True])
def test_training_through_interpolation_to_a_size_that_changes(has_hook):
    conv, traces = nn.Conv2d(4, 4, 3), torch._dynamo.utils.counters["stats"]

    def head(x):
        y = conv(x)
        if has_hook:
            y.register_hook(lambda gradient: gradient * 2)
        return F.interpolate(F.interpolate(y, size=x.shape[2:], mode="bilinear"), scale_factor=2)

    fast, before = torch.compile(head, backend="convplan", dynamic=True), traces["unique_graphs"]
    for size in (12, 13, 20):
        x = torch.randn(2, 4, size, size + 5)
        ours, theirs = (torch.autograd.grad(each(x).square().mean(), conv.weight) for each in (fast, head))
        assert_close(ours, theirs)
    assert has_hook or traces["unique_graphs"] == before + 1


@pytest.mark.parametrize("way", ["compile", "convert", "deterministic compile", "deterministic convert"])
def test_reproducible_bits_depend_on_neither_the_threads_nor_the_batch(way, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms("deterministic" in way)
    options = {} if "deterministic" in way else {"reproducible": True}
    model, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(12, 128, 7, 7)
    fast = convplan.torch.convert(model, **options) if "convert" in way else compiled(model, options=options)
    with torch.no_grad():
        torch.set_num_threads(1)
        alone = fast(x[-1:])
        torch.set_num_threads(7)
        assert torch.equal(fast(x)[-1:], alone)


def test_a_reproducible_instance_norm_is_the_same_in_any_batch():
    model, x = nn.Sequential(nn.Conv2d(2, 8, 1), nn.InstanceNorm2d(8, affine=True)), torch.randn(2, 2, 96, 96)
    fast = compiled(model, options={"reproducible": True})
    with torch.no_grad():
        assert torch.equal(fast(x[:1]), fast(x)[:1])
        assert_close(fast(x), model(x))


def test_other_back_ends_keep_pytorchs_own_tracing(monkeypatch):
    monkeypatch.delattr(backend, "_geometry")
    model, x = nn.Conv1d(2, 2, 3), torch.randn(2, 2, 9)
    assert_close(torch.compile(model, backend="aot_eager", dynamic=True)(x), model(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_models_of_one_class_keep_their_own_networks_until_they_die(freeze, networks):
    models, x = [Block(4).eval(), Block(4).eval()], torch.randn(1, 4, 5, 5)
    for index in (0, 1, 0, 1):
        agree(compiled(models[index], options={"freeze": freeze}), models[index], x)
    alive = [weakref.ref(each) for each in networks]
    networks.clear()
    del models[1]
    gc.collect()
    assert [each() is not None for each in alive] == [True, False]


def test_autocast_inference_mode_and_an_empty_batch(networks):
    model, x = Block(4).eval(), torch.randn(1, 4, 5, 5).bfloat16()
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        agree(compiled(model), model, x, tolerance=0.05)
    assert [desc.dtype for desc in convolutions(*networks)] == ["bfloat16"] * 2
    with torch.no_grad():
        assert compiled(model)(torch.ones(0, 4, 5, 5)).shape == (0, 4, 5, 5)


def test_threads_may_share_a_compiled_model():
    model, inputs = Block(4).eval(), torch.randn(40, 1, 4, 9, 9).unbind()
    fast = compiled(model)
    agree(fast, model, inputs[0])
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(lambda x: agree(fast, model, x), inputs))) == 40


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.last = function, nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, scale_factor=2.0),
        lambda x: F.interpolate(x, (7, 9), mode="bilinear", align_corners=True),
        lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.max_pool2d(x, [2], dilation=2, ceil_mode=True),
        lambda x: F.hardsigmoid(x).log_softmax(1),
        lambda x: F.gelu(x).bfloat16().float(),
        lambda x: torch.cat(x.split([1, 3], 1)[::-1], 1).abs().sqrt(),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
)
def test_operators_that_cut_nothing(function):
    model, x = Calls(function).eval(), torch.randn(2, 4, 6, 6)
    fast = compiled(model)
    agree(fast, model, x)
    assert "1 network and 0 calls" in explained(fast, x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.cumsum(1), "(aten.cumsum.default): convplan lacks it"),
        (lambda x: F.interpolate(x, scale_factor=1.7), "(aten.upsample_nearest2d.default): convplan has it only where"),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), "(aten.upsample_bicubic2d.default)"),
        (lambda x: sum(F.max_pool2d(x, 2, return_indices=True)), "its indices or statistics are read"),
        (lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)), "around the pixels"),
        (lambda x: F.adaptive_avg_pool2d(x, 4), "divides the input's"),
        (lambda x: x.flip(1).relu().flip(1), "no convolution lies beside it"),
    ],
)
def test_what_we_lack_makes_one_cut_and_is_explained(function, reason):
    model, x = Calls(function).eval(), torch.randn(2, 4, 6, 6)
    fast = compiled(model)
    agree(fast, model, x)
    assert "2 networks" in explained(fast, x) and reason in explained(fast, x)


def test_parallel_branches_share_their_cuts():
    model, x = Calls(lambda x: (x.cumsum(1).relu() + x.relu().cumsum(2)).relu()).eval(), torch.randn(1, 4, 5, 5)
    fast = compiled(model)
    agree(fast, model, x)
    assert "2 networks and 2 calls" in explained(fast, x)


def test_explain_says_when_nothing_was_compiled():
    assert explain(nn.ReLU(), torch.ones(1)).startswith("No graph")


def test_results_alias_and_inputs_change_as_in_eager_mode():
    def function(x, w):
        y = F.conv1d(x, w).relu()
        x.mul_(2)
        return y, y[:, :1], y.transpose(1, 2), F.conv1d(x + y, w), x[0]

    x, w = torch.randn(1, 2, 5), torch.randn(2, 2, 1)
    twin = x.clone()
    found, wanted = compiled(function)(x, w), function(twin, w)
    for results in (found, wanted):
        results[0].add_(1), results[4].add_(1)
    assert_close((found, x), (wanted, twin))


def test_random_numbers_are_drawn_in_order():
    def function(x, w):
        first = torch.rand_like(F.conv1d(x, w))
        return F.conv1d(first + torch.rand_like(x), w) * torch.rand(5)

    x, w = torch.randn(1, 2, 5), torch.randn(2, 2, 1)
    fast = compiled(function)
    fast(x, w)
    assert_close(*[(torch.manual_seed(1), each(x, w))[1] for each in (fast, function)])


def assert_trains_alike(model, fast, twin, x, tolerance=1e-3):
    for _ in range(2):
        found, wanted = (
            torch.autograd.grad(run(x).float().square().sum(), [x, *owner.parameters()])
            for run, owner in ((fast, model), (twin, twin))
        )
        for ours, theirs in zip(found, wanted, strict=True):
            assert (ours - theirs).norm() <= tolerance * (theirs.norm() + found[0].norm())
        assert_close(model.state_dict(), twin.state_dict(), rtol=tolerance, atol=tolerance)


def test_training_fuses_both_ways_and_keeps_pytorchs_statistics(networks):
    model, x = Block(16), torch.randn(2, 16, 5, 5).to(memory_format=torch.channels_last).requires_grad_()
    assert_trains_alike(model, compiled(model), copy.deepcopy(model), x)
    (found,) = networks
    layers = [layer for step in found.passes["bwd"].steps for layer in step.report.layers]
    assert [(name, desc.post_ops) for name, desc in layers] == [
        ("bwd", (("add",), ("relu",))),
        *[("upd", ()), ("bwd", ())],
        ("bwdupd", (("relu",),)),
        *[("upd", ()), ("bwd", ())],
    ]
    assert layers[-1][1].accumulate == ("bwd",)


def test_training_under_autocast(networks):
    model, x = (
        nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 4, 1)),
        torch.randn(4, 4, 9, 9),
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert_trains_alike(model, compiled(model), copy.deepcopy(model), x.requires_grad_(), tolerance=0.03)
    assert [desc.dtype for desc in convolutions(*networks)] == ["bfloat16"] * 2


def test_forward_passes_may_overlap_and_backward_may_repeat():
    model, inputs = Block(4), torch.randn(2, 2, 4, 5, 5)
    twin, found = copy.deepcopy(model), []
    for run, owner in ((compiled(model), model), (twin, twin)):
        first, second = (run(x).square().sum() for x in inputs)
        for loss in (first, second, first):
            found.append(torch.autograd.grad(loss, list(owner.parameters()), retain_graph=True))
    assert_close(found[:3], found[3:], rtol=1e-3, atol=1e-3)


def test_what_was_saved_is_reused_and_survives_hooks():
    model, x = Block(4), torch.randn(2, 4, 5, 5, requires_grad=True)
    fast, addresses = compiled(model), set()

    def pack(tensor):
        if tensor.dtype == torch.uint8:
            addresses.add(tensor.data_ptr())
        return tensor.dtype, tensor.float().clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        assert_trains_alike(model, fast, copy.deepcopy(model), x)
    assert len(addresses) == 1


def test_a_weight_that_changes_before_backward_is_noticed():
    model = Block(4)
    loss = compiled(model)(torch.randn(2, 4, 5, 5)).sum()
    with torch.no_grad():
        model.second[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def assigning(x):
    x[:, :2] = x[:, 2:].sigmoid()
    return x


def without_gradients(x):
    with torch.no_grad():
        gate = x.sigmoid()
    return x * gate


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x * x.detach().relu(), "networks"),
        (without_gradients, "blocks without gradients"),
        (lambda x: x + (x.round() - x).data, "`.data`"),
        (assigning, "assigns to part of a tensor"),
        (Reversal.apply, "autograd functions"),
        (lambda x: torch.utils.checkpoint.checkpoint(torch.tanh, x, use_reentrant=False), "checkpoints"),
    ],
)
def test_gradients_that_are_not_the_plain_ones(function, words):
    model, x = Calls(function), torch.randn(2, 4, 5, 5, requires_grad=True)
    fast = compiled(model)
    assert_trains_alike(model, fast, copy.deepcopy(model), x)
    assert words in explain(fast, x)


def test_training_on_changing_sizes_takes_one_network(networks):
    model = Block(4)
    fast, twin = compiled(model, dynamic=True), copy.deepcopy(model)
    for shape in [(2, 4, 5, 6), (3, 4, 9, 4), (2, 4, 2, 31)]:
        assert_trains_alike(model, fast, twin, torch.randn(shape, requires_grad=True))
    assert len(networks) == 1


def test_steps_at_different_sizes_may_overlap():
    model = Block(4)
    inputs = [torch.randn(2, 4, size, 7) for size in (5, 12, 3)]
    runs = compiled(model, dynamic=True), model
    found, wanted = (
        torch.autograd.grad(sum(run(x).sin().sum() for x in inputs), model.first[0].weight) for run in runs
    )
    assert_close(found, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_short_last_batch_does_not_cost_the_later_ones_their_network(dynamic):
    model = nn.Sequential(Block(4), nn.Flatten(), nn.Linear(100, 3))
    fast, twin = compiled(model, dynamic=dynamic), copy.deepcopy(model)
    for batch in (6, 2, 6, 2, 6):
        assert_trains_alike(model, fast, twin, torch.randn(batch, 4, 5, 5, requires_grad=True))
    assert "1 network and" in explain(fast, torch.randn(6, 4, 5, 5, requires_grad=True))
    assert "1 network and" in explain(fast, torch.randn(5, 4, 5, 5, requires_grad=True))
    assert sum(len(region._spare) for region in trained_regions._regions.values()) == 1


def test_numbers_that_change_in_training_are_never_stale():
    def function(x, w, gain, shift):
        return F.conv1d(x, w).relu() * gain + shift, x.shape[0] * shift

    fast, w = torch.compile(function, backend="convplan"), torch.randn(3, 2, 3, requires_grad=True)
    for batch, gain, shift in [(2, 1.0, 2), (3, 1.0, 3), *[(3, 1.0, 4)] * 4, *[(3, 0.5 + i, 4) for i in range(5)]]:
        x = torch.randn(batch, 2, 9)
        found, wanted = (each(x, w, gain, shift) for each in (fast, function))
        assert_close(found, wanted, rtol=1e-4, atol=1e-4)
        assert_close(*(torch.autograd.grad(y.sum(), w) for y, _ in (found, wanted)), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "view",
    [lambda y: y[:, 4:], lambda y: y[:, :4, :, 1:], lambda y: y[:1, :4, :1, :1].expand(2, 4, 200, 200).mT],
    ids=["channels", "pixels", "repeats"],
)
def test_a_view_with_gaps_or_repeats_may_cross_a_cut(view):
    def function(x, w, v):
        y = view(F.conv2d(x, w))
        return F.conv2d(y * F.conv2d(y, v).cummax(-1)[0], v)

    agree(compiled(function), function, torch.randn(2, 4, 5, 5), torch.randn(8, 4, 1, 1), torch.randn(4, 4, 1, 1))


def test_an_infinite_factor_is_not_folded():
    model = Calls(lambda x: (x * torch.inf).clamp(-1, 1)).eval()
    agree(compiled(model, options={"freeze": True}), model, torch.randn(2, 4, 5, 5))


def test_a_gradient_penalty_raises():
    model, x = Calls(torch.tanh), torch.randn(2, 4, 5, 5, requires_grad=True)
    y = compiled(model)(x)
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close(gradient, torch.autograd.grad(model(x).sum(), x)[0])
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(y.mean() + gradient.square().sum(), model.first.bias)


def test_dropout_draws_eager_pytorchs_mask():
    model, x = Calls(nn.Dropout()), torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last)
    fast = compiled(model)
    fast(x)
    assert_close(*[(torch.manual_seed(1), each(x))[1] for each in (fast, model)])


@pytest.mark.parametrize(
    "use",
    [
        lambda y, x: torch.autograd.grad(y.mul_(2).sum(), x),
        lambda y, x: torch.autograd.grad(y.sgn().sum(), x),
        lambda y, x: torch.autograd.grad(y, x, torch.stack([y, -y, y + 1]).detach(), is_grads_batched=True),
    ],
    ids=["a copy changes in place", "zeros without memory", "batched"],
)
def test_unusual_uses_of_a_result(use):
    def function(x, w):
        return F.conv1d(x, w).relu().clone()

    x, w = torch.randn(2, 3, 5, requires_grad=True), torch.randn(4, 3, 1)
    assert_close(use(compiled(function)(x, w), x), use(function(x, w), x))
