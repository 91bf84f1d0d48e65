"""Times a whole ONNX model as a `Session`, beside ONNX Runtime and OpenVINO."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from convplan.bench import model_table, peers
from convplan.bench.harness import Harness
from convplan.layouts.checks import one_of
from convplan.layouts.errors import ConvPlanError
from convplan.tuning import timing
from convplan.workbench import options as given
from convplan.workbench.profiles import profile
from convplan.workbench.report import Row

_SLOWEST_SHOWN = 12  # steps
_TOLERANCE_IN_BYTES = 0.1  # the relative L2 difference allowed in 8 bits, where rounding another way moves a whole step


def run(harness: Harness, names: Sequence[str]) -> None:
    """`convplan bench onnx:NAME`: the zoo's models, exported from PyTorch."""
    from convplan.bench import zoo
    from convplan.onnx import Session

    dtype = _dtype(harness)
    for name in zoo.chosen(names):
        model, feeds, wanted = zoo_model(harness, name)
        runtimes = peers.onnx_runtimes(harness.peers, model, harness.threads, harness.options.precision)
        session = Session(model, threads=harness.threads, fallback=False, **given.arithmetic(harness.options))
        runtimes["convplan"] = partial(session.run, None)
        harness.subject = name
        harness.report.say(f"{name}, batch {harness.batch()}, {dtype}, {harness.machine}")
        # An 8-bit model's difference from the float model is shown, but has no limit.
        limit = model_table.TOLERANCE[harness.options.precision] if dtype == "float32" else None
        for row in _compare(harness, runtimes, feeds, wanted, limit):
            harness.report.add(row)
    model_table.show_mean(harness, "convplan")


def zoo_model(harness: Harness, name: str) -> tuple[bytes, list[dict[str, Any]], Any]:
    """A model in the type of --dtype, a few inputs, and the float model's outputs for the first."""
    import torch

    from convplan.bench import zoo

    module, shape = zoo.make(name)
    inputs = torch.randn(3, harness.batch(), *shape)
    model, feeds = zoo.exported(module, inputs[0]), [{"x": x} for x in inputs.numpy()]
    wanted = peers.on_onnx_runtime(model, harness.threads)(feeds[0])
    return _quantised(model, feeds) if _dtype(harness) == "uint8" else model, feeds, wanted


def _dtype(harness: Harness) -> str:
    return one_of(harness.options.dtype or "float32", "--dtype", ("float32", "uint8"))


def _quantised(model: bytes, feeds: Sequence[dict[str, Any]]) -> bytes:
    """The model in QDQ form, with unsigned activations and a scale for each output channel."""
    from onnxruntime import quantization

    samples = SimpleNamespace(get_next=partial(next, iter(feeds), None))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        file.write_bytes(model)
        quantization.quant_pre_process(file, file, skip_symbolic_shape=True)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(file, file, samples, per_channel=True, activation_type=unsigned)
        return file.read_bytes()


def _compare(
    harness: Harness, runtimes: Mapping[str, peers.Runtime], feeds: Sequence[Any], wanted: Any, limit: float | None
) -> Iterator[Row]:
    """Race the runtimes, cycling through `feeds`. `wanted` has the right outputs for the first feed, or is None."""
    results = {name: run(feeds[0]) for name, run in runtimes.items()}
    differences = {name: wanted and _difference(outputs, wanted) for name, outputs in results.items()}
    endless = itertools.cycle(feeds)
    runs = {name: lambda run=run: run(next(endless)) for name, run in runtimes.items()}
    race = harness.race(runs, rest=timing.LONG_REST_SECONDS)
    return model_table.rows(harness, race, differences, limit, by_round=False)


def time_file(harness: Harness, source: str, session: Any, feeds: dict[str, Any]) -> Row:
    """Time and check a user's model, and list its slowest steps. Returns the model's entry in the JSON."""
    runtimes = peers.onnx_runtimes(harness.peers, source, harness.threads, harness.options.precision)
    runtimes["convplan"] = partial(session.run, None)
    session.run(None, feeds)
    session.wait_until_compiled()
    wanted = runtimes["onnxruntime"](feeds) if "onnxruntime" in runtimes else None
    if wanted and _difference(runtimes["onnxruntime"](feeds), wanted) != 0:
        wanted = None  # the model draws random numbers, or returns no floats
    has_bytes = session._outline.has_bytes
    harness.subject, report = source, harness.report
    limit = _TOLERANCE_IN_BYTES if has_bytes else model_table.TOLERANCE[harness.options.precision]
    rows = _compare(harness, runtimes, [feeds], wanted, limit)
    shapes, pieces = {name: list(each.shape) for name, each in feeds.items()}, session.explain().partition("\n")[0]
    inputs = ", ".join(f"{name} of shape {shape}" for name, shape in shapes.items())
    report.say(f"{source} as a whole, on {inputs}: {pieces}")
    by_name = dict(zip(runtimes, rows, strict=True))
    for row in by_name.values():
        report.show(row)
    found = {key: by_name["convplan"][key] for key in ("correct", "difference", "ms", "disturbed")}
    found |= {f"{peer}_ms": by_name.get(peer, {}).get("ms") for peer in ("onnxruntime", "openvino")}
    found |= {"shapes": shapes, "pieces": pieces, "steps": []}
    with contextlib.suppress(ConvPlanError):  # no network runs, or not the same ones each time
        steps = profile(lambda: session.run(None, feeds), repeats=5)
        found |= {"steps": steps.rows, "disturbed": found["disturbed"] or steps.disturbed}
    for ms, what in _slowest(found["steps"], found["ms"]):
        report.say(f"{ms:9.3f} ms  {what}")
    report.say("")
    return found


def _slowest(steps: Sequence[Row], total_ms: float) -> Iterator[tuple[float, str]]:
    steps = sorted(steps, key=lambda row: -row["ms"])
    yield from ((row["ms"], f"{row['solver']:18}{row['work']}") for row in steps[:_SLOWEST_SHOWN])
    if others := steps[_SLOWEST_SHOWN:]:
        yield sum(row["ms"] for row in others), f"in {len(others)} more steps"
    yield max(total_ms - sum(row["ms"] for row in steps), 0), "in ONNX Runtime's pieces and in Python"


def _difference(ours: Sequence[Any], theirs: Sequence[Any]) -> float | None:
    """The largest relative L2 difference over the float outputs. None if no number was compared."""
    found = []
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(b, np.ndarray) and b.dtype.kind == "f":
            if a.shape != b.shape or (np.isfinite(a) != np.isfinite(b)).any():
                return 1.0
            a, b = (each[np.isfinite(each)].astype(float) for each in (a, b))
            if b.size:
                found.append(float(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)))
    return max(found, default=None)
