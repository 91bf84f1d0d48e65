"""Planned, JIT-compiled convolution layers."""

import importlib as _importlib
import sys as _sys
import typing as _typing
from pathlib import Path as _Path

if not all((_Path(__file__).parent / name / "__init__.py").is_file() for name in ("codegen", "layouts")):
    raise ImportError(
        "convplan/codegen and convplan/layouts are missing. They are symbolic links in the repository: "
        "clone it with `git clone -c core.symlinks=true` on a file system that has links, and install again."
    )

from convplan.codegen.ir.sizes import Size
from convplan.execution.create import create_layer
from convplan.execution.entry_point import EntryPoint
from convplan.execution.layer import Layer
from convplan.layouts.errors import BindError, ConvPlanError, DescriptorError, UnsupportedError, shown
from convplan.layouts.layout import Layout
from convplan.layouts.stored import restore
from convplan.memory.tensor import Tensor, convert
from convplan.old_pickles import OldModules as _OldModules
from convplan.planning.decisions import Candidate, Decision
from convplan.planning.explore import candidates, describe_target, explain, knob_values, make_plan
from convplan.planning.plan import Plan
from convplan.planning.saved import TuningWarning, export_tuning, import_tuning
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.companions.norm import NormDescriptor
from convplan.problem.companions.pool import PoolDescriptor
from convplan.problem.companions.resize import ResizeDescriptor
from convplan.problem.companions.softmax import SoftmaxDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor

if _typing.TYPE_CHECKING:
    from convplan.network.building.graph import Graph, Value
    from convplan.network.running.handle import Network, create_network
    from convplan.oneshot import conv, conv_grad_filter, conv_grad_input, conv_transpose
    from convplan.tuning.trials import Trial
    from convplan.tuning.tuner import Tuning, TuningInterrupted, tune

_sys.meta_path.append(_OldModules())

# Imported on first use. Each name's module, or None for a submodule.
_LAZY: dict[str, str | None] = {
    **dict.fromkeys(("conv", "conv_grad_filter", "conv_grad_input", "conv_transpose"), "oneshot"),
    **dict.fromkeys(("Graph", "Value"), "network.building.graph"),
    **dict.fromkeys(("Network", "create_network"), "network.running.handle"),
    **dict.fromkeys(("Tuning", "TuningInterrupted", "tune"), "tuning.tuner"),
    "Trial": "tuning.trials",
    **dict.fromkeys(("onnx", "torch", "workbench")),
}

__all__ = [
    "BindError",
    "Candidate",
    "ConvDescriptor",
    "ConvPlanError",
    "Decision",
    "DescriptorError",
    "ElementwiseDescriptor",
    "EntryPoint",
    "Graph",
    "Layer",
    "Layout",
    "Network",
    "NormDescriptor",
    "Plan",
    "PoolDescriptor",
    "ResizeDescriptor",
    "Size",
    "SoftmaxDescriptor",
    "Tensor",
    "Trial",
    "Tuning",
    "TuningInterrupted",
    "TuningWarning",
    "UnsupportedError",
    "Value",
    "candidates",
    "conv",
    "conv_grad_filter",
    "conv_grad_input",
    "conv_transpose",
    "convert",
    "create_layer",
    "create_network",
    "describe_target",
    "explain",
    "export_tuning",
    "import_tuning",
    "knob_values",
    "make_plan",
    "restore",
    "tune",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'convplan' has no attribute {shown(name)}")
        module = _importlib.import_module(f"convplan.{_LAZY[name] or name}")
        globals()[name] = getattr(module, name) if _LAZY[name] else module
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
