"""The layers that are timed beside cuDNN. Listing them needs neither PyTorch nor a card."""

from __future__ import annotations

from typing import Any, NamedTuple

from convplan.codegen.targets.gpu import GpuTarget
from convplan.problem.conv_descriptor import LAYOUTS, ConvDescriptor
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
