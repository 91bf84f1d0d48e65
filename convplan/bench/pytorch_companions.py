"""PyTorch's versions of pooling, norms and the other companion layers, to time beside ours and to check them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from convplan.codegen.maths.postops import POST_OPS
from convplan.layouts.elements import ELEMENTS
from convplan.memory.arrays import Array
from convplan.problem.companions.attention import AttentionDescriptor
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.companions.norm import NormDescriptor
from convplan.problem.companions.pool import PoolDescriptor
from convplan.problem.companions.product import ProductDescriptor
from convplan.problem.companions.resize import ResizeDescriptor
from convplan.problem.companions.softmax import SoftmaxDescriptor

Operands = Mapping[str, torch.Tensor]  # by role

_DIFFERENTIATED = {"fwd": (), "bwd": ("input", "residual"), "upd": ("other", "scale", "bias")}
_NAMED_OTHERWISE: dict[str, Callable[..., torch.Tensor]] = {
    "gelu_coarse": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "max": torch.maximum,
    "prelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "min": torch.minimum,
    "equal_to": lambda x, y: torch.where(x == y, 1, 0 * x.nan_to_num() * y.nan_to_num()),
    "less_than": lambda x, y: torch.where(x < y, 1, 0 * x.nan_to_num() * y.nan_to_num()),
    "greater_than": lambda x, y: torch.where(x > y, 1, 0 * x.nan_to_num() * y.nan_to_num()),
    "selects": lambda x, y: torch.where(x != 0, y, -0.0 * x),
    "keep": lambda x: x,
    "divided_by": torch.div,
    **dict.fromkeys(("plus", "plus_kept"), torch.add),
    **dict.fromkeys(("times", "times_kept"), torch.mul),
}


def can_express(desc: Any) -> bool:
    if getattr(desc, "tensor_scales", ()) or getattr(desc, "zero_points", ()) or not desc.input_shape[0]:
        return False
    if isinstance(desc, AttentionDescriptor) and (desc.nan_to_zero or (desc.causal and desc.mask_shape)):
        return False
    if isinstance(desc, PoolDescriptor):
        if any(low != high or low > taps // 2 for (low, high), taps in zip(desc.padding, desc.kernel, strict=True)):
            return False
        if desc.kind == "sum" or (desc.kind == "average" and max(desc.dilation) > 1):
            return False
    return len(desc.input_shape) <= 5 and getattr(desc, "statistics", "") != "batch_stats"


class PyTorchCompanion:
    """One pass in PyTorch, on channels-last copies of `arrays` that have the type `dtype`."""

    def __init__(self, desc: Any, pass_name: str, arrays: Mapping[str, Array], dtype: str, device: str) -> None:
        self._desc = desc
        self._operands = {}
        # PyTorch crashes if a channels-last group norm is asked for its parameters' gradients alone.
        is_channels_last = (getattr(desc, "kind", ""), pass_name) != ("group", "upd")
        is_channels_last &= not isinstance(desc, ProductDescriptor)
        for role, array in arrays.items():
            tensor = torch.from_numpy(array.astype(np.float64)).to(device, getattr(torch, dtype))
            if is_channels_last and tensor.ndim > 2 and role != "mask":
                tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
            self._operands[role] = tensor
        wanted = [role for role in _DIFFERENTIATED[pass_name] if role in arrays]
        self._leaves = {f"grad_{role}": self._operands[role].requires_grad_() for role in wanted}
        self._output = self._forward()

    def run(self) -> dict[str, torch.Tensor]:
        """Run the pass, and return the tensors that it writes, by role."""
        if not self._leaves:
            return {"output": self._forward()}
        leaves, gradient = list(self._leaves.values()), self._operands["grad_output"]
        found = torch.autograd.grad(self._output, leaves, gradient, retain_graph=True)
        return dict(zip(self._leaves, found, strict=True))

    def _forward(self) -> torch.Tensor:
        kept = value = _FUNCTIONS[type(self._desc)](self._desc, self._operands["input"], self._operands)
        for name, *numbers in getattr(self._desc, "post_ops", ()):
            function = _NAMED_OTHERWISE.get(name) or getattr(torch, name, None) or getattr(functional, name)
            if POST_OPS[name].uses_residual or POST_OPS[name].uses_kept:
                numbers = [kept if POST_OPS[name].uses_kept else self._operands["residual"]]
            value = function(value, *numbers)
            kept = value if name == "keep" else kept
        return value


def is_right(desc: Any, pass_name: str, arrays: Mapping[str, Array]) -> bool:
    """Compare our results with PyTorch's. `arrays` has every role's logical contents, after fwd and the pass."""
    working = "float64" if desc.dtype == "float64" else "float32"
    # A resize rounds its positions in the working type. Other layers use float64, to keep PyTorch's own error out.
    dtype = working if isinstance(desc, ResizeDescriptor) else "float64"
    for role, result in PyTorchCompanion(desc, pass_name, arrays, dtype, "cpu").run().items():
        stored = ELEMENTS[arrays[role].dtype.name]
        got, want = arrays[role].astype(np.float64), result.numpy()
        if stored.is_float:
            # A softmax computes its gradient from its rounded output.
            coarsest = min(stored.mantissa_bits, ELEMENTS[desc.output_dtype].mantissa_bits or 52)
            tolerance = max(2.0 ** (1 - coarsest), 1e-12 if working == "float64" else 2e-5)
            slack = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0)
        else:
            limits = np.iinfo(stored.dtype)
            want, tolerance, slack = np.clip(np.nan_to_num(want), limits.min, limits.max), 0, 0.501
        if not np.allclose(got, want, tolerance, slack, equal_nan=True):
            return False
    return True


def _pool(desc: PoolDescriptor, x: torch.Tensor, _: Operands) -> Any:
    geometry = desc.kernel, desc.stride, [low for low, _ in desc.padding]
    if desc.kind == "max":
        return getattr(functional, f"max_pool{x.ndim - 2}d")(x, *geometry, desc.dilation, desc.ceil_mode)
    return getattr(functional, f"avg_pool{x.ndim - 2}d")(x, *geometry, desc.ceil_mode, desc.count_padding)


def _norm(desc: NormDescriptor, x: torch.Tensor, operands: Operands) -> torch.Tensor:
    scale, bias, epsilon = operands["scale"], operands["bias"], desc.epsilon
    if desc.statistics == "running":
        return functional.batch_norm(
            x, operands["running_mean"], operands["running_variance"], scale, bias, eps=epsilon
        )
    if desc.kind == "batch":
        return functional.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    if desc.kind == "instance":
        return functional.instance_norm(x, weight=scale, bias=bias, eps=epsilon)
    if desc.kind == "group":
        return functional.group_norm(x, desc.groups, scale, bias, epsilon)
    if desc.kind == "layer":
        return functional.layer_norm(x.movedim(1, -1), scale.shape, scale, bias, epsilon).movedim(-1, 1)
    return (functional.rms_norm(x.movedim(1, -1), list(scale.shape), scale, epsilon) + bias).movedim(-1, 1)


def _resize(desc: ResizeDescriptor, x: torch.Tensor, _: Operands) -> torch.Tensor:
    if desc.kind == "nearest":
        return functional.interpolate(x, desc.output_size)
    mode = ("linear", "bilinear", "trilinear")[x.ndim - 3]
    return functional.interpolate(x, desc.output_size, mode=mode, align_corners=desc.align_corners)


def _attention(desc: AttentionDescriptor, x: torch.Tensor, operands: Operands) -> torch.Tensor:
    tensors = (x, desc.heads), (operands["key"], desc.key_heads), (operands["value"], desc.key_heads)
    query, key, value = (each.unflatten(1, (heads, -1)).mT for each, heads in tensors)
    mixed = functional.scaled_dot_product_attention(
        query, key, value, operands.get("mask"), is_causal=desc.causal, scale=desc.scale, enable_gqa=True
    )
    return mixed.mT.flatten(1, 2)


# Each function takes the descriptor, the input and all operands. The post-ops are applied to its result.
_FUNCTIONS: dict[type, Callable[[Any, torch.Tensor, Operands], torch.Tensor]] = {
    PoolDescriptor: _pool,
    NormDescriptor: _norm,
    ResizeDescriptor: _resize,
    ElementwiseDescriptor: lambda desc, x, _: x if desc.post_ops else x.clone(),
    ProductDescriptor: lambda _, x, operands: x @ operands["other"],
    AttentionDescriptor: _attention,
    SoftmaxDescriptor: lambda desc, x, _: x.log_softmax(1) if desc.log else x.softmax(1),
}
