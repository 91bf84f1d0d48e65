"""Times ResNet-50 on convplan beside eager PyTorch and ONNX Runtime: `python -m convplan.torch.benchmark`."""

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
from convplan.torch.backend import compile_graph

_REST_SECONDS = 0.05  # lets the previous contender's spinning threads fall asleep
_TOLERANCE = 1e-3

Contenders = Mapping[str, Callable[[], Any]]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m convplan.torch.benchmark", description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-50", help="an image classifier: a name or a folder")
    parser.add_argument("--only", choices=["inference", "training"])
    parser.add_argument("--batch", type=int, help="default: 1 for inference, 8 for training")
    parser.add_argument("--size", type=int, default=224, help="height and width of the images")
    parser.add_argument("--rounds", type=int, help="default: 30 for inference, 7 for training")
    options = parser.parse_args(arguments)
    if not importlib.util.find_spec("transformers"):
        parser.error("the model comes from transformers: pip install transformers onnx onnxruntime")
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(options.model)
    model = model.to(memory_format=torch.channels_last)
    torch.manual_seed(0)
    for name, make, batch, rounds, runs in (("inference", _inference, 1, 30, 4), ("training", _training, 8, 7, 1)):
        if options.only in (None, name):
            PLANS.clear()  # as in a process of its own, which has no other batch's plans to start on
            images = torch.randn(options.batch or batch, 3, options.size, options.size)
            print(f"{name}, batch {len(images)}, float32, channels-last, {torch.get_num_threads()} threads")
            with torch.set_grad_enabled(name == "training"):
                _race(make(model, images.to(memory_format=torch.channels_last)), options.rounds or rounds, runs)


def _inference(model: Any, images: Any) -> Contenders:
    converted = convert(copy.deepcopy(model.eval()))
    compiled = torch.compile(model, backend=compile_graph, options={"freeze": False})
    frozen = torch.compile(model, backend=compile_graph, options={"freeze": True})
    found = {"eager": lambda: model(images).logits}
    if importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnx"):
        found["ONNX Runtime"] = _onnx_runtime(model, images)
    found["convert"] = lambda: converted(images).logits
    found["compile"] = lambda: compiled(images).logits
    found["frozen"] = lambda: frozen(images).logits
    return found


def _onnx_runtime(model: Any, images: Any) -> Callable[[], Any]:
    import onnxruntime

    exported = io.BytesIO()
    plain = images.contiguous()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (plain,), exported, input_names=["images"], dynamo=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported.getvalue(), settings, ["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, {"images": plain.numpy()})[0])


def _training(model: Any, images: Any) -> Contenders:
    labels = torch.randint(model.config.num_labels, (len(images),))

    def stepper(trained: Any) -> Callable[[], Any]:
        optimiser = torch.optim.SGD(trained.train().parameters(), lr=1e-4)

        def step() -> Any:
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(trained(images).logits, labels)
            loss.backward()
            optimiser.step()
            return loss.detach()

        return step

    return {"eager": stepper(copy.deepcopy(model)), "convert": stepper(convert(copy.deepcopy(model)))}


def _race(contenders: Contenders, rounds: int, runs: int) -> None:
    """They take turns. A turn's time is its best run, and each figure is a median over the rounds."""
    first = {name: run() for name, run in contenders.items()}
    errors = {name: float((result - first["eager"]).abs().max()) for name, result in first.items()}
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(_REST_SECONDS)
            turns[name].append(min(_seconds(run) for _ in range(runs)))
    peers = [name for name in turns if name in ("eager", "ONNX Runtime")]
    print("ms".rjust(23) + "".join(f"over {peer}".rjust(20) for peer in peers) + "difference".rjust(13))
    for name, times in turns.items():
        cells = "".join(f"{_speed_up(turns[peer], times):20.2f}" for peer in peers)
        print(f"{name:14}{1e3 * statistics.median(times):9.1f}{cells}{errors[name]:13.1e}")
    if not all(error < _TOLERANCE for error in errors.values()):
        raise SystemExit(f"a result differs from eager PyTorch's by more than {_TOLERANCE}")


def _speed_up(theirs: Sequence[float], ours: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
