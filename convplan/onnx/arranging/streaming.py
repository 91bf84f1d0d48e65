"""Translates a whole model into the graph from which a stream is derived."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from convplan.codegen.ir.sizes import ranges_in
from convplan.layouts.errors import BindError, DescriptorError, UnsupportedError, shown
from convplan.network.building.graph import Graph
from convplan.onnx.arranging.arrangement import divided
from convplan.onnx.arranging.arranger import Arranger
from convplan.onnx.arranging.outline import outline_of
from convplan.onnx.reading.dataflow import Dataflow
from convplan.onnx.session.image import NetworkOutput, SessionSettings
from convplan.streams.stream import Naming

# The lengths at which the model is translated. A stream's signal may be longer.
_LENGTHS = 1, 1 << 28


def stream_graph(model: Dataflow, settings: SessionSettings, axis: str) -> tuple[Graph, Naming]:
    """`settings` allow no fallback, and their sizes fix the other open axes that the user has given."""
    outline = outline_of(model, settings)
    keys = {(port.described.name, number): key for port in outline.inputs for number, key in port.keys.items()}
    if axis not in keys.values():
        known = list(dict.fromkeys(keys.values()))
        raise DescriptorError(f"the model has no open axis {shown(axis)}; its open axes are {known}")
    arranger = _divided(model, settings, axis, [key for (_, number), key in keys.items() if number])
    region, places = arranger.whole_region(), [place for place, key in keys.items() if key == axis]
    for node in filter(None, map(arranger.limited_by.get, places)):
        raise UnsupportedError(f"the node {node} depends on the whole signal's length, so it cannot be streamed")
    time = ranges_in(tuple(region.given[name].shape[number] for name, number in places if name in region.given))
    if len(time) != 1:
        raise UnsupportedError(f"no result of the model grows with {shown(axis)} alone, so it cannot be streamed")
    results = {each.name: region.results.get(outline.results[each.name]) for each in outline.outputs}
    outputs = {name: each for name, each in results.items() if isinstance(each, NetworkOutput)}
    for name in results.keys() - outputs.keys():
        raise UnsupportedError(
            f"the output {shown(name)} is not computed from the signal; remove it to stream the rest"
        )
    inputs = {each.described.name: each.dtype for each in outline.inputs}
    types = inputs | {name: each.dtype for name, each in outputs.items()}
    return region.site.graph, Naming(
        axis=time[0].name,
        label=axis,
        shortest=time[0].least,
        inputs={name: region.site.inputs[name][0] if name in region.site.inputs else None for name in inputs},
        outputs={name: each.role for name, each in outputs.items()},
        booleans=[name for name, dtype in types.items() if dtype is not None and dtype.kind == "b"],
    )


def _divided(model: Dataflow, settings: SessionSettings, axis: str, lengths: Sequence[str]) -> Arranger:
    """Where the model does not take time alone, its other open `lengths` may be time by other names."""

    def along(*axes: str) -> Arranger:
        sizes = {**dict.fromkeys(axes, _LENGTHS), **(settings.sizes or {}), axis: _LENGTHS}
        return divided(model, settings._replace(sizes=sizes, reproducible=False), None, ())

    try:
        return along()
    except BindError:
        with contextlib.suppress(BindError):
            return along(*lengths)
        raise
