"""What `bench --threads 1,8,16` runs: layers, a session or a PyTorch model, planned anew for each number of threads."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from convplan.bench import peers, sessions
from convplan.bench.harness import Harness
from convplan.bench.projection import Part
from convplan.execution.create import create_layer
from convplan.planning.explore import target_of
from convplan.problem.kinds import operation_of
from convplan.tuning.trial_tensors import TrialTensors
from convplan.workbench import options as given

Runs = dict[str, Callable[[], object]]


class Subject(NamedTuple):
    name: str
    ours: Callable[[int], list[Part]]  # given the threads
    theirs: Callable[[int], Runs] = lambda threads: {}  # by peer


def layers(harness: Harness, source: str) -> Iterator[Subject]:
    """All the passes of a source's layers, each as often as it occurs."""
    options = harness.options
    work, keywords = given.work(source, options), given.choosing_keywords(options)
    trials: dict[int, TrialTensors] = {}  # layouts do not depend on the plan, so all plans share their tensors

    def ours(threads: int) -> list[Part]:
        parts, keywords["threads"] = [], threads
        for number, (named, name) in enumerate(work):
            layer = create_layer(named.descriptor, passes=name, **keywords)
            if number not in trials:
                roles = operation_of(named.descriptor).roles(target_of("cpu", options.isa))
                trials[number] = TrialTensors(layer, name, roles, options.input_density)
            layer.bind(**trials[number].tensors)
            size = sum(tensor.data.nbytes for tensor in trials[number].tensors.values())
            parts += [Part(partial(layer.execute, name), f"{name} of {named.name}", size)] * named.repeats
        return parts

    yield Subject(source, ours)


def onnx_file(harness: Harness, source: str) -> Iterator[Subject]:
    from convplan.onnx import Session

    feeds = Session(source)._main.inputs.examples(given.sizes(harness.options), harness.batch())
    yield _as_session(harness, source, source, feeds)


def zoo_sessions(harness: Harness, source: str) -> Iterator[Subject]:
    from convplan.bench import zoo

    for name in zoo.chosen([source.removeprefix("onnx:")]):
        model, feeds, _ = sessions.zoo_model(harness, name)
        yield _as_session(harness, name, model, feeds[0])


def torch_models(harness: Harness, source: str) -> Iterator[Subject]:
    """The frozen model for fwd, and a training step under the compile back end for bwd or upd."""
    import torch

    from convplan.bench import torch_models, zoo

    passes, options = given.passes(harness.options), given.arithmetic(harness.options)

    def on_threads(threads: int, run: Callable[[], object]) -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)  # the back end plans for PyTorch's number
        try:
            run()
        finally:
            torch.set_num_threads(before)

    def subject(name: str, compiled: Callable[[], object], eager: Callable[[], object]) -> Subject:
        return Subject(
            name,
            lambda threads: [Part(partial(on_threads, threads, compiled))],
            lambda threads: {"pytorch": partial(on_threads, threads, eager)} if "pytorch" in harness.peers else {},
        )

    for name in zoo.chosen([source.removeprefix("torch:")]):
        model, shape = zoo.make(name)
        # PyTorch compiles again for each number of threads, and by default stops after eight.
        with torch._dynamo.config.patch(recompile_limit=256):
            if "fwd" in passes:
                model, x = torch_models.prepared(harness, model, shape, batch=1)
                with torch.no_grad():
                    yield subject(name, partial(torch_models.compiled(model, True, **options), x), partial(model, x))
            if "bwd" in passes or "upd" in passes:
                model, x = torch_models.prepared(harness, model, shape, batch=8)
                ways = torch_models.compiled(copy.deepcopy(model), False, **options), model
                labels = torch_models.random_labels(model, x)
                yield subject(f"{name}, training", *(torch_models.training_step(way, x, labels) for way in ways))


def _as_session(harness: Harness, name: str, model: Any, feeds: dict[str, Any]) -> Subject:
    from convplan.onnx import Session

    options = harness.options

    def ours(threads: int) -> list[Part]:
        session = Session(model, threads=threads, algorithm=options.algorithm, **given.arithmetic(options))
        session.run(None, feeds)
        session.wait_until_compiled()
        return [Part(partial(session.run, None, feeds))]

    def theirs(threads: int) -> Runs:
        runtimes = peers.onnx_runtimes(harness.peers, model, threads, options.precision)
        return {peer: partial(runtime, feeds) for peer, runtime in runtimes.items()}

    return Subject(name, ours, theirs)
