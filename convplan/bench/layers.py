"""Runs one pass of one layer beside PyTorch, oneDNN and the machine's roofs."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from convplan.bench import onednn, pytorch_passes, spot_check, timing
from convplan.codegen.targets.atoms import atoms_for
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.create import create_layer
from convplan.execution.layer import Layer
from convplan.layouts.elements import ELEMENTS
from convplan.memory.arrays import Array
from convplan.planning.explore import target_of
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import Descriptor
from convplan.problem.kinds import operation_of
from convplan.problem.roles import Role, total_element
from convplan.tuning.other_programs import Watch
from convplan.tuning.timing import Contender
from convplan.tuning.trial_tensors import TrialTensors

Check = Callable[[Mapping[str, Array]], bool]  # of the contents of a pass's roles, once it has run


class Measurement(NamedTuple):
    solver: str
    is_right: bool | None  # None if nothing could check it
    bytes: int  # of the pass's tensors
    seconds: float
    pytorch_seconds: float | None
    # What a direct convolution's arithmetic takes at the peak, and what a plain copy of its bytes takes. CPU only.
    arithmetic_seconds: float | None
    memory_seconds: float | None
    onednn_seconds: float | None
    direct_seconds: float | None  # of our best plan that makes every product, where that is to be shown
    disturbed: bool  # by other programs


def measure(desc: Descriptor, pass_name: str, beside_peers: bool, **options: Any) -> Measurement:
    """A convolution must be bare and zero-padded. `options` are for `create_layer`."""
    target = target_of(options.get("device", "cpu"), options.get("isa"))
    roles = operation_of(desc).roles(target)
    beside_pytorch = beside_peers and has_pytorch()
    with create_layer(desc, passes=pass_name, **options) as layer, contextlib.ExitStack() as others:
        trial = TrialTensors(layer, pass_name, roles, options.get("input_density"))
        solver = layer.plan.knobs(pass_name)["solver"]
        size = sum(tensor.data.nbytes for tensor in trial.tensors.values())
        if isinstance(desc, ConvDescriptor):
            peer = _pytorch_convolution(desc, pass_name, layer) if beside_pytorch else None
            written = next(role for role in trial.tensors if roles[role].written_by)
            check: Check | None = partial(spot_check.is_right, desc, written)
        else:
            peer, check = _pytorch_companion(layer, pass_name, trial, roles) if beside_pytorch else (None, None)
        runs: dict[str, Contender | Callable[[], None] | None] = {"ours": trial.contender(layer), "peer": peer}
        peak_runs = 0.0  # that have as much arithmetic as the pass
        if isinstance(target, CpuTarget):
            runs["copy"] = timing.bandwidth_roof(target, size, layer.threads)
            if isinstance(desc, ConvDescriptor):
                runs["peak"], operations = arithmetic_roof(desc, target, layer.threads)
                peak_runs = desc.flops / operations
                if beside_peers and (theirs := others.enter_context(onednn.prepared(desc, pass_name, layer.threads))):
                    runs["onednn"] = theirs.run
                    if "winograd" in solver or "sparse" in solver:  # oneDNN makes every product
                        direct: dict[str, Any] = {**options, "algorithm": "direct", "heuristic": None}
                        runs["direct"] = trial.contender(
                            others.enter_context(create_layer(desc, passes=pass_name, **direct))
                        )
        present = {name: run for name, run in runs.items() if run}
        watch = Watch(layer.threads)
        seconds = dict(zip(present, timing.race(list(present.values())), strict=True))
        disturbed = watch.is_disturbed()
        if "direct" in runs:  # the check is of the chosen plan's results
            layer.execute(pass_name)
        return Measurement(
            solver,
            check({role: tensor.numpy() for role, tensor in trial.tensors.items()}) if check else None,
            size,
            seconds["ours"],
            seconds.get("peer"),
            seconds["peak"] * peak_runs if peak_runs else None,
            seconds.get("copy"),
            seconds.get("onednn"),
            seconds.get("direct", seconds["ours"]) if "onednn" in seconds else None,
            disturbed,
        )


def has_pytorch() -> bool:
    return importlib.util.find_spec("torch") is not None


def arithmetic_roof(desc: ConvDescriptor, target: CpuTarget, threads: int) -> tuple[Callable[[], None], float]:
    data = ELEMENTS[desc.dtype]
    atom = atoms_for(target, data, ELEMENTS[desc.filter_dtype], total_element(data))[0]
    return timing.arithmetic_roof(target, atom, threads)


def _pytorch_convolution(desc: ConvDescriptor, pass_name: str, layer: Layer) -> Contender | None:
    if not (_is_fair_to_pytorch(layer) and pytorch_passes.can_express(desc)):
        return None
    passes = pytorch_passes.PyTorchPasses if desc.stride else pytorch_passes.PyTorchProducts
    return _pytorch_contender(getattr(passes(desc, layer.device), pass_name), layer)


def _pytorch_companion(
    layer: Layer, pass_name: str, trial: TrialTensors, roles: Mapping[str, Role]
) -> tuple[Contender | None, Check | None]:
    """Runs fwd first, so that the way back reads what it would in a network."""
    from convplan.bench import pytorch_companions

    desc = layer.descriptor
    if not pytorch_companions.can_express(desc):
        return None, None
    with create_layer(desc, passes="fwd", device=layer.device) as forward:
        tensors = TrialTensors(forward, "fwd", roles, None).tensors | trial.tensors
        forward.bind(**{role: tensors[role] for role in forward.roles})
        forward.execute("fwd")
    before = {role: tensor.numpy() for role, tensor in tensors.items()}
    peer = None
    if _is_fair_to_pytorch(layer):
        theirs = pytorch_companions.PyTorchCompanion(desc, pass_name, before, desc.dtype, layer.device)
        peer = _pytorch_contender(theirs.run, layer)
    return peer, lambda after: pytorch_companions.is_right(desc, pass_name, before | dict(after))


def _is_fair_to_pytorch(layer: Layer) -> bool:
    """On most CPUs its narrow floats are many times slower, which would only flatter us."""
    import torch

    if layer.device == "cpu":
        return layer.descriptor.dtype in ("float32", "float64")
    return torch.cuda.is_available() and layer.descriptor.dtype in ("float32", "float64", "bfloat16", "float16")


def _pytorch_contender(run: Callable[[], object], layer: Layer) -> Contender:
    import torch

    torch.set_num_threads(layer.threads)
    torch.backends.cudnn.benchmark = True
    return Contender(run) if layer.device == "cpu" else Contender(run, partial(torch.cuda.synchronize, layer.device))
