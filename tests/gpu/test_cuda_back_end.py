"""The compile back end on CUDA tensors, against eager PyTorch on the CPU."""

import collections
import contextlib
import copy
import gc

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch_on_card import empty_caches, fresh_torch, pytorch_on_the_card  # noqa: F401

from convplan import UnsupportedError
from convplan.torch import explain
from convplan.torch.compile import regions

ONE_NETWORK = "graph 1: 1 network and 0 calls of PyTorch's"


def normed(*arguments, **keywords):
    conv = nn.Conv2d(*arguments, bias=False, **keywords)
    norm = nn.BatchNorm2d(conv.out_channels)
    for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
        tensor.data.uniform_(0.5, 1.5)
    return nn.Sequential(conv, norm)


class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(super().forward(x) + x)


def classifier():
    head = nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(Residual(normed(8, 8, 3, padding=1)), *head).to(memory_format=torch.channels_last)


def depthwise_block():
    return Residual(normed(8, 16, 1), nn.ReLU6(), normed(16, 16, 3, padding=1, groups=16), nn.ReLU6(), normed(16, 8, 1))


def layer():
    return nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU())


def images(count=2, size=6):
    return torch.randn(count, 8, size, size).contiguous(memory_format=torch.channels_last)


def compiled(model, device="cuda", dynamic=None, **options):
    """A copy of the model, on the card."""
    on_card = copy.deepcopy(model).to(device)
    options = {"cuda_networks": True} | options
    return torch.compile(on_card, backend="convplan", fullgraph=True, dynamic=dynamic, options=options)


def agree(found, wanted):
    """In values, and in the strides that any element uses."""
    found, wanted = tree_map(torch.squeeze, (found, wanted))
    assert_close(found, wanted, rtol=1e-4, atol=1e-4, check_device=False, check_stride=True)


def step(model, x):
    """All that a training step gives: the result, the gradients and the running statistics."""
    model.zero_grad()
    result = model(x)
    result.backward(result.detach())
    return [result.detach(), *(each.grad for each in model.parameters()), *model.buffers()]


@pytest.fixture
def watching(card, monkeypatch):
    """Gives a context that counts convplan's launches, and in which neither library may wait for the card."""

    @contextlib.contextmanager
    def watch():
        counts = collections.Counter()

        def counted(name, function):
            return lambda *arguments: (counts.update([name]), function(*arguments))[1]

        with monkeypatch.context() as patch:
            patch.setattr(card.driver, "launchKernel", counted("kernel", card.driver.launchKernel))
            patch.setattr(card.runtime, "graphLaunch", counted("graph", card.runtime.graphLaunch))
            patch.setattr(card.runtime, "streamSynchronize", None)
            patch.setattr(card.runtime, "deviceSynchronize", None)
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield counts
            finally:
                torch.cuda.set_sync_debug_mode("default")

    return watch


@pytest.fixture
def networks(monkeypatch):
    """The images of those that the back end compiles."""
    made, create = [], regions.compile_network

    def compile_network(*arguments, **keywords):
        network = create(*arguments, **keywords)
        made.append(network.image)
        return network

    monkeypatch.setattr(regions, "compile_network", compile_network)
    return made


@pytest.mark.parametrize("make", [classifier, depthwise_block])
@torch.no_grad()
def test_card_inference_is_one_graph_launch_and_sees_new_weights(make, watching):
    model, x = make().eval(), images()
    fast, on_card = compiled(model), x.cuda()
    assert explain(fast, on_card).startswith(ONE_NETWORK)
    for _ in range(6):  # the results take turns in two blocks of memory
        with watching() as launches:
            found = fast(on_card)
    assert launches == {"graph": 1}
    agree(found, model(x))
    for each in (*model.parameters(), *fast.parameters()):
        each.mul_(0.5)
    kept = [fast(on_card) for _ in range(3)]  # at new addresses
    agree(kept, [model(x)] * 3)


@pytest.mark.parametrize("make", [classifier, depthwise_block])
def test_card_training_step_is_two_graph_launches(make, watching):
    model, x = make(), images()
    fast, on_card = compiled(model), x.cuda()
    agree(step(fast, on_card), step(model, x))
    for _ in range(4):
        with watching() as launches:
            step(fast, on_card)
        step(model, x)
    assert launches == {"graph": 2}
    agree(step(fast, on_card), step(model, x))
    assert explain(fast, on_card).startswith("graph 1: 1 network and 1 call of PyTorch's")  # which counts the batches


@torch.no_grad()
def test_card_channels_last_tensors_are_used_in_place():
    text = explain(
        compiled(Residual(nn.Conv2d(8, 8, 3, padding=1)).to(memory_format=torch.channels_last)), images().cuda()
    )
    assert "fwd: 1 step" in text and "copy" not in text


def test_card_backward_follows_the_stream_of_forward(card, monkeypatch):
    used, launch = set(), card.driver.launchKernel
    monkeypatch.setattr(card.driver, "launchKernel", lambda *given: (used.add(given[8]), launch(*given)))
    model, x = layer(), images().requires_grad_()
    fast, values, stream = compiled(model), x.detach().cuda(), torch.cuda.Stream()
    for _ in range(2):  # the second time, no compiling hides a race
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            late = torch.zeros_like(values)
            torch.cuda._sleep(10**8)  # on any other stream the network would find zeros
            loss = fast(late.copy_(values).requires_grad_()).square().sum()
        torch.cuda.current_stream().wait_stream(stream)
        found = torch.autograd.grad(loss, [late, *fast.parameters()])
        agree(found, torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()]))
    assert stream.cuda_stream in used and torch.cuda.current_stream().cuda_stream not in used


@pytest.mark.parametrize("saving", ["checkpoint", "on the host", "damaged"])
def test_card_what_is_saved_may_be_recomputed_or_moved(saving):
    model, x = layer(), images().requires_grad_()
    fast, on_card = compiled(model), x.detach().cuda().requires_grad_()
    if saving == "checkpoint":
        result = torch.utils.checkpoint.checkpoint(fast, on_card, use_reentrant=False)
    else:
        pack = torch.Tensor.cpu if saving == "on the host" else torch.zeros_like
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
            result = fast(on_card)
    with pytest.raises(RuntimeError, match="changed by a hook") if saving == "damaged" else contextlib.nullcontext():
        found = torch.autograd.grad(result.square().sum(), [on_card, *fast.parameters()])
        agree(found, torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()]))


@torch.no_grad()
def test_card_frozen_weights_outlast_their_model_on_another_stream(networks):
    model, x = layer(), images()
    fast, on_card, stream = compiled(model, freeze=True), x.cuda(), torch.cuda.Stream()
    agree(fast(on_card), model(x))
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        found = fast(on_card)
    del fast
    torch.compiler.reset()
    gc.collect()
    bystanders = [torch.zeros(networks[0].constant_bytes, dtype=torch.uint8, device="cuda") for _ in range(8)]
    stream.synchronize()
    agree(found, model(x))
    assert not any(each.any() for each in bystanders)


@pytest.mark.parametrize(("dtype", "trains"), [(torch.float16, False), (torch.bfloat16, True)], ids=str)
def test_card_autocast_casts_within_the_network(dtype, trains):
    model, x = nn.Sequential(normed(8, 8, 1), nn.Flatten(), nn.Linear(32, 8)).train(trains), images(size=2)
    fast, on_card = compiled(model), x.cuda()
    with torch.set_grad_enabled(trains):
        with torch.autocast("cuda", dtype):
            assert explain(fast, on_card).startswith(f"graph 1: 1 network and {int(trains)} call")
            found = [fast(on_card)]
        wanted = [model(x)]
    assert found[0].dtype == dtype
    for results, owner in ((found, fast), (wanted, model)) if trains else ():
        results += torch.autograd.grad(results[0].float().square().sum(), list(owner.parameters()))
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.cpu() - theirs).norm() < 4 * torch.finfo(dtype).eps * theirs.norm()


@torch.no_grad()
def test_card_convolutions_and_linear_layers_follow_their_own_flags_for_tf32():
    class Both(nn.ModuleList):
        def forward(self, x):
            y = self[0](x)
            return y, self[1](y.round())

    fast, x = (
        compiled(Both([nn.Conv2d(32, 32, 1, bias=False), nn.Linear(32, 32, bias=False)])),
        torch.ones(1, 32, 8, 32),
    )
    for weight in fast.parameters():
        weight.copy_(torch.eye(32).view(weight.shape) * (1 + 2**-15))  # which TF32 rounds to 1
    try:
        for flags in ([False, False], [True, False], [False, True]):
            torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = flags
            assert [torch.equal(each.cpu(), x) for each in fast(x.cuda())] == flags
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("trains", [False, True])
def test_card_sizes_that_change_share_one_network(trains, networks):
    model = nn.Sequential(normed(8, 8, 3), nn.ReLU()).train(trains).to(memory_format=torch.channels_last)
    fast = compiled(model, dynamic=True)
    for x in (images(2, 7), images(3, 9), images(2, 7)):
        with torch.set_grad_enabled(trains):
            agree(*((step(fast, x.cuda()), step(model, x)) if trains else (fast(x.cuda()), model(x))))
    assert len(networks) == 1


@torch.no_grad()
def test_card_model_can_be_captured_once_it_has_compiled(monkeypatch):
    model = layer()
    fast, x, graph = compiled(model, freeze=True), images().cuda(), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        found = fast(x)
        with monkeypatch.context() as patch, pytest.raises(UnsupportedError, match="outside the capture"):
            patch.setattr(torch.backends.cudnn, "allow_tf32", True)  # which needs another network
            fast(x)
    for values in (images(), images()):
        other = fast(images().cuda())
        x.copy_(values)
        graph.replay()
        agree(found, model(values))
        assert not torch.equal(found, other)


def test_card_training_step_can_be_captured():
    model, x = classifier(), images()
    fast, on_card, graph, stream = compiled(model), x.cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(fast, on_card)
    step(model, x)
    with torch.cuda.graph(graph, stream=stream):
        found = step(fast, on_card)
    for x in (images(), images()):
        on_card.copy_(x)
        graph.replay()
        agree(found, step(model, x))


@torch.no_grad()
def test_card_products_of_activations_are_left_to_pytorch():
    class Gram(nn.Sequential):
        def forward(self, x):
            rows = super().forward(x).flatten(2)
            return rows @ rows.mT

    model, x = Gram(*layer()), images()
    fast = compiled(model)
    agree(fast(x.cuda()), model(x))
    assert "(aten.bmm.default): on a GPU, convplan's products of two activations use no" in explain(fast, x.cuda())


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_card_model_on_two_devices_has_a_network_on_each(other):
    if other == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    class Apart(nn.ModuleList):
        def forward(self, x, y):
            return self[0](x) + self[1](y).to(x.device)

    model, x, y = Apart([layer(), layer()]), images(), images()
    fast = compiled(model)
    fast._orig_mod[1].to(other)
    assert explain(fast, x.cuda(), y.to(other)).startswith("graph 1: 2 networks")
    found, wanted = fast(x.cuda(), y.to(other)), model(x, y)
    gradients = [
        torch.autograd.grad(z.square().sum(), list(m.parameters())) for z, m in ((found, fast), (wanted, model))
    ]
    agree((found, gradients[0]), (wanted, gradients[1]))


@pytest.mark.parametrize("trains", [False, True])
def test_card_networks_are_opt_in(trains):
    model, x = layer(), images()
    fast = torch.compile(copy.deepcopy(model).cuda(), backend="convplan")
    with torch.set_grad_enabled(trains):
        agree(fast(x.cuda()), model(x))
        text = explain(fast, x.cuda())
    assert "networks on a GPU need options={'cuda_networks': True}" in text and "network, for" not in text
