"""`convplan bench study:shipping`: a model from a saved file and in a C program, beside ONNX Runtime."""

from __future__ import annotations

import ctypes
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from convplan.bench.harness import Harness
from convplan.layouts.errors import UnsupportedError
from convplan.shipping.loading import load
from convplan.tuning import timing

_MODEL = "resnet50"
_PROCESSES = 9  # of each kind
_FIRST_RESULT_IN_C = """#include <stdlib.h>
#include "net.h"
int main(void) {
    net *model;
    int64_t in, out;
    net_shape(NULL, net_inputs(), NULL, &in), net_shape(NULL, net_outputs(), NULL, &out);
    if (net_open("net.weights", 0, &model)) return 1;
    return net_run(model, NULL, (const void *[]){calloc(in, 1)}, (void *[]){malloc(out)});
}
"""
_OPENING = {
    "the saved file": "import convplan; session = convplan.load('model.cvp')",
    "ONNX Runtime": "import onnxruntime as o; how = o.SessionOptions(); how.intra_op_num_threads = {threads}; "
    "session = o.InferenceSession('model.onnx', how)",
}
_RUNNING = "import numpy; session.run(None, {'x': numpy.zeros(session.get_inputs()[0].shape, 'float32')})"


def shipping(harness: Harness) -> None:
    import torch

    from convplan.bench import zoo

    if not shutil.which("cc"):
        raise UnsupportedError("study:shipping builds a C program; install a C compiler as cc")
    module, shape = zoo.make(_MODEL)
    x = torch.randn(1, *shape)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.onnx").write_bytes(zoo.exported(module, x))
        (folder / "main.c").write_text(_FIRST_RESULT_IN_C)
        compiling = [sys.executable, "-m", "convplan", "compile", "model.onnx", "--threads", str(harness.threads)]
        for command in (compiling, [*compiling, "--c", "."]):
            _seconds(command, folder)
        for options in (["main.c", "-o", "main"], ["-shared", "-o", "net.so"]):
            _seconds(["cc", *options, "net.o", "-lpthread", "-lm"], folder)
        _first_results(harness, folder)
        _later_results(harness, folder, x.numpy())


def _first_results(harness: Harness, folder: Path) -> None:
    commands = {
        name: [sys.executable, "-c", f"{text.format(threads=harness.threads)}; {_RUNNING}"]
        for name, text in _OPENING.items()
    }
    commands["the C program"] = ["./main"]
    times: dict[str, list[float]] = {name: [] for name in commands}
    # Python's modules are compiled to bytecode, as pip leaves them. The first process of each kind does that.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    for _ in range(1 + _PROCESSES):
        for name, command in commands.items():
            with tempfile.TemporaryDirectory() as empty:
                times[name].append(_seconds(command, folder, CONVPLAN_CACHE_DIR=empty, **bytecode))
    for name, seconds in times.items():
        harness.figure(f"a whole process with one result, from {name}", statistics.median(seconds[1:]), "s")


def _later_results(harness: Harness, folder: Path, x: Any) -> None:
    session = load(folder / "model.cvp")
    library, model = ctypes.CDLL(str(folder / "net.so")), ctypes.c_void_p()
    (wanted,) = session.run(None, {"x": x})
    y = np.empty_like(wanted)
    if code := library.net_open(bytes(folder / "net.weights"), 0, ctypes.byref(model)):
        raise UnsupportedError(f"net_open gave the code {code}")
    lists = [ctypes.pointer(ctypes.c_void_p(each.ctypes.data)) for each in (x, y)]
    runs = {"session": partial(session.run, None, {"x": x}), "C": partial(library.net_run, model, None, *lists)}
    turns = harness.race(runs, rounds=41).turns
    library.net_close(model)
    harness.figure("the time of a run in C, over the session's", timing.ratio(turns["C"], turns["session"]))
    harness.figure("the largest difference between their results", np.abs(y - wanted).max(), "")


def _seconds(command: Sequence[str], folder: Path, **environment: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - start
