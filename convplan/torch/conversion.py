"""Moves the convolutions of an existing model onto convplan."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import parametrize

from convplan.devices import open_device
from convplan.layouts.errors import ConvPlanError, DescriptorError
from convplan.torch.geometry import FLOATS
from convplan.torch.modules import REPLACEMENTS

_CONVOLUTIONS = (torch.nn.modules.conv._ConvNd, torch.ao.nn.quantized.modules.conv._ConvNd)


def convert(model: Any) -> Any:
    """Change the class of each convolution in `model`, and return it. Parameters, hooks and optimisers stay valid."""
    for _, module in _theirs(model):
        if not _objection(module):
            ours, own = REPLACEMENTS[parametrize.type_before_parametrizations(module)], type(module)
            # Parametrizations live in a generated subclass, which deep copies of the module share.
            module.__class__ = (
                type(own.__name__, (ours,), dict(vars(own))) if parametrize.is_parametrized(module) else ours
            )
    if left := unconverted(model):
        name, reason = next(iter(left.items()))
        warnings.warn(
            f"{len(left)} convolutions stay on PyTorch, such as {name!r}: {reason}; "
            "convplan.torch.unconverted(model) lists them",
            stacklevel=2,
        )
    return model


def unconverted(model: Any) -> dict[str, str]:
    """The convolution modules of `model` that are not on convplan, by name, each with the reason."""
    return {name: _objection(module) or "convert has not been called on it" for name, module in _theirs(model)}


def _theirs(model: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise DescriptorError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    for name, module in model.named_modules():
        is_scripted = isinstance(module, torch.jit.ScriptModule) and hasattr(module, "output_padding")
        if is_scripted or (isinstance(module, _CONVOLUTIONS) and not isinstance(module, (*REPLACEMENTS.values(),))):
            yield name, module


def _objection(module: Any) -> str | None:
    kind = parametrize.type_before_parametrizations(module)
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, so run the model once and convert it again"
    if kind not in REPLACEMENTS:
        return f"{kind.__module__}.{kind.__qualname__} is not one of torch.nn's own classes, and may compute anything"
    if "forward" in vars(module):
        return "its forward has been replaced"
    for parameter in module.parameters():
        if parameter.dtype not in FLOATS:
            return f"its parameters have type {parameter.dtype}"
        if not parameter.is_meta:
            try:
                open_device(str(parameter.device))
            except ConvPlanError as error:
                return str(error)
    return None
