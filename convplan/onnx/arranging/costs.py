"""What a network saves over ONNX Runtime, and what its two cuts cost. `convplan bench study:cuts` measures each number.

The unit is the time of one arithmetic operation of ONNX Runtime's in a large convolution, which carries over to other
processors better than seconds do.
"""

from __future__ import annotations

import math
from typing import Any

from convplan.codegen.ir.sizes import typical
from convplan.problem.companions.attention import AttentionDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor

_CUTS = 8e6
_PER_BYTE_CROSSING = 5
# For each operation of a layer with products. This includes what fusing its neighbours saves.
_SAVED_BY_DENSE_WINDOWS, _SAVED_BY_OTHERS = 0.45, 0.2


def cost_of_cuts(bytes_crossing: int) -> float:
    return _CUTS + _PER_BYTE_CROSSING * bytes_crossing


def saving(desc: Any) -> float:
    if not isinstance(desc, ConvDescriptor | AttentionDescriptor):
        return 0
    has_dense_windows = (
        isinstance(desc, ConvDescriptor) and min(desc.filter_shape[1], math.prod(desc.filter_shape[2:])) > 1
    )
    return (_SAVED_BY_DENSE_WINDOWS if has_dense_windows else _SAVED_BY_OTHERS) * typical(desc.flops)
