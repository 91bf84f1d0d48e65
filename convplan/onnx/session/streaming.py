"""Opens a stream on a session's model. All of the model must run on convplan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from convplan.layouts.errors import DescriptorError
from convplan.onnx.session.fallback import STREAMS_FIX, LackingNodes
from convplan.onnx.session.reader import ModelReader
from convplan.onnx.session.saving import SessionModel
from convplan.streams.stream import Stream, open_stream


def stream_of(model: SessionModel, axis: str, chunk: Any, sizes: Mapping[str, tuple[int, int]]) -> Stream:
    if axis in list(sizes) or any(least < most for least, most in sizes.values()):
        raise DescriptorError(f"a stream's sizes are single numbers, for the open axes other than {axis}")
    own = {key: ends for key, ends in (model.settings.sizes or {}).items() if ends[0] == ends[1]}
    settings = model.settings._replace(can_hand_back=False, sizes={**own, **sizes})
    try:
        graph, naming = ModelReader(model.source, settings).stream_graph(axis)
    except LackingNodes as error:
        raise error.with_fix(STREAMS_FIX) from None
    options = {
        "threads": None if model.has_default_threads else settings.threads,
        "algorithm": settings.algorithm,
        "flush_subnormals": model.how.flushes,
        "precision": settings.precision,
        "reproducible": settings.reproducible,
    }
    return open_stream(graph, naming, chunk, None, options)
