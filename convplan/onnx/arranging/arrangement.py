"""Makes a model's arrangements: for a call, for made-up inputs, or for the sizes that the user has given."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from convplan.frontend.ranges import MOST_RANGES
from convplan.layouts.errors import BindError, ConvPlanError
from convplan.network.compiling.compiler import open_workshop
from convplan.onnx.arranging import explanation
from convplan.onnx.arranging.arranger import Arranger
from convplan.onnx.arranging.open_axes import made_up_feeds
from convplan.onnx.arranging.outline import input_ports
from convplan.onnx.arranging.partition import lacking_nodes
from convplan.onnx.reading.dataflow import Dataflow, is_convolution
from convplan.onnx.session.image import SessionSettings, Shapes
from convplan.onnx.session.ports import ModelInputs, shapes_of
from convplan.onnx.translating.site import NeedsData


def encoded_arrangements(
    model: Dataflow, settings: SessionSettings, feeds: Mapping[str, Any] | None, earlier: Sequence[Shapes]
) -> list[bytes]:
    """One arrangement for `feeds`, or for made-up ones, or none if those do not serve. Given sizes may take several."""
    with open_workshop(settings.threads) as workshop:
        workshop.expect(sum(is_convolution(op.proto) for op in model.placed))
        try:
            arrangers = [divided(model, settings, feeds, earlier)]
        except (NeedsData, BindError) as error:
            if feeds is not None:
                raise
            if settings.sizes is None:
                return []
            if isinstance(error, NeedsData):
                raise NeedsData(f"{error}, so it cannot be compiled in advance; make that input a constant") from None
            raise BindError(
                f"with these sizes and made-up inputs, {error}; give sizes a valid size for each axis"
            ) from None
        if settings.sizes is None and arrangers[0].skips_a_convolution():
            return []
        if settings.sizes and any(op.kind == "If" for op in model.placed):
            arrangers += _for_other_sides(model, arrangers[0])
        return [model.weights.encoded(each.image(workshop)) for each in arrangers]


def _for_other_sides(model: Dataflow, first: Arranger) -> list[Arranger]:
    """Divide the model for the given sizes that lie on the other sides of its conditions."""
    found, waiting = list[Arranger](), first.settings_left_out()
    while waiting and len(found) + 1 < MOST_RANGES:
        with contextlib.suppress(ConvPlanError):  # the model does not take those sizes
            found.append(divided(model, waiting.pop(), None, ()))
            waiting += found[-1].settings_left_out()
    return found


def divided(
    model: Dataflow, settings: SessionSettings, feeds: Mapping[str, Any] | None, earlier: Sequence[Shapes]
) -> Arranger:
    """Divide the model at the given feeds, or else at the first made-up ones that it takes."""
    errors = []
    inputs = ModelInputs(input_ports(model))
    for each in made_up_feeds(inputs, settings.sizes or {}, model.makers) if feeds is None else [feeds]:
        arranger = Arranger(model, settings, each, earlier, are_made_up=feeds is None)
        try:
            arranger.divide()
        except BindError as error:
            errors.append(error)
        else:
            return arranger
    raise errors[0]


def sketch(model: Dataflow, settings: SessionSettings, feeds: Mapping[str, Any] | None) -> str:
    """Describe the pieces that a first call would choose. Nothing is compiled."""
    try:
        arranger = divided(model, settings, feeds, ())
    except ConvPlanError as error:
        return explanation.explain_lacking(lacking_nodes(model), error)
    return arranger.sketch(shapes_of(arranger.feeds))
