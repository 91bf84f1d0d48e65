"""Runs one pass of one layer beside PyTorch and the machine's roofs."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from convplan.bench import spot_check, timing
from convplan.codegen.atoms import atoms_for
from convplan.codegen.target import host_target
from convplan.create import create_layer
from convplan.descriptor import ConvDescriptor
from convplan.layouts.elements import ELEMENTS
from convplan.roles import total_element

_ROLES = {
    "fwd": ("input", "filter", "output"),
    "bwd": ("grad_output", "filter", "grad_input"),
    "upd": ("input", "grad_output", "grad_filter"),
}


class Measurement(NamedTuple):
    seconds: float
    pytorch_seconds: float | None
    roof: str  # "FMA" or "memory", whichever limits a direct convolution more
    roof_seconds: float
    solver: str
    is_right: bool


def measure(desc: ConvDescriptor, pass_name: str, beside_pytorch: bool, **options: Any) -> Measurement:
    rng, (*reads, writes) = np.random.default_rng(0), _ROLES[pass_name]
    with create_layer(desc, passes=pass_name, **options) as layer:
        tensors = {role: layer.tensor(role) for role in _ROLES[pass_name]}
        for role in reads:
            tensors[role].copy_from(
                rng.standard_normal(tensors[role].shape, np.float32) * (30 if "int" in desc.dtype else 1)
            )
        layer.bind(**tensors)
        target, data = host_target(options.get("isa")), ELEMENTS[desc.dtype]
        atom = atoms_for(target, data, ELEMENTS[desc.filter_dtype], total_element(data))[0]
        peak, operations = timing.arithmetic_roof(target, atom, layer.threads)
        copy = timing.bandwidth_roof(target, sum(tensor.data.nbytes for tensor in tensors.values()), layer.threads)
        peer = _pytorch(desc, pass_name, layer.threads) if beside_pytorch else None
        seconds, peak_seconds, copy_seconds, *peers = timing.race(
            [lambda: layer.execute(pass_name), peak, copy, *filter(None, [peer])]
        )
        roof_seconds, roof = max((peak_seconds * desc.flops / operations, "FMA"), (copy_seconds, "memory"))
        is_right = spot_check.is_right(desc, writes, {role: tensor.numpy() for role, tensor in tensors.items()})
        return Measurement(
            seconds, peers[0] if peers else None, roof, roof_seconds, layer.plan.knobs(pass_name)["solver"], is_right
        )


def has_pytorch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _pytorch(desc: ConvDescriptor, pass_name: str, threads: int) -> Callable[[], object] | None:
    import torch

    if desc.dtype not in ("float32", "float64") or any(low != high or low < 0 for low, high in desc.padding):
        return None  # its narrow floats are many times slower on most processors, which would only flatter us
    torch.set_num_threads(threads)
    order = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(desc.input_shape), torch.contiguous_format)
    x, w, dy = (
        torch.randn(shape, dtype=getattr(torch, desc.dtype)).contiguous(memory_format=order)
        for shape in (desc.input_shape, desc.filter_shape, desc.output_shape)
    )
    geometry = (
        desc.stride,
        [low for low, _ in desc.padding],
        desc.dilation,
        desc.transposed,
        desc.output_padding,
        desc.groups,
    )
    if pass_name == "fwd":
        return lambda: torch.convolution(x, w, None, *geometry)
    return lambda: torch.ops.aten.convolution_backward(
        dy, x, w, None, *geometry, [pass_name == "bwd", pass_name == "upd", False]
    )
