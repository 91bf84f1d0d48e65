"""Planned, JIT-compiled convolution layers."""

from pathlib import Path as _Path

if not all((_Path(__file__).parent / name / "__init__.py").is_file() for name in ("codegen", "layouts")):
    raise ImportError(
        "convplan/codegen and convplan/layouts are missing. They are symbolic links in the repository: "
        "clone it with `git clone -c core.symlinks=true` on a file system that has links, and install again."
    )

from convplan.create import create_layer
from convplan.descriptor import ConvDescriptor
from convplan.layer import Layer
from convplan.layouts.errors import BindError, ConvPlanError, DescriptorError, UnsupportedError
from convplan.layouts.layout import Layout
from convplan.plan import Plan
from convplan.tensor import Tensor, convert

__all__ = [
    "BindError",
    "ConvDescriptor",
    "ConvPlanError",
    "DescriptorError",
    "Layer",
    "Layout",
    "Plan",
    "Tensor",
    "UnsupportedError",
    "convert",
    "create_layer",
]
