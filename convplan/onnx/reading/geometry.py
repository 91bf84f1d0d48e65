"""Reads the strides, dilations and padding of a convolution or pooling node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from convplan.codegen.ir.sizes import larger
from convplan.layouts.checks import one_of
from convplan.layouts.errors import DescriptorError
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.locality import algorithm_for_model


def geometry_of(
    input_shape: tuple[int, ...], filter_shape: tuple[int, ...], attributes: Mapping[str, Any], transposed: bool
) -> dict[str, Any]:
    """A node's attributes, as keywords of a `ConvDescriptor`."""
    if tuple(attributes.get("kernel_shape", filter_shape[2:])) != filter_shape[2:]:
        raise DescriptorError(
            f"kernel_shape={attributes['kernel_shape']} contradicts the filter's shape {filter_shape}"
        )
    keywords = {
        "stride": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "groups": attributes.get("group", 1),
        "transposed": transposed,
        "output_padding": attributes.get("output_padding", 0),
    }
    same = ConvDescriptor(input_shape, filter_shape, padding="same", **keywords)  # "same" always leaves an output
    return keywords | {"padding": _padding(same, attributes)}


def _padding(same: ConvDescriptor, attributes: Mapping[str, Any]) -> Any:
    """The explicit padding. `same` describes the node as if it had padding="same"."""
    auto = one_of(attributes.get("auto_pad") or "NOTSET", "auto_pad", ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"))
    rank = len(same.stride)
    totals = [sum(pads) for pads in same.padding]
    if same.transposed and "output_shape" in attributes:
        wanted = attributes["output_shape"]
        if len(wanted) not in (rank, rank + 2):
            raise DescriptorError(f"output_shape={wanted} does not fit {rank} spatial axes; give a size for each")
        totals = [t + have - want for t, have, want in zip(totals, same.output_shape[2:], wanted[-rank:], strict=True)]
    elif auto == "VALID":
        return 0
    elif auto == "NOTSET":
        pads = attributes.get("pads", [0] * 2 * rank)
        if len(pads) != 2 * rank:
            raise DescriptorError(f"pads={pads} does not fit {rank} spatial axes; give all the starts, then the ends")
        return list(zip(pads[:rank], pads[rank:], strict=True))
    # An `output_shape` that is larger than the full transposed convolution extends it at the end.
    odd_one_low = 0 if auto == "SAME_UPPER" else 1
    lows = [larger(total + odd_one_low, 0) // 2 for total in totals]
    return [(low, total - low) for low, total in zip(lows, totals, strict=True)]


def algorithm_of(desc: ConvDescriptor, asked: str) -> str:
    """The algorithm for a model's layer: "auto" becomes "local" if the layer may be causal."""
    return algorithm_for_model(desc.filter_shape[2:], desc.padding, desc.dilation) if asked == "auto" else asked
