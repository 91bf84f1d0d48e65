"""Times and checks one pass of one layer, beside PyTorch, oneDNN and the machine's roofs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from convplan.bench import onednn, spot_check
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.create import create_layer
from convplan.execution.layer import Layer
from convplan.memory.arrays import Array
from convplan.planning.explore import target_of
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import Descriptor
from convplan.problem.kinds import operation_of
from convplan.problem.roles import Role
from convplan.tuning import roofs, timing
from convplan.tuning.timing import Contender
from convplan.tuning.trial_tensors import TrialTensors

Check = Callable[[Mapping[str, Array]], bool]  # says whether a pass's tensors are right, once it has run


class Measurement(NamedTuple):
    """`seconds` always has "convplan". It may also have the peers, by name, and:

    - "direct": our best plan without Winograd's algorithm or skipped zeros, for a fair comparison with oneDNN;
    - "FMA" and "memory": a direct convolution's arithmetic at a CPU's peak rate, and a plain copy of the pass's bytes.
    """

    seconds: Mapping[str, float]
    flops: int | None  # None unless the layer is a convolution
    bytes: int  # the size of the pass's tensors
    solver: str = ""
    is_right: bool | None = None  # None if nothing could check the result
    disturbed: bool = False


def measure(desc: Descriptor, pass_name: str, peers: Collection[str], rounds: int, **options: Any) -> Measurement:
    """A convolution must be zero-padded, with nothing fused. `options` are `create_layer`'s keywords."""
    target = target_of(options.get("device", "cpu"), options.get("isa"))
    roles, precision = operation_of(desc).roles(target), options.get("precision", "highest")
    with create_layer(desc, passes=pass_name, **options) as layer, contextlib.ExitStack() as others:
        trial = TrialTensors(layer, pass_name, roles, options.get("input_density"))
        solver = layer.plan.knobs(pass_name)["solver"]
        size = sum(tensor.data.nbytes for tensor in trial.tensors.values())
        flops = desc.flops if isinstance(desc, ConvDescriptor) else None
        if isinstance(desc, ConvDescriptor):
            peer = _pytorch_convolution(desc, pass_name, layer) if "pytorch" in peers else None
            written = next(role for role in trial.tensors if roles[role].written_by)
            check: Check | None = partial(spot_check.is_right, desc, written, precision=precision)
        else:
            peer, check = _pytorch_companion(layer, pass_name, trial, roles) if "pytorch" in peers else (None, None)
        runs: dict[str, Any] = {"convplan": trial.contender(layer), "pytorch": peer}
        if isinstance(target, CpuTarget):
            runs["memory"] = roofs.bandwidth_roof(target, size, layer.threads)
        if isinstance(target, CpuTarget) and isinstance(desc, ConvDescriptor):
            atom = roofs.atom_of(target, desc.dtype, desc.filter_dtype)
            runs["FMA"], peak_operations = roofs.arithmetic_roof(target, atom, layer.threads)
            if "onednn" in peers and (theirs := others.enter_context(onednn.prepared(desc, pass_name, layer.threads))):
                runs["onednn"] = theirs.run
                if "winograd" in solver or "sparse" in solver:  # these skip products, and oneDNN computes them all
                    keywords: dict[str, Any] = {**options, "algorithm": "direct", "heuristic": None}
                    direct = others.enter_context(create_layer(desc, passes=pass_name, **keywords))
                    runs["direct"] = trial.contender(direct)
        race = timing.race({name: run for name, run in runs.items() if run}, layer.threads, rounds)
        seconds = {"direct": race.seconds["convplan"], **race.seconds}
        if flops and "FMA" in seconds:
            seconds["FMA"] *= flops / peak_operations
        if "direct" in runs:  # the check must see the chosen plan's results
            layer.execute(pass_name)
        is_right = check({role: tensor.numpy() for role, tensor in trial.tensors.items()}) if check else None
        return Measurement(seconds, flops, size, solver, is_right, race.disturbed)


def _pytorch_convolution(desc: ConvDescriptor, pass_name: str, layer: Layer) -> Contender | None:
    from convplan.bench import pytorch_passes

    if not (_is_fair_to_pytorch(layer) and pytorch_passes.can_express(desc)):
        return None
    passes = pytorch_passes.PyTorchPasses if desc.stride else pytorch_passes.PyTorchProducts
    return _pytorch_contender(getattr(passes(desc, layer.device), pass_name), layer)


def _pytorch_companion(
    layer: Layer, pass_name: str, trial: TrialTensors, roles: Mapping[str, Role]
) -> tuple[Contender | None, Check | None]:
    """PyTorch's contender, and a check against PyTorch. Runs fwd first, so that bwd and upd read real saved tensors."""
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
    """On most CPUs PyTorch is many times slower with narrow floats, so timing those would only flatter us."""
    import torch

    if layer.device == "cpu":
        return layer.descriptor.dtype in ("float32", "float64")
    return torch.cuda.is_available() and layer.descriptor.dtype in ("float32", "float64", "bfloat16", "float16")


def _pytorch_contender(run: Callable[[], object], layer: Layer) -> Contender:
    import torch

    torch.set_num_threads(layer.threads)
    torch.backends.cudnn.benchmark = True
    return Contender(run) if layer.device == "cpu" else Contender(run, partial(torch.cuda.synchronize, layer.device))
