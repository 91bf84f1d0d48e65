"""Serves one model in this new process, and prints its figures as JSON. `serving_study.py` runs it as a script.

The arguments are the runtime, the kind of request, the model's file, the threads, a seed and the number of requests.
"""

from __future__ import annotations

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np


def request(kind: str, rng: np.random.Generator) -> dict[str, Any]:
    if kind == "page":
        return {"x": rng.random((1, 3, *32 * rng.integers(10, 31, 2)), np.float32)}
    if kind == "lines":
        return {"x": rng.random((rng.integers(1, 7), 3, 48, rng.integers(200, 1200)), np.float32)}
    length, no_noise = rng.integers(15, 300), np.array([0, 1, 0], np.float32)
    return {"input": rng.integers(14, 60, (1, length)), "input_lengths": np.array([length]), "scales": no_noise}


def opened(runtime: str, file: str, threads: int) -> Any:
    if runtime == "convplan":
        import convplan.onnx

        return convplan.onnx.Session(file, threads=threads)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(file, options)


def serve(runtime: str, kind: str, file: str, threads: int, seed: int, requests: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    feeds, start = request(kind, rng), time.perf_counter()
    session = opened(runtime, file, threads)
    session.run(None, feeds)
    found: dict[str, Any] = {"start": time.perf_counter() - start, "times": []}
    if runtime == "convplan":
        session.wait_until_compiled()
        found["compiled"] = time.perf_counter() - start
    for _ in range(requests):
        feeds, start = request(kind, rng), time.perf_counter()
        session.run(None, feeds)
        found["times"].append(time.perf_counter() - start)
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return found | {"peak": int(kilobytes) / 1024}


if __name__ == "__main__":
    runtime, kind, file, *numbers = sys.argv[1:]
    print(json.dumps(serve(runtime, kind, file, *map(int, numbers))))
