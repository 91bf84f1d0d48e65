"""What a network saves over ONNX Runtime, and what its two cuts cost. `convplan bench study:cuts` measures each number.

The unit is the time of one arithmetic operation of ONNX Runtime's in a large convolution, which carries over to other
processors better than seconds do.
"""

from __future__ import annotations

from typing import Any

from convplan.codegen.ir.sizes import typical
from convplan.problem.companions.attention import AttentionDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor

CUTS = 10**7
PER_BYTE_CROSSING = 10
SAVED = {"windows": 0.4, "depthwise": 0.4, "points": 0.05, "attention": 0.05}  # for each operation of such a layer


def cost_of_cuts(bytes_crossing: int) -> float:
    return CUTS + PER_BYTE_CROSSING * bytes_crossing


def saving(desc: Any) -> float:
    """Layers without products count as nothing, although fusing them saves time too."""
    if isinstance(desc, AttentionDescriptor):
        kind = "attention"
    elif not isinstance(desc, ConvDescriptor):
        return 0
    elif max(desc.filter_shape[2:], default=1) == 1:
        kind = "points"
    else:
        kind = "depthwise" if desc.groups == desc.input_shape[1] > 1 else "windows"
    return SAVED[kind] * typical(desc.flops)
