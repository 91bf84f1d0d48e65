import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from oneshot_calls import empty_caches  # noqa: F401  (a filter's second size runs in a range, with no shortcut)
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close
from torch_fixtures import fresh_torch  # noqa: F401

import convplan
import convplan.torch as ours
from convplan.torch.eager import shortcuts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of torch.ao.quantization


class Depthwise(nn.Conv1d):
    def __init__(self, channels, _, taps):
        super().__init__(channels, channels, taps, groups=channels)


class Standardised(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean((1, 2), keepdim=True), self.bias)


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0)))


class DoubledCausal(Causal):
    def forward(self, x):
        return 2 * super().forward(x)


class Casting(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight.to(x.dtype), bias)


class ByName(nn.Conv1d):
    def forward(self, x):
        return nn.Conv1d.forward(self, x).sin()


def negated(method):
    @functools.wraps(method)
    def wrapper(self, x):
        return -method(self, x)

    return wrapper


class Indirect(nn.Conv1d):
    @negated
    def forward(self, x):
        return self.conv1d(x)

    def conv1d(self, x):
        return self._conv_forward(x, self.weight, None) + self.bias[:, None]


class Trimmed(nn.ConvTranspose1d):
    def forward(self, x):
        return super().forward(x)[..., :-2]


class OwnCall(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, self.weight)


def same_conv(x, weight):
    return torch.conv1d(x, weight, padding=1)


class OwnCallInAHelper(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return same_conv(x, weight)


class GoesPast(nn.Conv1d):
    def forward(self, x):
        return nn.Conv1d._conv_forward(self, x, self.weight, self.bias)


class TransposedGoesPast(nn.ConvTranspose1d):
    def forward(self, x):
        return nn.ConvTranspose1d.forward(self, x)


class Both(nn.Conv1d):
    def forward(self, x):
        return super().forward(x) + F.conv1d(x, self.weight)


def libraries_that_run(model, x):
    with torch.profiler.profile() as profile:
        model(x)
    return {each.key.partition("::")[0] for each in profile.key_averages() if "::conv" in each.key}


def with_gradients(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))


@pytest.mark.parametrize("kind", [Depthwise, Standardised, Causal, DoubledCausal, Casting, ByName, Indirect, Trimmed])
def test_subclasses_that_reach_pytorchs_methods_are_converted(kind):
    theirs, x = kind(4, 4, 3), torch.randn(2, 4, 9)
    module = ours.convert(copy.deepcopy(theirs), algorithm="direct")
    assert not ours.unconverted(module)
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert isinstance(twin, kind) and type(twin).__name__ == kind.__name__ and twin.algorithm == "direct"
        assert libraries_that_run(twin, x) == {"convplan"}
        assert_close(with_gradients(twin, x), with_gradients(theirs, x))
    assert type(ours.revert(module)) is kind and vars(module).keys() == vars(theirs).keys()


def test_a_converted_subclass_compiles():
    module, x = ours.convert(DoubledCausal(4, 4, 3)), torch.randn(2, 4, 9)
    assert_close(torch.compile(module, backend="convplan", fullgraph=True)(x), module(x))


@pytest.mark.parametrize(
    ("kind", "words", "libraries"),
    [
        (OwnCall, "OwnCall calls conv1d itself", {"aten"}),
        (OwnCallInAHelper, "calls conv1d itself", {"aten"}),
        (GoesPast, "through self or super", {"aten"}),
        (TransposedGoesPast, "through self or super", {"aten"}),
        (Both, "is converted, but also calls conv1d", {"aten", "convplan"}),
    ],
)
def test_subclasses_that_convolve_by_themselves_are_reported(kind, words, libraries):
    model = nn.Sequential(kind(4, 4, 3))
    with pytest.warns(UserWarning, match="1 convolutions stay on PyTorch, such as '0'"):
        ours.convert(model)
    assert words in ours.unconverted(model)["0"]
    assert libraries_that_run(model, torch.randn(2, 4, 9)) == libraries


def test_other_reasons():
    clashing = nn.Conv1d(1, 1, 1)
    clashing.algorithm = "mine"
    modules = {
        "lazy": nn.LazyConv1d(2, 1),
        "complex": nn.Conv1d(1, 1, 1, dtype=torch.cfloat),
        "not been": nn.Conv1d(1, 1, 1),
        "named algorithm": clashing,
        "quantisation": torch.ao.nn.qat.Conv2d(1, 1, 1, qconfig=quantization.default_qat_qconfig),
    }
    reasons = ours.unconverted(nn.ModuleDict(modules))
    assert list(reasons) == list(modules) and all(words in reason for words, reason in reasons.items())


def test_convert_and_revert_keep_parameters_and_parametrizations():
    normed = [nn.utils.parametrizations.weight_norm(kind(2, 2, 3)) for kind in (nn.Conv1d, Causal)]
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), *normed), torch.randn(1, 2, 8)
    twin, parameters = copy.deepcopy(model), list(model.parameters())
    for change, library in ((ours.convert, "convplan"), (ours.revert, "aten")):
        assert change(model) is model
        assert libraries_that_run(copy.deepcopy(model), x) == {library} and libraries_that_run(twin, x) == {"aten"}
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert_close(with_gradients(model, x), with_gradients(twin, x))
    assert type(model[0]) is nn.Conv1d
    assert type(nn.utils.parametrize.remove_parametrizations(model[2], "weight")) is Causal


def test_convert_sets_the_algorithm():
    model = nn.Sequential(nn.Conv1d(1, 1, 1), ours.Conv1d(1, 1, 1, algorithm="direct"))
    with pytest.raises(convplan.DescriptorError, match="use one of auto, local"):
        ours.convert(model, algorithm="exact")
    assert type(model[0]) is nn.Conv1d
    assert [each.algorithm for each in ours.convert(model)] == ["auto", "direct"]
    assert [each.algorithm for each in ours.convert(model, algorithm="local")] == ["local", "local"]


def test_a_module_that_was_pickled_without_an_algorithm_runs():
    module, x = ours.Conv2d(2, 2, 3), torch.randn(1, 2, 4, 4)
    del module.algorithm
    saved = pickle.dumps(module, protocol=2)
    assert b"convplan.torch\nConv2d" in saved and b"algorithm" not in saved
    assert_close(pickle.loads(saved)(x), F.conv2d(x, module.weight, module.bias))


def small_network():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ReLU()]
    layers += [nn.ConvTranspose2d(4, 4, 2), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)]
    return nn.Sequential(*layers)


def test_fuse_modules_works_and_stays_on_convplan():
    theirs, x = small_network().eval(), torch.randn(1, 2, 6, 6)
    model = ours.convert(copy.deepcopy(theirs), algorithm="direct")
    fused = quantization.fuse_modules(model, [["0", "1", "2"], ["3", "4"], ["5", "6"]])
    assert_close(fused(x), theirs(x))
    assert libraries_that_run(fused, x) == {"convplan"} and fused[0][0].algorithm == fused[5].algorithm == "direct"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("training", [False, True])
def test_a_converted_model_is_quantised_like_pytorchs(training):
    def quantised(model):
        fuse = quantization.fuse_modules_qat if training else quantization.fuse_modules
        model = quantization.QuantWrapper(fuse(model.train(training), [["0", "1", "2"], ["3", "4"]]))
        model.qconfig = quantization.default_qat_qconfig if training else quantization.default_qconfig
        model = quantization.prepare_qat(model) if training else quantization.prepare(model)
        model(x)
        return quantization.convert(model.eval())

    theirs, x = small_network(), torch.randn(4, 2, 6, 6)
    found, wanted = quantised(ours.convert(copy.deepcopy(theirs))), quantised(theirs)
    assert list(map(type, found.modules())) == list(map(type, wanted.modules()))
    assert_close(found(x), wanted(x), rtol=0, atol=float(wanted.module[-1].scale) * 1.01)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_weights_that_a_file_left_misaligned_are_used_where_they_lie(is_compiled, monkeypatch):
    plain, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)), torch.randn(2, 4, 9, 9)
    model = copy.deepcopy(plain)
    for tensor in (*model.parameters(), model[1].running_mean, model[1].running_var):
        memory = torch.frombuffer(bytearray(tensor.nbytes + 2), dtype=tensor.dtype, offset=2)
        tensor.data = memory.view(tensor.shape).copy_(tensor.data)
    fast = torch.compile(model, backend="convplan") if is_compiled else ours.convert(model)
    for _ in range(2):
        torch.testing.assert_close(fast(x), plain(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model[1].running_mean, plain[1].running_mean)
    with torch.no_grad():
        fast.eval()(x)
        monkeypatch.setattr(shortcuts, "remember", None)  # which only a call that takes no shortcut needs
        torch.testing.assert_close(fast(x), plain.eval()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_repeated_call_takes_a_shortcut_that_notices_every_change(kind, monkeypatch):
    plain, x = kind(4, 4, 3), torch.randn(2, 4, 9, 9)
    module, slow_calls, remember = ours.convert(copy.deepcopy(plain)), [], shortcuts.remember
    monkeypatch.setattr(shortcuts, "remember", lambda *arguments: (slow_calls.append(1), remember(*arguments)))
    changes = [
        lambda each: each.weight.data.mul_(2),
        lambda each: setattr(each, "stride", (2, 1)),
        lambda each: setattr(each, "padding", (1, 0)),
        lambda each: setattr(each, "bias", None),
        lambda each: setattr(each, "weight", nn.Parameter(each.weight[:, :, :2].clone())),
        lambda each: each.to(memory_format=torch.channels_last),
    ]
    with torch.no_grad():
        for change in changes:
            change(plain), change(module)
            for other in (x, x.flip(0), torch._neg_view(x), x.transpose(2, 3), x[0]):
                torch.testing.assert_close(module(other), plain(other), rtol=1e-4, atol=1e-4, check_stride=True)
            slow_calls.clear()
            module(x)
            assert not slow_calls
        with torch.autocast("cpu", torch.bfloat16):
            assert module(x).dtype == torch.bfloat16
    assert module(x).requires_grad
