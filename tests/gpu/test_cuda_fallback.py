"""On a card or a build that convplan cannot use, PyTorch runs its own convolution."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_on_card import empty_caches, fresh_torch, pytorch_on_the_card  # noqa: F401

import convplan.torch
from convplan.codegen.cuda import gpu, nvrtc
from convplan.codegen.cuda.nvrtc import cubin
from convplan.torch import devices, explain


def refuse(*arguments):
    raise RuntimeError("refused")


def turing(patch, cupy):
    properties = cupy.cuda.runtime.getDeviceProperties(0) | {"major": 7, "minor": 5}
    patch.setattr(cupy.cuda.runtime, "getDeviceProperties", lambda number: properties)


def without_nvrtc(patch, cupy):
    patch.setattr(nvrtc, "cubin", cubin)  # the emulation has another compiler
    patch.setattr(cupy.cuda.nvrtc, "getVersion", refuse)


FAULTS = {  # by what the reason must say
    "compute capability 7.5": turing,
    "built for ROCm": lambda patch, cupy: patch.setattr(torch.version, "hip", "7.0"),
    "need CuPy, which cannot be imported": lambda patch, cupy: patch.setitem(sys.modules, "cupy", None),
    "CuPy 14 or later": lambda patch, cupy: patch.setattr(cupy.cuda, "Stream", object),
    "CUDA finds no GPU": lambda patch, cupy: patch.setattr(cupy.cuda.runtime, "getDeviceCount", refuse),
    "NVRTC cannot be loaded": without_nvrtc,
    "the driver refuses": lambda patch, cupy: patch.setattr(cupy.cuda.driver, "moduleLoadData", refuse),
}


@pytest.fixture
def fault(request, card, monkeypatch):
    """Breaks the card in one way, and has convplan forget what it knew of it."""
    caches = devices._objection, gpu._opened, nvrtc._library
    with monkeypatch.context() as patch:
        FAULTS[request.param](patch, card.cupy)
        for each in caches:
            each.cache_clear()
        yield request.param
    for each in caches:
        each.cache_clear()


def models():
    original = nn.Sequential(nn.Conv2d(4, 4, 3, padding_mode="reflect"), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2))
    converted = convplan.torch.convert(copy.deepcopy(original))
    return original.cuda(), converted.cuda(), torch.randn(2, 4, 5, 5).cuda().requires_grad_()


def results(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("fault", FAULTS, indirect=True)
def test_card_converted_model_falls_back(fault):
    original, converted, x = models()
    assert_close(results(converted, x), results(original, x))
    assert_close(convplan.torch.conv2d(x, x), torch.conv2d(x, x))
    text = explain(converted, x)
    assert text.startswith("PyTorch runs 2 convolutions itself, because convplan cannot use cuda:0") and fault in text
    assert [fault in reason for reason in convplan.torch.unconverted(converted).values()] == [True, True]
    with pytest.warns(UserWarning, match=fault):
        assert type(convplan.torch.convert(original)[0]) is nn.Conv2d
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        converted(x[:, :3])
    with pytest.raises(convplan.DescriptorError, match="algorithm='fastest'"):
        convplan.torch.conv2d(x, x, algorithm="fastest")
    assert devices._objection.cache_info().misses == 2  # once for the card, and once for the CPU


@pytest.mark.parametrize("fault", ["the driver refuses"], indirect=True)
@pytest.mark.parametrize("trains", [False, True])
def test_card_compiled_model_falls_back(fault, trains):
    original, converted, x = models()
    run = results if trains else torch.no_grad()(lambda model, x: model(x))
    for model in (original, converted):
        fast = torch.compile(model, backend="convplan", fullgraph=True, options={"cuda_networks": True})
        assert_close(run(fast, x), run(original, x))
        with torch.set_grad_enabled(trains):
            text = explain(fast, x)
        assert fault in text and "convplan runs" not in text and "network, for" not in text
    assert_close(run(torch.compile(converted, backend="aot_eager", fullgraph=True), x), run(original, x))


def test_card_can_be_examined_during_a_capture():
    devices._objection.cache_clear()
    x = torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert devices.objection(x.fill_(1).device) is None
