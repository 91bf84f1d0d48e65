"""Random models under the back end, against eager PyTorch."""

import copy
import random

import pytest
import torch
from effort import either
from poisoning import poisoned_arena  # noqa: F401
from random_models import RandomAutogradModel, RandomModel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_fixtures import fresh_torch  # noqa: F401

import convplan.torch

pytestmark = [pytest.mark.usefixtures("poisoned_arena"), pytest.mark.counts_as("random PyTorch models")]
SEEDS = range(either(5, 300))


def assert_alike(found, wanted):
    """The stride of an axis of size 1 may differ."""
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, theirs, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_inference(seed):
    model = RandomModel(seed, length=18).eval()
    fast = torch.compile(model, backend="convplan", fullgraph=True, options={"freeze": seed % 2 == 0})
    with torch.no_grad():
        for x in (model.example, torch.randn_like(model.example)):
            assert_alike(fast(x), model(x))
        assert "graph 1" in convplan.torch.explain(fast, x)


@pytest.mark.parametrize("seed", sorted({*SEEDS, 89}))  # which has a batch norm whose result is not used
def test_training(seed):
    model = RandomModel(1000 + seed, length=10).train(seed % 4 > 0)
    for parameter in list(model.parameters())[seed % 3 :: 4]:
        parameter.requires_grad_(seed % 2 == 0)
    twin, x = copy.deepcopy(model), model.example.requires_grad_(seed % 3 > 0)
    results = []
    for run, owner in ((torch.compile(model, backend="convplan", fullgraph=True), model), (twin, twin)):
        outputs, trained = run(x), [each for each in (x, *owner.parameters()) if each.requires_grad]
        loss = sum(each.sin().sum() for each in outputs) + sum(0 * each.sum() for each in trained)
        results.append([*outputs, *owner.buffers(), *(torch.autograd.grad(loss, trained) if trained else ())])
    assert_alike(*results)


def random_use(run, model, seed, overwrites):
    """All that two backward passes give, each from some results to some tensors. None must stay None."""
    rng, x = random.Random(seed), model.example.clone().requires_grad_(seed % 4 > 0)
    given, way = x * 1, rng.choice(["plain", "plain", "hooks", "checkpoint", "reentrant checkpoint"])
    if way == "hooks":
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().clone(), lambda each: each):
            *results, _ = run(given)
    elif way == "checkpoint":
        *results, _ = checkpoint(run, given, use_reentrant=False)
    elif way == "reentrant checkpoint" and x.requires_grad:  # which gives zeros to the results that are not used
        results = checkpoint(lambda each: (*run(each)[:-1], each * 1), given, use_reentrant=True)
    else:
        *results, _ = run(given)
    if overwrites and way == "plain":
        rng.choice([given, *results]).mul_(2)
    found = [*results, [each.requires_grad for each in results]]
    if trained := [each for each in results if each.requires_grad]:
        losses = [sum(each.sin().sum() for each in rng.choices(trained, k=2)) for _ in range(2)]
        if way != "reentrant checkpoint":
            some = rng.choices([*trained, *model.parameters()], k=3)
            found.append(torch.autograd.grad(losses[0], some, retain_graph=True, allow_unused=True))
        losses[1].backward()
    return [*found, x.grad, *(each.grad for each in model.parameters()), *model.buffers()]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_edges_of_autograd(seed):
    model = RandomAutogradModel(3000 + seed, length=8).train(seed % 3 > 0)
    try:
        overwrites, wanted = True, random_use(twin := copy.deepcopy(model), twin, seed, overwrites=True)
    except RuntimeError:  # eager PyTorch needs that tensor
        overwrites, wanted = False, random_use(twin := copy.deepcopy(model), twin, seed, overwrites=False)
    fast = torch.compile(model, backend="convplan", fullgraph=True, dynamic=seed % 5 == 4)
    assert_alike(random_use(fast, model, seed, overwrites), wanted)


def inputs_of_other_sizes(model, seed):
    """Those that the model takes in eager mode, in its example's order of axes."""
    rng, (_, channels, *sizes) = random.Random(seed), model.example.shape
    yield model.example
    for _ in range(3):
        shape = rng.choice([2, 3]), channels, *(size + rng.choice([0, 1, 2, 4, 8]) for size in sizes)
        x = torch.empty_permuted(shape, model.example.dim_order(), dtype=model.dtype).normal_()
        try:
            copy.deepcopy(model)(x)
        except (RuntimeError, ValueError):
            continue
        yield x


@pytest.mark.parametrize("seed", range(either(3, 150)))
def test_changing_sizes(seed):
    is_training = seed % 3 == 2
    model = RandomModel(2000 + seed, length=8 if is_training else 14).train(is_training)
    twin, options = copy.deepcopy(model), {"freeze": seed % 2 == 0}
    fast = torch.compile(model, backend="convplan", fullgraph=True, dynamic=True, options=options)
    for x in inputs_of_other_sizes(model, seed):
        results = []
        for run, owner in ((fast, model), (twin, twin)):
            with torch.set_grad_enabled(is_training):
                outputs, trained = run(x), list(owner.parameters()) * is_training
                loss = sum(each.sin().sum() for each in outputs) + sum(0 * each.sum() for each in trained)
            results.append([*outputs, *owner.buffers(), *(torch.autograd.grad(loss, trained) if trained else ())])
        assert_alike(*results)
