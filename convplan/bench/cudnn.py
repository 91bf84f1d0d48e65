"""`convplan bench cudnn:NAME`: whole networks' layers on a GPU, beside cuDNN through PyTorch."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from convplan.bench.cudnn_cases import CASES, cases_for
from convplan.bench.harness import Harness, remarks
from convplan.bench.pytorch_passes import PyTorchPasses
from convplan.codegen.cuda.gpu import open_gpu
from convplan.execution.create import create_layer
from convplan.execution.layer import Layer
from convplan.layouts.checks import one_of
from convplan.layouts.errors import ConvPlanError, UnsupportedError
from convplan.memory.device import open_device
from convplan.oneshot.checked_call import RESULTS
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.tuning.timing import Contender
from convplan.workbench.report import Column
from convplan.workbench.suites import SUITES

Run: TypeAlias = Callable[[], Any]

_RUNS = 10  # in one CUDA graph
_COLUMNS = [Column("case", "case", 14), Column("name", "layer", 24), Column("pass", "pass", 4)]
_COLUMNS += [Column("ms", "ms", 8, ".3f"), Column("cudnn_ms", "cuDNN", 8, ".3f"), Column("ratio", "ratio", 6, ".2f")]


class _Replay(Contender):
    """Times several runs as one CUDA graph, by the card's clock, so that neither side is timed on its Python."""

    def __init__(self, run: Run) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin()
            for _ in range(_RUNS):
                run()
            self._graph.capture_end()

    def turn(self) -> float:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()  # keeps the card busy while the timed replay is enqueued
        start.record()
        self._graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3 / _RUNS


def run(harness: Harness, names: Sequence[str]) -> None:
    """A case that fails is reported, and the others go on."""
    names = [one_of(name, "cudnn:", ("all", *CASES)) for name in names]
    target, batch = open_gpu().target, harness.batch(64)
    if not torch.cuda.is_available():
        raise UnsupportedError("this PyTorch has no CUDA; install a build that has")
    if "all" in names:
        names = cases_for(target)
    torch.backends.cudnn.benchmark = True
    machine = f"{torch.cuda.get_device_name()}: {target}; cuDNN {torch.backends.cudnn.version()}"
    harness.report.facts["machine"] = machine
    harness.report.say(machine)
    harness.report.begin([*_COLUMNS, Column("remarks", "", 0)])
    for name in names:
        try:
            _compare(harness, name, batch)
        except (ConvPlanError, RuntimeError) as error:  # CuPy's and PyTorch's are the second kind
            warnings.warn(f"{name} failed: {error}", stacklevel=2)
            harness.has_failed = True


def _compare(harness: Harness, name: str, batch: int) -> None:
    case, harness.subject = CASES[name], name
    layers = open_device("cuda").load_each(partial(create_layer, device="cuda", isa=case.isa), case.descriptors(batch))
    totals: Counter[str] = Counter()
    all_agree = True
    for entry, layer in zip(SUITES[case.suite].entries(), layers, strict=True):
        with layer:
            for pass_name, ours, theirs, agree in _contenders(layer, case.layout == "channels_last"):
                race = harness.race({"convplan": _Replay(ours), "cudnn": _Replay(theirs)}, rest=0)
                totals.update({who: entry.repeats * seconds for who, seconds in race.seconds.items()})
                row = {"case": name, "name": entry.name, "repeats": entry.repeats, "pass": pass_name}
                harness.report.add(row | _cells(race.seconds, agree, race.disturbed))
                all_agree &= agree
        torch.cuda.empty_cache()  # or each graph's memory would stay reserved
    harness.report.show({"case": name, "name": "total"} | _cells(totals, all_agree, name in harness.disturbed))
    harness.has_failed |= not all_agree


def _cells(seconds: dict[str, Any], agree: bool, disturbed: bool) -> dict[str, Any]:
    ours, theirs = 1e3 * seconds["convplan"], 1e3 * seconds["cudnn"]
    marks = {"correct": agree, "disturbed": disturbed, "remarks": "  ".join(remarks(agree, disturbed))}
    return {"ms": ours, "cudnn_ms": theirs, "ratio": theirs / ours, **marks}


def _contenders(layer: Layer, channels_last: bool) -> Iterator[tuple[str, Run, Run, bool]]:
    """Each pass's name, our function and cuDNN's, on the same data, and whether their results agree."""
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
        agree = error < max(4 * torch.finfo(x.dtype).eps, 2e-3 if desc.tf32 else 1e-3)  # a NaN fails too
        if not agree:
            warnings.warn(f"{name} of {desc} differs from cuDNN's by {error:.2g}, with {layer.plan}", stacklevel=2)
        yield name, partial(layer.execute, name), theirs[name], agree
