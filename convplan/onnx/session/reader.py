"""The way from a session to `arranging/`. That needs the onnx package, so it is imported only when it is used."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from convplan.layouts.memo import cached_property
from convplan.onnx.reading.source import ModelSource
from convplan.onnx.session.image import Outline, SessionSettings, Shapes

if TYPE_CHECKING:
    from convplan.network.building.graph import Graph
    from convplan.onnx.reading.dataflow import Dataflow
    from convplan.streams.stream import Naming

MODULES = ["convplan.onnx.arranging.arrangement"]


class ModelReader:
    """Reads the model once. Drop it soon, since it then holds a copy of the weights."""

    def __init__(self, source: ModelSource, settings: SessionSettings) -> None:
        self._source, self.settings = source, settings

    def outline(self) -> Outline:
        from convplan.onnx.arranging.outline import outline_of

        return outline_of(self._model, self.settings)

    def arrangements(self, feeds: Mapping[str, Any] | None, earlier: Sequence[Shapes]) -> list[bytes]:
        from convplan.onnx.arranging.arrangement import encoded_arrangements

        return encoded_arrangements(self._model, self.settings, feeds, earlier)

    def sketch(self, feeds: Mapping[str, Any] | None) -> str:
        from convplan.onnx.arranging.arrangement import sketch

        return sketch(self._model, self.settings, feeds)

    def stream_graph(self, axis: str) -> tuple[Graph, Naming]:
        from convplan.onnx.arranging.streaming import stream_graph

        return stream_graph(self._model, self.settings, axis)

    @cached_property
    def _model(self) -> Dataflow:
        from convplan.onnx.reading.dataflow import read_dataflow

        return read_dataflow(self._source, self.settings.can_hand_back, self.settings.fed_initializers)
