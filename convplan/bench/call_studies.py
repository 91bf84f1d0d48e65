"""`convplan bench study:NAME` on first calls and changing shapes: one-shot calls, start-up and ONNX sessions."""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from convplan.bench import peers
from convplan.bench.harness import Harness
from convplan.layouts.errors import UnsupportedError
from convplan.oneshot import conv
from convplan.tuning import timing

_FILTER_SHAPES = [(outputs, inputs, 1) for inputs, outputs in itertools.product(range(1, 41), range(1, 51))]
_LENGTHS = 300  # that one-shot calls are timed on
_PROCESSES = 7  # that start-up is timed in, with an empty cache and again with a full one


def oneshot(harness: Harness) -> None:
    tiny = min(_conv_seconds((1, 1, 4), (1, 1, 2)) for _ in range(3000))
    harness.figure("a tiny call", 1e6 * tiny, "us")
    first, *others = [_conv_seconds((batch, 64, 8, 8), (64, 64, 3, 3), padding=1) for batch in range(1, 17)]
    harness.figure("a 3x3 layer's first batch size", 1e3 * first, "ms")
    harness.figure("each of its next 15 batch sizes", 1e3 * statistics.median(others), "ms")
    seconds = partial(_conv_seconds, filter_shape=(128, 128, 7), padding=3, padding_mode="reflect")
    changing = [seconds((1, 128, length)) / length for length in _lengths(1000, 8000, _LENGTHS)]
    fixed = statistics.median(seconds((1, 128, 4500), plan="heuristic") for _ in range(50)) / 4500
    for average in (statistics.median, statistics.mean):
        what = f"{average.__name__} time per sample on {_LENGTHS} lengths, over a fixed length's"
        harness.figure(what, average(changing) / fixed)


def memory(harness: Harness) -> None:
    if sys.platform != "linux":
        raise UnsupportedError("study:oneshot-memory reads /proc, so run it on Linux")
    for count, shape in enumerate(_FILTER_SHAPES, 1):
        _conv_seconds((1, shape[1], 8), shape)
        if count % (len(_FILTER_SHAPES) // 4) == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            harness.figure(f"resident after {count} filter shapes", pages * os.sysconf("SC_PAGESIZE") / 1e6, "MB")


def startup(harness: Harness) -> None:
    command = [sys.executable, "-P", str(Path(__file__).with_name("first_result.py"))]
    times: dict[str, list[float]] = {"an empty": [], "a full": []}
    for _ in range(_PROCESSES):
        with tempfile.TemporaryDirectory() as folder:
            for seconds in times.values():
                seconds.append(float(subprocess.check_output(command, env=os.environ | {"CONVPLAN_CACHE_DIR": folder})))
    for cache, seconds in times.items():
        harness.figure(f"ResNet-50 from import to first result, with {cache} cache", statistics.median(seconds), "s")


def voice(harness: Harness) -> None:
    rng, scales = np.random.default_rng(0), np.array([0, 1, 0], "float32")  # no noise, so the audio can be compared
    phonemes = [rng.integers(4, 60, (1, length)) for length in _lengths(30, 150, 21)]
    feeds = [{"input": each, "input_lengths": np.array([each.size]), "scales": scales} for each in phonemes]
    _serve_model(harness, "rhasspy/piper-voices", "en/en_GB/cori/high/en_GB-cori-high.onnx", feeds)


def text(harness: Harness) -> None:
    rng = np.random.default_rng(0)
    tokens = [rng.integers(1000, 20000, (1, length)) for length in _lengths(32, 256, 101)]
    feeds = [{"input_ids": t, "attention_mask": np.ones_like(t), "token_type_ids": np.zeros_like(t)} for t in tokens]
    _serve_model(harness, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", feeds)


def serve(
    harness: Harness,
    label: str,
    runs: Mapping[str, Callable[[Any], Any]],
    inputs: Sequence[Any],
    cold: int,
    rest: float,
) -> None:
    """Call "convplan" and "peer" once on each input. The first `cold` calls compile, and are reported apart."""
    results: dict[str, list[Any]] = {name: [] for name in runs}

    def call(name: str) -> None:
        results[name].append(runs[name](inputs[len(results[name])]))

    contenders = {name: timing.BestOf(1, partial(call, name)) for name in runs}
    # The processes that help to compile would count as other programs, so these rounds are not watched.
    first = dict(zip(runs, timing.take_turns(list(contenders.values()), cold, rest=rest), strict=True))
    for number, seconds in enumerate(first["convplan"], 1):
        harness.figure(f"{label}: call {number}", seconds, "s")
    turns = harness.race(contenders, len(inputs) - cold, rest).turns
    ours, theirs = np.array(turns["convplan"]), np.array(turns["peer"])
    harness.figure(f"{label}: speed-up on {len(ours)} more sizes", theirs.sum() / ours.sum())
    harness.figure(f"{label}: the worst of those", min(theirs / ours))
    pairs = zip(results["convplan"], results["peer"], strict=True)
    differences = [abs(a - b).max() for a, b in pairs if a.shape == b.shape]
    if others := len(inputs) - len(differences):  # a voice rounds its durations up, and one may lie at a tie
        harness.report.say(f"{label}: {others} of the results differ in their shape, and are not compared")
    harness.figure(f"{label}: largest difference of the results", max(differences), "")


def downloaded(repository: str, path: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(repository, path))
    except OSError as error:
        raise UnsupportedError(f"{repository} cannot be downloaded ({error}); check the network") from None


def _serve_model(harness: Harness, repository: str, path: str, feeds: Sequence[dict[str, Any]]) -> None:
    from convplan.onnx import Session

    file = downloaded(repository, path)
    session, peer = Session(file, threads=harness.threads), peers.on_onnx_runtime(file, harness.threads)
    runs = {"convplan": lambda feed: session.run(None, feed)[0], "peer": lambda feed: peer(feed)[0]}
    start = time.perf_counter()
    runs["convplan"](feeds[0])
    session.wait_until_compiled()
    harness.figure("from the first call until it is compiled", time.perf_counter() - start, "s")
    serve(harness, "beside ONNX Runtime", runs, feeds[1:], cold=0, rest=timing.LONG_REST_SECONDS)
    harness.report.say(session.explain().partition("\n")[0])


def _lengths(least: int, end: int, count: int) -> list[int]:
    """Different lengths, in a random order that is the same in every run."""
    return [int(each) for each in np.random.default_rng(0).permutation(np.arange(least, end))[:count]]


def _conv_seconds(input_shape: tuple[int, ...], filter_shape: tuple[int, ...], **keywords: Any) -> float:
    x, w = np.ones(input_shape, "float32"), np.ones(filter_shape, "float32")
    return timing.BestOf(1, partial(conv, x, w, **keywords)).turn()
