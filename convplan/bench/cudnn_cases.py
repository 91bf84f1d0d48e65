"""The layers that are timed beside cuDNN, and compiling them on all cores. It needs neither PyTorch nor a card."""

from __future__ import annotations

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from convplan.codegen.compiling import cache
from convplan.codegen.compiling.workshop import can_start_python
from convplan.codegen.cuda.kernel import compile_program
from convplan.codegen.runtime.cores import usable_cores
from convplan.codegen.targets.gpu import GpuTarget
from convplan.planning.explore import decided_for
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.workbench.named_layer import LAYOUTS
from convplan.workbench.suites import SUITES


class CudnnCase(NamedTuple):
    suite: str
    keywords: dict[str, Any]  # for the descriptor
    layout: str = "channels_last"
    isa: str | None = None

    def descriptors(self, batch: int) -> list[ConvDescriptor]:
        """One for each entry of the suite. They take PyTorch's layouts, so both sides pay for what they rearrange."""
        keywords = self.keywords | dict.fromkeys(LAYOUTS, self.layout)
        return [ConvDescriptor.parse(f"mb{batch}{each.geometry}", **keywords) for each in SUITES[self.suite].entries()]


# The most important first, in case time runs out.
CASES = {
    "bfloat16": CudnnCase("resnet50", {"dtype": "bfloat16"}),
    "bfloat16-wgmma": CudnnCase("resnet50", {"dtype": "bfloat16"}, isa="sm_90a"),
    "depthwise": CudnnCase("mobilenet", {"dtype": "bfloat16"}),
    "fused": CudnnCase("resnet50", {"dtype": "bfloat16", "scaled": True, "bias": True, "post_ops": ("add", "relu")}),
    "tf32": CudnnCase("resnet50", {"tf32": True}),
    "bfloat16-nchw": CudnnCase("resnet50", {"dtype": "bfloat16"}, "channels_first"),
    "tf32-nchw": CudnnCase("resnet50", {"tf32": True}, "channels_first"),
    "float32": CudnnCase("resnet50", {}),
}


def cases_for(target: GpuTarget) -> list[str]:
    return [name for name, case in CASES.items() if case.isa in (None, f"{target.isa}a")]


def compile_ahead(descriptors: Sequence[ConvDescriptor], target: GpuTarget, isa: str | None) -> None:
    """Put these layers' kernels in the disk cache. This only saves time: `create_layer` meets any error again."""
    processes = min(usable_cores(), len(descriptors))
    if processes > 1 and cache.limit() and can_start_python():
        # Threads would not do, as planning holds Python's lock. Nor would a fork, which CUDA does not survive.
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            for desc in descriptors:
                pool.submit(_compile, desc, target, isa)


def _compile(desc: ConvDescriptor, target: GpuTarget, isa: str | None) -> None:
    layer, plan, _ = decided_for(desc, target=replace(target, isa=isa or target.isa))
    for name, planner in layer.passes.items():
        compile_program(planner.lower(plan.knobs(name)), target, planner.operation.batch, aligned=True)
