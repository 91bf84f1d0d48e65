"""`convplan bench torch:NAME`: whole PyTorch models, beside eager PyTorch, ONNX Runtime and OpenVINO."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from convplan.bench import model_table, peers, zoo
from convplan.bench.harness import Harness
from convplan.layouts.checks import one_of
from convplan.oneshot.cache import PLANS
from convplan.torch import convert
from convplan.torch.compile.backend import compile_graph
from convplan.tuning import timing
from convplan.workbench import options as given

_IMAGE_AXES = ("height", "width")  # the axes that --size may set

Runs = dict[str, Callable[[], Any]]


def run(harness: Harness, names: Sequence[str]) -> None:
    """--inference times only the frozen model. Otherwise fwd times all three ways, and bwd or upd a training step."""
    torch.set_num_threads(harness.threads)
    passes = given.passes(harness.options)
    for name in zoo.chosen(names):
        model, shape = zoo.make(name)
        if "fwd" in passes:
            harness.subject = f"{name}, inference"
            with torch.no_grad():
                runs = _inference(harness, *_announced(harness, *prepared(harness, model, shape, batch=1)))
                _compare(harness, runs, rounds=15 if harness.options.inference else 30, calls=4)
        if "bwd" in passes or "upd" in passes:
            harness.subject = f"{name}, training"
            runs = _training(
                *_announced(harness, *prepared(harness, model, shape, batch=8)), given.arithmetic(harness.options)
            )
            _compare(harness, runs, rounds=7, calls=1)
    model_table.show_mean(harness, "frozen")


def compiled(
    model: Any, freeze: bool = True, precision: str = "highest", reproducible: bool = False, **keywords: Any
) -> Any:
    options = {"freeze": freeze, "precision": precision, "reproducible": reproducible}
    return torch.compile(model, backend=compile_graph, options=options, **keywords)


def prepared(harness: Harness, model: Any, shape: Sequence[int], batch: int) -> tuple[Any, Any]:
    """The model and a random input, channels-last for images. Nothing is remembered from earlier races."""
    PLANS.clear()
    torch.compiler.reset()
    sizes = {one_of(axis, "--size", _IMAGE_AXES): size for axis, size in given.sizes(harness.options).items()}
    if len(shape) == 3:
        shape = shape[0], sizes.get("height", shape[1]), sizes.get("width", shape[2])
    x = torch.randn(harness.batch(batch), *shape)
    if x.dim() != 4:
        return model, x
    return model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)


def _announced(harness: Harness, model: Any, x: Any) -> tuple[Any, Any]:
    harness.report.say(f"{harness.subject}, input {tuple(x.shape)}, float32, {harness.machine}")
    return model, x


def _inference(harness: Harness, model: Any, x: Any) -> Runs:
    runs: Runs = {"pytorch": partial(model, x)}
    precision, keywords = harness.options.precision, given.arithmetic(harness.options)
    if set(harness.peers) - {"pytorch"}:
        plain = x.contiguous()
        runtimes = peers.onnx_runtimes(harness.peers, zoo.exported(model, plain), harness.threads, precision)
        runs |= {name: partial(_first_output, runtime, {"x": plain.numpy()}) for name, runtime in runtimes.items()}
    if not harness.options.inference:
        runs["convert"] = partial(convert(copy.deepcopy(model), **keywords), x)
        runs["compile"] = partial(compiled(model, False, **keywords), x)
    return runs | {"frozen": partial(compiled(model, True, **keywords), x)}


def _first_output(runtime: peers.Runtime, feeds: dict[str, Any]) -> Any:
    return torch.from_numpy(runtime(feeds)[0])


def training_step(model: Any, x: Any, labels: Any) -> Callable[[], Any]:
    optimiser = torch.optim.SGD(model.train().parameters(), lr=1e-4)

    def step() -> Any:
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def random_labels(model: Any, x: Any) -> Any:
    with torch.no_grad():
        _, classes, *pixels = model(x[:1]).shape
    return torch.randint(classes, (len(x), *pixels))


def _training(model: Any, x: Any, keywords: dict[str, Any]) -> Runs:
    labels = random_labels(model, x)
    ways: dict[str, Callable[[Any], Any]] = {
        "pytorch": lambda same: same,
        "convert": partial(convert, **keywords),
        "compile": partial(compiled, freeze=False, **keywords),
    }
    return {name: training_step(way(copy.deepcopy(model)), x, labels) for name, way in ways.items()}


def _compare(harness: Harness, runs: Runs, rounds: int, calls: int) -> None:
    """The first call compiles, and gives the result that is checked. Then each turn is the best of `calls`."""
    results = {}
    for name, run in runs.items():
        torch.manual_seed(0)  # so that dropout drops the same elements
        results[name] = run()
    differences = {name: float((result - results["pytorch"]).abs().max()) for name, result in results.items()}
    timed = {name: timing.BestOf(calls, run) for name, run in runs.items()}
    if "pytorch" not in harness.peers:
        del timed["pytorch"]
    race = harness.race(timed, rounds, timing.LONG_REST_SECONDS)
    for row in model_table.rows(
        harness, race, differences, model_table.TOLERANCE[harness.options.precision], by_round=True
    ):
        harness.report.add(row)
