"""Times whole models beside eager PyTorch, ONNX Runtime and OpenVINO: `python -m convplan.torch.benchmark`."""

from __future__ import annotations

import argparse
import copy
import importlib.util
import io
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from convplan.oneshot.cache import PLANS
from convplan.torch import convert
from convplan.torch.compile.backend import compile_graph
from convplan.tuning.other_programs import BUSY, Watch

_REST_SECONDS = 0.2  # lets the previous contender's spinning threads fall asleep
_TOLERANCE = 1e-3
_PEERS = ("eager", "ONNX Runtime", "OpenVINO")

Contenders = Mapping[str, Callable[[], Any]]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m convplan.torch.benchmark", description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-50", help="an image classifier: a name or a folder")
    parser.add_argument("--suite", action="store_true", help="in place of --model: the inference of seven models")
    parser.add_argument("--only", choices=["inference", "training"])
    parser.add_argument("--batch", type=int, help="default: 1 for inference, 8 for training")
    parser.add_argument("--size", type=int, default=224, help="height and width of the images")
    parser.add_argument("--rounds", type=int, help="default: 30 for inference, 7 for training")
    options = parser.parse_args(arguments)
    if not importlib.util.find_spec("transformers"):
        parser.error("the model comes from transformers: pip install transformers onnx onnxruntime openvino")
    if options.suite:
        _suite(options.batch or 1, options.rounds or 15)
        return
    from convplan.torch.benchmark_models import pretrained

    model = pretrained(options.model).to(memory_format=torch.channels_last)
    torch.manual_seed(0)
    for name, make, batch, rounds, runs in (("inference", _inference, 1, 30, 4), ("training", _training, 8, 7, 1)):
        if options.only in (None, name):
            PLANS.clear()  # as in a process of its own, which has met no other batch
            torch.compiler.reset()
            images = torch.randn(options.batch or batch, 3, options.size, options.size)
            print(f"{name}, batch {len(images)}, float32, channels-last, {torch.get_num_threads()} threads")
            with torch.set_grad_enabled(name == "training"):
                contenders = make(model, images.to(memory_format=torch.channels_last))
                _print_race(contenders, options.rounds or rounds, runs)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _suite(batch: int, rounds: int) -> None:
    from convplan.torch.benchmark_models import SUITE

    print(f"inference with freeze=True, batch {batch}, float32, {torch.get_num_threads()} threads; ms")
    ratios: list[float] = []
    for name, (make, shape) in SUITE.items():
        torch.manual_seed(0)
        torch.compiler.reset()
        model, x = make().eval(), torch.randn(batch, *shape)
        if x.dim() == 4:
            model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
        turns, _ = _race({**_peers(model, x), "convplan": _compiled(model, x, freeze=True)}, rounds, runs=4)
        if not ratios:
            print(" " * 16 + "".join(each.rjust(14) for each in (*turns, "over the best")))
        ratios.append(min(_speed_up(turns[peer], turns["convplan"]) for peer in turns if peer in _PEERS))
        cells = "".join(f"{1e3 * statistics.median(times):14.1f}" for times in turns.values())
        print(f"{name:16}{cells}{ratios[-1]:14.2f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}")


def _inference(model: Any, images: Any) -> Contenders:
    converted = convert(copy.deepcopy(model.eval()))
    ours = {"compile": _compiled(model, images, freeze=False), "frozen": _compiled(model, images, freeze=True)}
    return {**_peers(model, images), "convert": lambda: converted(images), **ours}


def _compiled(model: Any, x: Any, freeze: bool) -> Callable[[], Any]:
    fast = torch.compile(model, backend=compile_graph, options={"freeze": freeze})
    return lambda: fast(x)


def _peers(model: Any, x: Any) -> Contenders:
    """Those that are installed."""
    found = {"eager": lambda: model(x)}
    if importlib.util.find_spec("onnx"):
        exported, plain = io.BytesIO(), x.contiguous()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (plain,), exported, input_names=["x"], dynamo=False)
        if importlib.util.find_spec("onnxruntime"):
            found["ONNX Runtime"] = _onnx_runtime(exported.getvalue(), plain.numpy())
        if importlib.util.find_spec("openvino"):
            found["OpenVINO"] = _openvino(exported.getvalue(), plain.numpy())
    return found


def _onnx_runtime(exported: bytes, x: Any) -> Callable[[], Any]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported, settings, ["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, {"x": x})[0])


def _openvino(exported: bytes, x: Any) -> Callable[[], Any]:
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(core.read_model(exported), "CPU", settings).create_infer_request()
    return lambda: torch.from_numpy(request.infer([x], share_inputs=True)[0])


def _training(model: Any, images: Any) -> Contenders:
    labels = torch.randint(model.classifier.config.num_labels, (len(images),))

    def stepper(trained: Any) -> Callable[[], Any]:
        optimiser = torch.optim.SGD(trained.train().parameters(), lr=1e-4)

        def step() -> Any:
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(trained(images), labels)
            loss.backward()
            optimiser.step()
            return loss.detach()

        return step

    ways = {"eager": lambda same: same, "convert": convert, "compile": torch.compile(backend=compile_graph)}
    return {name: stepper(way(copy.deepcopy(model))) for name, way in ways.items()}


def _race(contenders: Contenders, rounds: int, runs: int) -> tuple[dict[str, list[float]], dict[str, float]]:
    """They take turns. Returns the best run of each turn, and how far each result is from eager PyTorch's."""
    first = {name: run() for name, run in contenders.items()}
    errors = {name: float((result - first["eager"]).abs().max()) for name, result in first.items()}
    if not all(error < _TOLERANCE for error in errors.values()):
        raise SystemExit(f"a result differs from eager PyTorch's by more than {_TOLERANCE}: {errors}")
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    watch = Watch(torch.get_num_threads())
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(_REST_SECONDS)
            turns[name].append(min(_seconds(run) for _ in range(runs)))
    if watch.is_disturbed():
        print(f"DISTURBED: {BUSY}, so the next figures are unreliable, as is any mean of them")
    return turns, errors


def _print_race(contenders: Contenders, rounds: int, runs: int) -> None:
    turns, errors = _race(contenders, rounds, runs)
    peers = [name for name in turns if name in _PEERS]
    print("ms".rjust(23) + "".join(f"over {peer}".rjust(20) for peer in peers) + "difference".rjust(13))
    for name, times in turns.items():
        cells = "".join(f"{_speed_up(turns[peer], times):20.2f}" for peer in peers)
        print(f"{name:14}{1e3 * statistics.median(times):9.1f}{cells}{errors[name]:13.1e}")


def _speed_up(theirs: Sequence[float], ours: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
