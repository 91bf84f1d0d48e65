"""Which of PyTorch's devices convplan can run on. On any other, PyTorch runs its own convolution."""

from __future__ import annotations

import functools
from typing import Any

import torch

from convplan.execution.create import create_layer
from convplan.layouts.errors import ConvPlanError
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.torch import private


@private.constant_for_dynamo
def objection(device: Any) -> str | None:
    """Say why convplan cannot run on this device of a tensor, or return None if it can."""
    return _objection(device)


def network_objection(device: Any, cuda_networks: bool) -> str | None:
    """Say why the back end makes no networks on this device. `cuda_networks` is its option."""
    if device.type == "cuda" and not cuda_networks and not objection(device):
        return "networks on a GPU need options={'cuda_networks': True}"
    return objection(device)


@functools.cache
def _objection(device: Any) -> str | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"convplan has no kernels for the device {device}"
    fault = _fault_of_card(device)
    return fault and f"convplan cannot use {device}: {fault}"


def _fault_of_card(device: Any) -> str | None:
    """Compile and load one small kernel, which needs all that any layer does: CuPy, the card, NVRTC and the driver."""
    if torch.version.hip:
        return "this PyTorch is built for ROCm, and convplan's kernels are for NVIDIA's GPUs"
    try:
        create_layer(ElementwiseDescriptor((1, 1), ["relu"]), passes="fwd", device=str(device))
    except (ConvPlanError, RuntimeError, OSError) as error:  # CuPy raises the other two
        return str(error)
    return None
