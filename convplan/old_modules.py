"""Pickles name the module of each class. These names stand in for the modules of earlier releases."""

from __future__ import annotations

import sys
import types
from typing import Any

from convplan.codegen.cpu.target import CpuTarget
from convplan.codegen.cuda.gpu import Gpu
from convplan.memory.tensor import Tensor, copied_to
from convplan.planning.plan import Plan
from convplan.problem.conv_descriptor import ConvDescriptor


def _gpu_tensor(shape: Any, element: Any, layout: Any, gpu: Gpu, on_host: Tensor, argument: str) -> Tensor:
    return copied_to(gpu.name, on_host)


_CONTENTS: dict[str, dict[str, Any]] = {
    "convplan.codegen.target": {"Target": CpuTarget},
    "convplan.descriptor": {"ConvDescriptor": ConvDescriptor},
    "convplan.plan": {"Plan": Plan},
    "convplan.tensor": {"Tensor": Tensor, "new_tensor": _gpu_tensor},
}


def register() -> None:
    for name, contents in _CONTENTS.items():
        module = sys.modules[name] = types.ModuleType(name, __doc__)
        vars(module).update(contents)
