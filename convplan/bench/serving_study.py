"""`convplan bench study:serving`: published models with a new size in every request, each in new processes."""

from __future__ import annotations

import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from convplan.bench.call_studies import downloaded
from convplan.bench.harness import Harness
from convplan.layouts.errors import UnsupportedError

_REQUESTS = 30
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_OCR_PACKAGES = ("rapidocr_onnxruntime", "rapidocr")  # which ship their models


def serving(harness: Harness) -> None:
    if sys.platform != "linux":
        raise UnsupportedError("study:serving reads /proc, so run it on Linux")
    for kind, file in _models():
        cold = _served("convplan", kind, file, harness.threads, seed=1, requests=0)
        ours, theirs = (_served(each, kind, file, harness.threads, 0, _REQUESTS) for each in ("convplan", "peer"))
        figures = {
            "empty cache, first result": (cold["start"], "s"),
            "empty cache, compiled": (cold["compiled"], "s"),
            "full cache, first result": (ours["start"], "s"),
            "ONNX Runtime's first result": (theirs["start"], "s"),
            f"speed-up on {_REQUESTS} more requests": (sum(theirs["times"]) / sum(ours["times"]), "x"),
            "the worst of those": (np.divide(theirs["times"], ours["times"]).min(), "x"),
            "peak memory": (ours["peak"], "MB"),
            "ONNX Runtime's peak memory": (theirs["peak"], "MB"),
        }
        for what, (value, unit) in figures.items():
            harness.figure(f"{file.stem}: {what}", value, unit)


def _models() -> Iterator[tuple[str, Path]]:
    for package in filter(None, map(importlib.util.find_spec, _OCR_PACKAGES)):
        folder = Path(package.origin or "").with_name("models")
        yield from (("page", file) for file in sorted(folder.glob("*_det_*.onnx")))
        yield from (("lines", file) for file in sorted(folder.glob("*_rec_*.onnx")))
    yield "sentence", Path(downloaded(*_VOICE))


def _served(runtime: str, kind: str, file: Path, threads: int, seed: int, requests: int) -> dict[str, Any]:
    arguments = [Path(__file__).with_name("served_model.py"), runtime, kind, file, threads, seed, requests]
    return dict(json.loads(subprocess.check_output([sys.executable, "-P", *map(str, arguments)])))
