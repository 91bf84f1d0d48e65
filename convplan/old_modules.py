"""Pickles name the module of each class and function. These names stand in for the modules of earlier releases."""

from __future__ import annotations

import sys
import types
from typing import Any

from convplan.codegen.cpu.target import CpuTarget
from convplan.codegen.cuda.gpu import Gpu
from convplan.execution.create import create_layer
from convplan.execution.layer import Layer
from convplan.memory.tensor import Tensor, convert, copied_to
from convplan.planning.plan import Plan
from convplan.problem.conv_descriptor import ConvDescriptor


def _gpu_tensor(shape: Any, element: Any, layout: Any, gpu: Gpu, on_host: Tensor, argument: str) -> Tensor:
    return copied_to(gpu.name, on_host)


_CONTENTS: dict[str, dict[str, Any]] = {
    "convplan.codegen.target": {"Target": CpuTarget},
    "convplan.create": {"create_layer": create_layer},
    "convplan.descriptor": {"ConvDescriptor": ConvDescriptor},
    "convplan.layer": {"Layer": Layer},
    "convplan.plan": {"Plan": Plan},
    "convplan.tensor": {"Tensor": Tensor, "convert": convert, "new_tensor": _gpu_tensor},
}


def register() -> None:
    for name, contents in _CONTENTS.items():
        module = sys.modules[name] = types.ModuleType(name, __doc__)
        vars(module).update(contents)
