"""PyTorch's CUDA tensors, streams and graphs, in one-shot calls and converted models."""

import copy
import types

import pytest
import torch
from torch_on_card import empty_caches, fresh_torch, pytorch_on_the_card  # noqa: F401

import convplan
import convplan.torch


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape, device="cuda").to(dtype)


def definition(x, w, **keywords):
    return torch.nn.functional.conv2d(x.cpu().double(), w.cpu().double(), **keywords).to(x)


def small_model():
    nn = torch.nn
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1, groups=32), nn.Conv2d(32, 40, 1)
    return nn.Sequential(*layers, nn.ConvTranspose2d(40, 8, 4, 2, 1)).cuda()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_card_one_shot_calls_follow_pytorchs_stream(dtype, memory_format):
    w = whole_numbers(24, 16, 3, 3, dtype=dtype)
    with torch.cuda.stream(torch.cuda.Stream()):
        for size in (9, 9, 12, 17):
            values = whole_numbers(2, 16, size, size, dtype=dtype).contiguous(memory_format=memory_format)
            x = torch.zeros_like(values)
            torch.cuda._sleep(10**7)  # on any other stream the call would find zeros
            y = convplan.conv(x.copy_(values), w, padding=1)
            assert y.is_contiguous(memory_format=memory_format) and torch.equal(y, definition(values, w, padding=1))


@pytest.mark.parametrize("is_warm", [True, False])
def test_card_graph_of_a_one_shot_call_keeps_its_scratch(is_warm):
    """NCHW needs scratch. Neither a later and larger call nor PyTorch's allocator may take it from the graph."""
    x, w = whole_numbers(2, 16, 9, 9), whole_numbers(24, 16, 3, 3)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    if is_warm:
        with torch.cuda.stream(stream):
            convplan.conv(x, w)
    with torch.cuda.graph(graph, stream=stream):
        y = convplan.conv(x, w)
    with torch.cuda.stream(stream):
        convplan.conv(whole_numbers(8, 16, 64, 64), w)
        bystanders = [torch.ones(size, device="cuda") for size in (1 << 10, 1 << 12, 1 << 13, 1 << 14) * 4]
        x.copy_(whole_numbers(*x.shape))
        graph.replay()
        assert torch.equal(y, definition(x, w)) and all(each.eq(1).all() for each in bystanders)


def test_card_converted_model_trains_as_the_original():
    original = small_model()
    converted = convplan.torch.convert(copy.deepcopy(original))
    x = torch.randn(4, 3, 16, 16, device="cuda", requires_grad=True)
    found, wanted = (
        torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()]) for model in (converted, original)
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize("groups", [1, 8])
def test_card_result_is_channels_last_if_only_the_input_is(groups):
    """PyTorch has a depthwise kernel of its own, but gives cuDNN whatever is channels-last."""
    x, w = whole_numbers(2, 8, 5, 5).contiguous(memory_format=torch.channels_last), whole_numbers(8, 8 // groups, 3, 3)
    kernel = torch._C._select_conv_backend(x, w, None, [1, 1], [0, 0], [1, 1], False, [0, 0], groups)
    assert kernel.name == "Cudnn"
    assert convplan.torch.conv2d(x, w, groups=groups).stride() == torch.conv2d(x, w, groups=groups).stride()


def test_card_converted_model_under_reduce_overhead():
    original = small_model()
    compiled = torch.compile(convplan.torch.convert(copy.deepcopy(original)), mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(4):  # it warms up, records and replays
            x = torch.randn(4, 3, 16, 16, device="cuda")
            torch.testing.assert_close(compiled(x), original(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])
def test_card_takes_a_dlpack_export(dtype):
    x = whole_numbers(2, 5, 7, dtype=dtype)
    exported = types.SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    assert convplan.convert(exported, "channels_last", "float32").numpy().tolist() == x.float().tolist()
