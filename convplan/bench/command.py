"""The `bench` command: finds the benchmark that the arguments name, sets it up and runs it."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

from convplan.bench import layer_table, peers, scaling
from convplan.bench.harness import Harness
from convplan.layouts.errors import DescriptorError, shown
from convplan.tuning.other_programs import BUSY
from convplan.workbench.report import Report

_LAYERS_NAMED = 5  # in the warning about a busy machine


class Benchmark(NamedTuple):
    """A benchmark other than the table of layers. Its module is imported only when it runs, as most need PyTorch."""

    function: str  # in convplan.bench. It takes the harness and the names, or for a study just the harness
    about: str
    options: str = ""  # the command's options that it uses; any other is refused
    peers: tuple[str, ...] = ()
    cache: str = "usual"  # "off" or "empty" where the kernel cache would hide the time that compiling takes


BENCHMARKS = {
    "torch:": Benchmark(
        "torch_models:run",
        "whole PyTorch models: all, or one such as resnet50",
        "threads rounds batch size passes inference precision reproducible",
        ("pytorch", "onnxruntime", "openvino"),
    ),
    "onnx:": Benchmark(
        "sessions:run",
        "the same models, as ONNX sessions",
        "threads rounds batch dtype precision reproducible",
        ("onnxruntime", "openvino"),
    ),
    "cudnn:": Benchmark("cudnn:run", "layers on a GPU beside cuDNN: all, or a case such as tf32", "rounds batch"),
    "cliffs:": Benchmark("cliffs:run", "unusually slow layers: all, or families such as kh1", "threads rounds"),
    "study:overheads": Benchmark("layer_studies:overheads", "create_layer, and execute on a tiny layer", cache="off"),
    "study:conversion": Benchmark("conversion_study:conversion", "changes of layout and type, beside NumPy"),
    "study:threads": Benchmark("layer_studies:threads", "two threads beside one"),
    "study:types": Benchmark("layer_studies:types", "narrow floats beside float32"),
    "study:fusion": Benchmark("layer_studies:fusion", "what fused post-ops cost and save"),
    "study:screening": Benchmark("layer_studies:screening", "the cost of keeping Winograd's algorithm accurate"),
    "study:growth": Benchmark("layer_studies:growth", "ten times the batch or the image area"),
    "study:density": Benchmark("layer_studies:density", "time against the share of non-zero inputs"),
    "study:oneshot": Benchmark("call_studies:oneshot", "one-shot calls on changing shapes", cache="off"),
    "study:oneshot-memory": Benchmark("call_studies:memory", "memory after 2,000 filter shapes", cache="off"),
    "study:startup": Benchmark("call_studies:startup", "from import to ResNet-50's first result"),
    "study:serving": Benchmark("serving_study:serving", "sessions as a service runs them", "threads", cache="empty"),
    "study:cuts": Benchmark(
        "cut_study:cuts", "what a session's networks save, and their cuts cost", "threads", cache="off"
    ),
    "study:shipping": Benchmark("shipping_study:shipping", "ResNet-50 from a saved file, and in C", "threads"),
    "study:streams": Benchmark("stream_study:streams", "audio models in chunks, beside whole signals", "threads"),
    "study:training-step": Benchmark("step_study:training_step", "one native step beside PyTorch's", "threads"),
    "study:voice": Benchmark("call_studies:voice", "a Piper voice on changing lengths", "threads", cache="empty"),
    "study:text": Benchmark("call_studies:text", "MiniLM on changing lengths", "threads", cache="empty"),
    "study:torch-pool": Benchmark("torch_studies:pool", "a converted model on PyTorch's threads and on ours"),
    "study:torch-sizes": Benchmark("torch_studies:sizes", "PyTorch models on changing sizes", cache="empty"),
    "study:torch-ranges": Benchmark("torch_studies:ranges", "a range of sizes beside a fixed size", cache="empty"),
}


def bench(options: Namespace) -> int:
    kinds = {_kind(source) for source in options.layers}
    if len(kinds) > 1:
        raise DescriptorError(f"{shown(options.layers)} have different tables; run one command for each kind")
    (kind,) = kinds
    counts, has_several = options.threads, isinstance(options.threads, list)
    if has_several:
        options.threads = None
    elif options.barrier != options.default_of("barrier") or options.bandwidth is not None:
        raise DescriptorError("--barrier and --bandwidth are for a projection; give several --threads, such as 1,8,16")
    with Report(options.style) as report:
        harness = Harness(options, report)
        if has_several:
            scaling.run(harness, kind, counts)
        elif kind == "study:":
            for source in options.layers:
                _run(harness, source)
        elif kind:
            _run(harness, kind, [source.removeprefix(kind) for source in options.layers])
        else:
            layer_table.run(harness)
    if names := list(dict.fromkeys(harness.disturbed)):
        warnings.warn(
            f"{BUSY} in {len(harness.disturbed)} of the timings ({', '.join(names[:_LAYERS_NAMED])}), whose speeds and "
            "ratios can be off many times over; repeat them when the machine is idle",
            stacklevel=2,
        )
    return int(harness.has_failed)


def _kind(source: str) -> str:
    """The prefix of a benchmark, such as "torch:", or "" for layers."""
    prefix = "".join(source.partition(":")[:2])
    if prefix == "study:" and source not in BENCHMARKS:
        studies = [name for name in BENCHMARKS if name.startswith(prefix)]
        raise DescriptorError(f"there is no {shown(source)}; use {', '.join(studies)}")
    return prefix if prefix in (*BENCHMARKS, "study:") else ""


def _run(harness: Harness, name: str, *arguments: list[str]) -> None:
    benchmark, options = BENCHMARKS[name], harness.options
    harness.refuse_options_but(benchmark.options, name.rstrip(":"))
    harness.peers = peers.chosen(options, benchmark.peers)
    if name.startswith("study:"):
        harness.begin_study(name)
    with peers.importing_for(name.rstrip(":")), _kernel_cache(benchmark.cache):
        pkgutil.resolve_name(f"convplan.bench.{benchmark.function}")(harness, *arguments)


@contextlib.contextmanager
def _kernel_cache(state: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        changes = {"usual": {}, "off": {"CONVPLAN_CACHE_MB": "0"}, "empty": {"CONVPLAN_CACHE_DIR": folder}}[state]
        before = os.environ.copy()
        os.environ.update(changes)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)
