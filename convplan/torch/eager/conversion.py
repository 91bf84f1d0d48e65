"""Moves the convolutions of an existing model onto convplan, and back."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import parametrize

from convplan.layouts.errors import DescriptorError
from convplan.torch import devices
from convplan.torch.algorithm import checked_algorithm, checked_flag, checked_precision
from convplan.torch.eager import subclasses
from convplan.torch.eager.modules import REPLACEMENTS, allow_quantisation
from convplan.torch.geometry import FLOATS

_ORIGINALS = {ours: theirs for theirs, ours in REPLACEMENTS.items()}
_OUR_ATTRIBUTES = ("algorithm", "precision", "reproducible")


def convert(model: Any, *, algorithm: str = "auto", precision: str = "highest", reproducible: bool = False) -> Any:
    """Change the class of each convolution in `model`, and return it. Parameters, hooks and optimisers stay valid.

    The keywords are as for `create_layer`. Where one is left out, a module that is convplan's keeps its own.
    """
    checked_algorithm(algorithm)
    checked_precision(precision)
    checked_flag(reproducible)
    allow_quantisation()
    for _, module in _convolutions(model):
        if not _is_ours(module) and not _objection(module):
            kind = parametrize.type_before_parametrizations(module)
            _change_class(module, REPLACEMENTS.get(kind) or subclasses.on_convplan(kind))
        if _is_ours(module) and algorithm != "auto":
            module.algorithm = algorithm
        if _is_ours(module) and precision != "highest":
            module.precision = precision
        if _is_ours(module) and reproducible:
            module.reproducible = True
    if left := unconverted(model):
        name, reason = next(iter(left.items()))
        warnings.warn(
            f"{len(left)} convolutions stay on PyTorch, such as {name!r}: {reason}; "
            "convplan.torch.unconverted(model) lists them",
            stacklevel=2,
        )
    return model


def revert(model: Any) -> Any:
    """Undo `convert` in place, and return `model`. Modules that were made as convplan's become PyTorch's too."""
    for _, module in _convolutions(model):
        kind = parametrize.type_before_parametrizations(module)
        if original := _ORIGINALS.get(kind) or subclasses.converted_from(kind):
            _change_class(module, original)
            for name in _OUR_ATTRIBUTES:
                vars(module).pop(name, None)
    return model


def unconverted(model: Any) -> dict[str, str]:
    """The convolution modules of `model` that are not wholly on convplan, by name, each with the reason."""
    reasons = {}
    for name, module in _convolutions(model):
        subclass = subclasses.converted_from(parametrize.type_before_parametrizations(module))
        if not _is_ours(module):
            reasons[name] = _objection(module) or "convert has not been called on it"
        elif objection := _objection_to_device(module):  # it was moved there after `convert`
            reasons[name] = objection
        elif subclass and (function := subclasses.own_convolution(subclass)):
            reasons[name] = f"{_full_name(subclass)} is converted, but also calls {function} itself"
    return reasons


def _convolutions(model: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise DescriptorError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    for name, module in model.named_modules():
        is_scripted = isinstance(module, torch.jit.ScriptModule) and hasattr(module, "output_padding")
        # The base classes of `torch.nn`'s convolutions and of the quantised ones both have this name.
        if is_scripted or any(base.__name__ == "_ConvNd" for base in type(module).__mro__):
            yield name, module


def _is_ours(module: Any) -> bool:
    return isinstance(module, tuple(_ORIGINALS))


def _change_class(module: Any, kind: type) -> None:
    if parametrize.is_parametrized(module):
        # Parametrizations live in a generated subclass, which deep copies of the module share.
        generated = type(module)
        kind = type(generated.__name__, (kind,), dict(vars(generated)))
    module.__class__ = kind


def _objection(module: Any) -> str | None:
    """Say why a module that is not ours cannot be converted, or return None if it can."""
    kind = parametrize.type_before_parametrizations(module)
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, so run the model once and convert it again"
    if kind not in REPLACEMENTS and (objection := _objection_to_class(kind)):
        return f"{_full_name(kind)} {objection}"
    for method in ("forward", "_conv_forward"):
        if method in vars(module):
            return f"its {method} has been replaced"
    for name in _OUR_ATTRIBUTES:
        if hasattr(module, name):
            return f"it has an attribute named {name}, which convplan's modules use"
    for parameter in module.parameters():
        if parameter.dtype not in FLOATS:
            return f"its parameters have type {parameter.dtype}"
    return _objection_to_device(module)


def _objection_to_device(module: Any) -> str | None:
    """Parameters on the meta device have yet to get their real one."""
    objections = [devices.objection(each.device) for each in module.parameters() if not each.is_meta]
    return next(filter(None, objections), None)


def _objection_to_class(kind: type) -> str | None:
    if not subclasses.pytorch_base(kind):
        return "is not derived from one of torch.nn's six convolutions"
    if kind.__module__.startswith("torch.ao."):
        return "belongs to quantisation, which finds it by its exact class"
    if not subclasses.reaches_pytorch(kind):
        if function := subclasses.own_convolution(kind):
            return f"calls {function} itself; use convplan.torch's function there, or the compile back end"
        return "does not call PyTorch's forward or _conv_forward through self or super(); use the compile back end"
    try:
        subclasses.on_convplan(kind)
    except TypeError as error:
        return f"cannot be subclassed: {error}"
    return None


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
