"""Planned, JIT-compiled convolution layers."""

import sys as _sys
import typing as _typing
from pathlib import Path as _Path

if not all((_Path(__file__).parent / name / "__init__.py").is_file() for name in ("codegen", "layouts")):
    raise ImportError(
        "convplan/codegen and convplan/layouts are missing. They are symbolic links in the repository: "
        "clone it with `git clone -c core.symlinks=true` on a file system that has links, and install again."
    )

from convplan.codegen.runtime.limits import register_with_threadpoolctl as _register_with_threadpoolctl
from convplan.layouts.errors import BindError, ConvPlanError, DescriptorError, UnsupportedError
from convplan.layouts.lazy import import_lazily as _import_lazily
from convplan.layouts.stored import restore
from convplan.old_pickles import OldModules as _OldModules

if _typing.TYPE_CHECKING:
    from convplan.codegen.ir.sizes import Size
    from convplan.execution.create import create_layer
    from convplan.execution.entry_point import EntryPoint
    from convplan.execution.layer import Layer
    from convplan.layouts.layout import Layout
    from convplan.memory.tensor import Tensor, convert
    from convplan.network.building.graph import Graph, Value
    from convplan.network.compiling.explore import explain_network
    from convplan.network.running.handle import Network, create_network
    from convplan.oneshot import conv, conv_grad_filter, conv_grad_input, conv_transpose
    from convplan.planning.decisions import Candidate, Decision
    from convplan.planning.explore import candidates, describe_target, explain, knob_values, make_plan
    from convplan.planning.plan import Plan
    from convplan.planning.saved import TuningWarning, export_tuning, import_tuning
    from convplan.problem.companions.attention import AttentionDescriptor
    from convplan.problem.companions.elementwise import ElementwiseDescriptor
    from convplan.problem.companions.norm import NormDescriptor
    from convplan.problem.companions.pool import PoolDescriptor
    from convplan.problem.companions.product import ProductDescriptor
    from convplan.problem.companions.resize import ResizeDescriptor
    from convplan.problem.companions.softmax import SoftmaxDescriptor
    from convplan.problem.conv_descriptor import ConvDescriptor
    from convplan.shipping.handles import write_c
    from convplan.shipping.loading import load
    from convplan.streams.stream import Stream, create_stream
    from convplan.tuning.networks import tune_network
    from convplan.tuning.trials import Trial
    from convplan.tuning.tuner import Tuning, TuningInterrupted, tune

__all__ = [
    "AttentionDescriptor",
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
    "ProductDescriptor",
    "ResizeDescriptor",
    "Size",
    "SoftmaxDescriptor",
    "Stream",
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
    "create_stream",
    "describe_target",
    "explain",
    "explain_network",
    "export_tuning",
    "import_tuning",
    "knob_values",
    "load",
    "make_plan",
    "restore",
    "tune",
    "tune_network",
    "write_c",
]

_sys.meta_path.append(_OldModules())
_register_with_threadpoolctl()
_import_lazily(
    globals(),
    {
        "codegen.ir.sizes": ["Size"],
        "execution.create": ["create_layer"],
        "execution.entry_point": ["EntryPoint"],
        "execution.layer": ["Layer"],
        "layouts.layout": ["Layout"],
        "memory.tensor": ["Tensor", "convert"],
        "network.building.graph": ["Graph", "Value"],
        "network.compiling.explore": ["explain_network"],
        "network.running.handle": ["Network", "create_network"],
        "oneshot": ["conv", "conv_grad_filter", "conv_grad_input", "conv_transpose"],
        "planning.decisions": ["Candidate", "Decision"],
        "planning.explore": ["candidates", "describe_target", "explain", "knob_values", "make_plan"],
        "planning.plan": ["Plan"],
        "planning.saved": ["TuningWarning", "export_tuning", "import_tuning"],
        "problem.companions.elementwise": ["ElementwiseDescriptor"],
        "problem.companions.norm": ["NormDescriptor"],
        "problem.companions.pool": ["PoolDescriptor"],
        "problem.companions.resize": ["ResizeDescriptor"],
        "problem.companions.product": ["ProductDescriptor"],
        "problem.companions.attention": ["AttentionDescriptor"],
        "problem.companions.softmax": ["SoftmaxDescriptor"],
        "problem.prologue": ["ConvDescriptor"],  # with its subclass, which pickles look for under this name
        "shipping.handles": ["write_c"],
        "shipping.loading": ["load"],
        "streams.stream": ["Stream", "create_stream"],
        "tuning.networks": ["tune_network"],
        "tuning.trials": ["Trial"],
        "tuning.tuner": ["Tuning", "TuningInterrupted", "tune"],
    },
    packages=["onnx", "torch", "training", "workbench"],
)
