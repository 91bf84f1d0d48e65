"""`python -m convplan.bench.cudnn`: whole networks' layers on a GPU, beside cuDNN through PyTorch."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from convplan.bench.pytorch_passes import PyTorchPasses
from convplan.bench.suites import SUITES
from convplan.execution.create import create_layer
from convplan.layouts.errors import ConvPlanError
from convplan.memory.device import open_device
from convplan.oneshot.checked_call import RESULTS
from convplan.problem.conv_descriptor import ConvDescriptor

Run: TypeAlias = Callable[[], Any]

_FUSED = {"scaled": True, "bias": True, "post_ops": ("add", "relu")}
# name: (suite, descriptor keywords)
_CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "bfloat16": ("resnet50", {"dtype": "bfloat16"}),
    "float32": ("resnet50", {}),
    "depthwise": ("mobilenet", {"dtype": "bfloat16"}),
    "fused": ("resnet50", {"dtype": "bfloat16", **_FUSED}),
}
_ROUNDS, _RUNS = 5, 10


def _contenders(torch: Any, desc: ConvDescriptor) -> Iterator[tuple[str, Run, Run]]:
    """(pass, ours, cuDNN's) on the same data, once their results are seen to agree."""
    layer = create_layer(desc, device="cuda")
    cudnn = PyTorchPasses(desc, "cuda")
    x, w, dy = cudnn.input, cudnn.filter, cudnn.grad_output
    theirs: dict[str, Run] = {"fwd": cudnn.fwd, "bwd": cudnn.bwd, "upd": cudnn.upd}
    data = {"input": x, "filter": w, "grad_output": dy}
    if desc.post_ops:
        scale = torch.randn(desc.output_shape[1], 1, 1, dtype=x.dtype, device="cuda")
        bias = torch.randn_like(scale)
        data = {"input": x, "filter": w, "residual": dy, "scale": scale.flatten(), "bias": bias.flatten()}
        theirs["fwd"] = lambda: torch.addcmul(bias, cudnn.fwd(), scale).add_(dy).relu_()
    layer.bind(**{role: layer.tensor(role, values) for role, values in data.items()})
    for name in layer.passes:
        result = layer.tensor(RESULTS[name])
        layer.bind(**{RESULTS[name]: result})
        layer.execute(name)
        got = torch.from_numpy(result.numpy().astype("float32")).cuda()
        want = theirs[name]().float()
        error = float((got - want).norm() / want.norm())
        if not error < max(4 * torch.finfo(x.dtype).eps, 1e-3):  # a NaN fails too
            raise ConvPlanError(f"{name} of {desc} differs from cuDNN's by {error:.2g}")
        yield name, partial(layer.execute, name), theirs[name]


def _race(torch: Any, runs: Sequence[Run]) -> list[float]:
    """The median milliseconds of each, taking turns."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(_ROUNDS):
        for run, turns in zip(runs, times, strict=True):
            start = torch.cuda.Event(enable_timing=True)
            stop = torch.cuda.Event(enable_timing=True)
            start.record()
            for _ in range(_RUNS):
                run()
            stop.record()
            stop.synchronize()
            turns.append(start.elapsed_time(stop) / _RUNS)
    return [statistics.median(turns) for turns in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=_CASES, help="may be repeated; by default, all")
    parser.add_argument("--batch", type=int, default=128)
    options = parser.parse_args()
    try:
        target = open_device("cuda").target()
        import torch
    except (ConvPlanError, ImportError) as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("this PyTorch has no CUDA; install a build that has")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    print(f"{torch.cuda.get_device_name()}: {target}; cuDNN {torch.backends.cudnn.version()}")
    for case in options.case or _CASES:
        suite, keywords = _CASES[case]
        our_total = their_total = 0.0
        for entry in SUITES[suite].entries():
            desc = ConvDescriptor.parse(f"mb{options.batch}{entry.geometry}", **keywords)
            for name, *runs in _contenders(torch, desc):
                ours, theirs = _race(torch, runs)
                our_total += ours * entry.repeats
                their_total += theirs * entry.repeats
                print(f"  {entry.name:24} {name} {ours:8.3f} ms, cuDNN {theirs:8.3f} ms, {theirs / ours:5.2f}x")
        print(f"{case}: {our_total:.2f} ms, cuDNN {their_total:.2f} ms, {their_total / our_total:.2f}x")


if __name__ == "__main__":
    main()
