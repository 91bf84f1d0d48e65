"""`convplan bench study:NAME` on PyTorch models: which threads they run on, and inputs whose size changes."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from convplan.bench import zoo
from convplan.bench.call_studies import serve
from convplan.bench.harness import Harness
from convplan.bench.torch_models import compiled
from convplan.torch import convert
from convplan.torch.ops import TENSORS
from convplan.tuning import timing

# For each model: the shape of an input, with a range on each axis whose size changes.
_INPUTS = {"resnet50": (1, 3, range(160, 400), range(160, 400)), "hifi-gan": (1, range(20, 100), 80)}
_CALLS = 22  # for each way to run a model


def pool(harness: Harness) -> None:
    model, shape = zoo.make("resnet50")
    model = convert(model.to(memory_format=torch.channels_last)).requires_grad_(False)
    x = torch.randn(1, *shape).to(memory_format=torch.channels_last)

    def on_our_pool() -> None:
        with mock.patch.object(TENSORS, "_openmp", None):
            model(x)

    model(x)  # compiles
    runs = {"PyTorch's threads": timing.BestOf(3, partial(model, x)), "our own pool": timing.BestOf(3, on_our_pool)}
    for name, seconds in harness.race(runs, rounds=15, rest=0.05).seconds.items():
        harness.figure(f"converted ResNet-50 on {name}", 1e3 * seconds, "ms")


def sizes(harness: Harness) -> None:
    """Each way gets sizes of its own, since eager PyTorch remembers the sizes that it has met."""
    with torch.no_grad():
        for name, model, inputs in _models():
            ways = {"back end": compiled(model), "convert": convert(copy.deepcopy(model))}
            for number, (way, ours) in enumerate(ways.items()):
                runs = {"peer": model, "convplan": ours}
                serve(harness, f"{name}, {way} beside eager", runs, inputs[number::2], cold=2, rest=0)


def ranges(harness: Harness) -> None:
    """The first input gives the range its typical size, and four more inputs have other sizes."""
    with torch.no_grad():
        for name, model, inputs in _models():
            # Two functions, so that PyTorch keeps their graphs apart.
            general = compiled(lambda x, model=model: model(x))
            special = compiled(lambda x, model=model: model(x), dynamic=False)
            axes = [axis for axis, size in enumerate(_INPUTS[name]) if isinstance(size, range)]
            torch._dynamo.maybe_mark_dynamic(inputs[0], axes)
            for x in inputs[:5]:
                general(x), special(x)  # these calls compile
                runs = {"range": timing.BestOf(2, partial(general, x)), "fixed": timing.BestOf(2, partial(special, x))}
                turns = harness.race(runs, rounds=25, rest=0).turns
                what = f"{name} at {tuple(x.shape)}: time over that of a network for this size alone"
                harness.figure(what, timing.ratio(turns["range"], turns["fixed"]))


def _models() -> Iterator[tuple[str, Any, list[Any]]]:
    for name, axes in _INPUTS.items():
        torch.compiler.reset()
        rng = random.Random(0)
        shapes = [[rng.choice(size) if isinstance(size, range) else size for size in axes] for _ in range(2 * _CALLS)]
        yield name, zoo.make(name)[0], [torch.randn(shape) for shape in shapes]
