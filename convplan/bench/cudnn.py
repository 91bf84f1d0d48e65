"""`python -m convplan.bench.cudnn`: whole networks' layers on a GPU, beside cuDNN through PyTorch."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from convplan.bench.pytorch_passes import PyTorchPasses
from convplan.bench.suites import SUITES
from convplan.execution.create import create_layer
from convplan.execution.layer import Layer
from convplan.layouts.errors import ConvPlanError
from convplan.memory.device import open_device
from convplan.oneshot.checked_call import RESULTS
from convplan.problem.conv_descriptor import ConvDescriptor

Run: TypeAlias = Callable[[], Any]


class Case(NamedTuple):
    suite: str
    keywords: dict[str, Any]  # of the descriptor
    channels_last: bool = True
    isa: str | None = None


_CASES = {
    "bfloat16": Case("resnet50", {"dtype": "bfloat16"}),
    "bfloat16-wgmma": Case("resnet50", {"dtype": "bfloat16"}, isa="sm_90a"),
    "tf32": Case("resnet50", {"tf32": True}),
    "float32": Case("resnet50", {}),
    "bfloat16-nchw": Case("resnet50", {"dtype": "bfloat16"}, channels_last=False),
    "tf32-nchw": Case("resnet50", {"tf32": True}, channels_last=False),
    "depthwise": Case("mobilenet", {"dtype": "bfloat16"}),
    "fused": Case("resnet50", {"dtype": "bfloat16", "scaled": True, "bias": True, "post_ops": ("add", "relu")}),
}
_ROUNDS, _RUNS = 5, 10


def _layer(case: Case, geometry: str) -> Layer:
    """It has PyTorch's own layouts, so both sides pay for whatever they rearrange."""
    layout = "channels_last" if case.channels_last else "channels_first"
    layouts = dict.fromkeys(("input_layout", "filter_layout", "output_layout"), layout)
    return create_layer(ConvDescriptor.parse(geometry, **case.keywords, **layouts), device="cuda", isa=case.isa)


def _contenders(torch: Any, layer: Layer, channels_last: bool) -> Iterator[tuple[str, Run, Run]]:
    """(pass, ours, cuDNN's) on the same data, once their results are seen to agree."""
    desc = layer.descriptor
    assert isinstance(desc, ConvDescriptor)
    torch.backends.cudnn.allow_tf32 = desc.tf32
    cudnn = PyTorchPasses(desc, "cuda", channels_last)
    x, w, dy = cudnn.input, cudnn.filter, cudnn.grad_output
    theirs: dict[str, Run] = {"fwd": cudnn.fwd, "bwd": cudnn.bwd, "upd": cudnn.upd}
    data = {"input": x, "filter": w, "grad_output": dy}
    if desc.post_ops:
        scale = torch.randn(desc.output_shape[1], 1, 1, dtype=x.dtype, device="cuda")
        bias = torch.randn_like(scale)
        data = {"input": x, "filter": w, "residual": dy, "scale": scale.flatten(), "bias": bias.flatten()}
        theirs["fwd"] = lambda: torch.addcmul(bias, cudnn.fwd(), scale).add_(dy).relu_()
    layer.bind(**{role: layer.tensor(role, values) if values.ndim == 1 else values for role, values in data.items()})
    for name in layer.passes:
        got = torch.full_like({"fwd": dy, "bwd": x, "upd": w}[name], torch.nan)
        layer.bind(**{RESULTS[name]: got})
        layer.execute(name)
        want = theirs[name]().float()
        error = float((got - want).norm() / want.norm())
        if not error < max(4 * torch.finfo(x.dtype).eps, 2e-3 if desc.tf32 else 1e-3):  # a NaN fails too
            raise ConvPlanError(f"{name} of {desc} differs from cuDNN's by {error:.2g}")
        yield name, partial(layer.execute, name), theirs[name]


def _graph(torch: Any, run: Run) -> Any:
    """Several runs as one CUDA graph, so that neither side is timed on its Python."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(_RUNS):
            run()
        graph.capture_end()
    return graph


def _race(torch: Any, runs: Sequence[Run]) -> list[float]:
    """The median milliseconds of each, taking turns."""
    graphs = [_graph(torch, run) for run in runs]
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(_ROUNDS):
        for graph, turns in zip(graphs, times, strict=True):
            start = torch.cuda.Event(enable_timing=True)
            stop = torch.cuda.Event(enable_timing=True)
            graph.replay()  # keeps the card busy while the timed one is enqueued
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            turns.append(start.elapsed_time(stop) / _RUNS)
    return [statistics.median(turns) for turns in times]


def _compare(torch: Any, name: str, batch: int) -> None:
    case = _CASES[name]
    entries = list(SUITES[case.suite].entries())
    with ThreadPoolExecutor() as pool:  # NVRTC lets other threads run
        layers = list(pool.map(partial(_layer, case), [f"mb{batch}{entry.geometry}" for entry in entries]))
    our_total = their_total = 0.0
    for entry, layer in zip(entries, layers, strict=True):
        with layer:
            for pass_name, *runs in _contenders(torch, layer, case.channels_last):
                ours, theirs = _race(torch, runs)
                our_total += ours * entry.repeats
                their_total += theirs * entry.repeats
                print(f"  {entry.name:24} {pass_name} {ours:8.3f} ms, cuDNN {theirs:8.3f} ms, {theirs / ours:5.2f}x")
        torch.cuda.empty_cache()  # or each graph's memory would stay reserved
    print(f"{name}: {our_total:.2f} ms, cuDNN {their_total:.2f} ms, {their_total / our_total:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=_CASES, help="may be repeated; by default, all")
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()
    try:
        target = open_device("cuda").target()
        import torch
    except (ConvPlanError, ImportError) as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("this PyTorch has no CUDA; install a build that has")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}: {target}; cuDNN {torch.backends.cudnn.version()}")
    failed = False
    for name in options.case or [name for name, case in _CASES.items() if case.isa in (None, f"{target.isa}a")]:
        try:
            _compare(torch, name, options.batch)
        except ConvPlanError as error:
            print(f"{name} failed: {error}")
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
