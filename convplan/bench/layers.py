"""Runs one pass of one layer beside PyTorch and the machine's roofs."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

from convplan.bench import pytorch_passes, spot_check, timing
from convplan.codegen.atoms import atoms_for
from convplan.codegen.cpu.target import CpuTarget
from convplan.execution.create import create_layer
from convplan.layouts.elements import ELEMENTS
from convplan.planning.explore import target_of
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.conv_roles import roles
from convplan.problem.roles import total_element
from convplan.tuning.timing import Contender
from convplan.tuning.trial_tensors import TrialTensors


class Measurement(NamedTuple):
    solver: str
    is_right: bool
    bytes: int  # of the pass's three tensors
    seconds: float
    pytorch_seconds: float | None
    # What a direct convolution's arithmetic takes at the peak, and what a plain copy of its bytes takes. CPU only.
    arithmetic_seconds: float | None
    memory_seconds: float | None


def measure(desc: ConvDescriptor, pass_name: str, beside_pytorch: bool, **options: Any) -> Measurement:
    """`desc` is a bare, zero-padded convolution, and `options` are for `create_layer`."""
    target = target_of(options.get("device", "cpu"), options.get("isa"))
    layer_roles = roles(desc, target)
    with create_layer(desc, passes=pass_name, **options) as layer:
        trial = TrialTensors(layer, pass_name, layer_roles, options.get("input_density"))
        size = sum(tensor.data.nbytes for tensor in trial.tensors.values())
        peak = copy = None
        operations = 0.0
        if isinstance(target, CpuTarget):
            peak, operations = _arithmetic_roof(desc, target, layer.threads)
            copy = timing.bandwidth_roof(target, size, layer.threads)
        runs = {
            "ours": trial.contender(layer),
            "peer": _pytorch(desc, pass_name, layer.threads, layer.device) if beside_pytorch else None,
            "peak": peak,
            "copy": copy,
        }
        present = {name: run for name, run in runs.items() if run}
        seconds = dict(zip(present, timing.race(list(present.values())), strict=True))
        written = next(role for role in trial.tensors if layer_roles[role].written_by)
        return Measurement(
            layer.plan.knobs(pass_name)["solver"],
            spot_check.is_right(desc, written, {role: tensor.numpy() for role, tensor in trial.tensors.items()}),
            size,
            seconds["ours"],
            seconds.get("peer"),
            seconds["peak"] * desc.flops / operations if peak else None,
            seconds.get("copy"),
        )


def has_pytorch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _arithmetic_roof(desc: ConvDescriptor, target: CpuTarget, threads: int) -> tuple[Callable[[], None], float]:
    data = ELEMENTS[desc.dtype]
    atom = atoms_for(target, data, ELEMENTS[desc.filter_dtype], total_element(data))[0]
    return timing.arithmetic_roof(target, atom, threads)


def _pytorch(desc: ConvDescriptor, pass_name: str, threads: int, device: str) -> Contender | None:
    import torch

    # On most CPUs its narrow floats are many times slower, which would only flatter us.
    types = ["float32", "float64"]
    if device != "cpu":
        if not torch.cuda.is_available():
            return None
        types += ["bfloat16", "float16"]
    if desc.dtype not in types or not pytorch_passes.can_express(desc):
        return None
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    run = getattr(pytorch_passes.PyTorchPasses(desc, device), pass_name)
    return Contender(run) if device == "cpu" else Contender(run, lambda: torch.cuda.synchronize(device))
