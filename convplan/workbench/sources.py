"""Where layers come from: a suite, a benchdnn string, a descriptor, or a file whose contents show its kind."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from convplan.codegen.ir.sizes import Sizes, ranges_in
from convplan.layouts.checks import flag, whole_number
from convplan.layouts.elements import element
from convplan.layouts.errors import DescriptorError, UnsupportedError, shown
from convplan.problem.conv_descriptor import LAYOUTS, ConvDescriptor, geometry_of
from convplan.problem.conv_roles import allowed_passes
from convplan.problem.descriptor_text import is_descriptor
from convplan.problem.passes import PASSES
from convplan.workbench import benchdnn_lists, layer_csv, layer_json, onednn_log, problems, text_files
from convplan.workbench.named_layer import NamedLayer, Remarks, errors_at, type_keywords, type_name
from convplan.workbench.suites import SUITES

MAX_LAYERS = 1_000_000  # the largest list of oneDNN 3.7 has 250,000
# A printed descriptor, and not a title such as "VGG (16)".
_PRINTED = re.compile(r"\s*(convplan\.)?[A-Za-z]+\s*\(\s*(input_shape\s*=\s*)?[(\[]")


def read_layers(
    source: str | os.PathLike[str],
    *,
    batch: int | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    transposed: bool | None = None,
    sizes: Mapping[str, int] | None = None,
) -> list[NamedLayer]:
    """The layers of a suite, a descriptor's text, a benchdnn string or list, or a log, CSV, JSON or ONNX file.

    `batch`, `dtype` and `layout` override the source. `transposed` applies where the source does not say, and
    `sizes` fixes open axes and `Size`s. Whatever is left out or changed is named in a warning.
    """
    if not isinstance(source, str | os.PathLike):
        raise DescriptorError(f"source={source!r:.60} must be the name of a suite or a file, or a benchdnn string")
    if not isinstance(sizes, Mapping | None):
        raise DescriptorError(f"sizes={shown(sizes)} must map the names of axes to their sizes")
    transposed = None if transposed is None else flag(transposed, "transposed")
    text = os.fspath(source)
    if isinstance(source, str) and text.lower() in SUITES:
        layers = list(_suite(text.lower()))
    elif os.path.exists(text):
        layers = _file(Path(text), transposed, sizes)
    elif is_descriptor(text) and not re.search(r"\.[A-Za-z]+$", text):  # unlike "layers (1).csv"
        layers = [NamedLayer(text.strip(), problems.read_descriptor(text))]
    elif problems.is_problem(text) and not re.search(r"[./\\]", text.partition('"')[0]):
        layers = [problems.read_problem(text, transposed)]
    else:
        raise DescriptorError(
            f"{shown(text)} is not a file, a suite ({', '.join(SUITES)}) or a layer like "
            "mb8ic64ih56oc64kh3ph1 or 'Pool((8, 64, 56, 56), 2)'"
        )
    if sizes:
        layers = [layer._replace(descriptor=_at_sizes(layer.descriptor, sizes)) for layer in layers]
    if batch is None and not dtype and not layout:
        return layers
    batch = None if batch is None else whole_number(batch, "batch", 1)
    if dtype:
        dtype = type_name(dtype) if isinstance(dtype, str) else element(dtype).name
    return [layer._replace(descriptor=_changed(layer.descriptor, batch, dtype, layout)) for layer in layers]


def _at_sizes(desc: Any, sizes: Mapping[str, int]) -> Any:
    """The layer with fixed sizes, if `sizes` names any of its ranges. The others then take their typical values."""
    ranges = ranges_in(desc)
    named = {each.name: sizes[each.name] for each in ranges if each.name in sizes}
    for each in ranges:
        if each.name in named and not each.holds(whole_number(named[each.name], f"the size {each.name}")):
            raise DescriptorError(f"the size {each.name}={named[each.name]} is outside the layer's range; use {each}")
    return dataclasses.replace(Sizes(named).fixed(desc)) if named else desc


def _changed(desc: Any, batch: int | None, dtype: str | None, layout: str | None) -> Any:
    changes: dict[str, Any] = {}
    if dtype and dtype != desc.dtype:
        if isinstance(desc, ConvDescriptor):
            kept = {name: getattr(desc, name) for name in ("padding_mode", "bias", "post_ops", *LAYOUTS)}
            desc = ConvDescriptor(**geometry_of(desc), **kept, **type_keywords(dtype))
        else:
            changes = {name: None for name in ("output_dtype", "residual_dtype") if hasattr(desc, name)}
            changes["dtype"] = dtype
    if layout:
        names = [field.name for field in dataclasses.fields(desc) if field.name.endswith("_layout")]
        changes |= {name: layout for name in names if getattr(desc, name) is not None}
    if batch:
        changes |= {name: (batch, *shape[1:]) for name, shape in _batched_shapes(desc).items()}
    return dataclasses.replace(desc, **changes)


def _batched_shapes(desc: Any) -> dict[str, tuple[int, ...]]:
    """The shapes that begin with the layer's batch, by their keywords."""
    names = ["input_shape", "residual_shape", "key_shape", "value_shape", "mask_shape"]
    if len(desc.input_shape) > 2:  # a product of plain matrices has its terms first
        names.append("other_shape")
    shapes = {name: getattr(desc, name, None) for name in names}
    return {name: shape for name, shape in shapes.items() if shape and shape[0] == desc.input_shape[0]}


def _suite(name: str) -> Iterator[NamedLayer]:
    for entry in SUITES[name].entries():
        if is_descriptor(entry.geometry):
            yield NamedLayer(entry.name, problems.read_descriptor(entry.geometry), entry.repeats)
            continue
        batch = entry.batch or SUITES[name].batch
        desc = ConvDescriptor.parse(f"mb{batch}{entry.geometry}", transposed=entry.transposed)
        # Training takes no gradient of the image.
        yield NamedLayer(entry.name, desc, entry.repeats, PASSES if desc.input_shape[1] > 3 else ("fwd", "upd"))


def _file(path: Path, transposed: bool | None, sizes: Mapping[str, int] | None) -> list[NamedLayer]:
    remarks = Remarks()
    try:
        found = _model(path, sizes) if path.suffix.lower() == ".onnx" else _text(path, transposed, remarks)
        layers = list(itertools.islice(found, MAX_LAYERS + 1))
    except OSError as error:
        raise DescriptorError(f"{path} cannot be read: {error.strerror}") from None
    except DescriptorError as error:
        raise DescriptorError(f"{path}: {error}") from None
    if len(layers) > MAX_LAYERS:
        raise DescriptorError(f"{path} has more than {MAX_LAYERS} layers; split it")
    for message in remarks.messages():
        if not layers:
            raise DescriptorError(f"{path} has no convolution left: {message}")
        warnings.warn(f"{path}: {message}", stacklevel=3)
    if not layers:
        raise DescriptorError(
            f"{path} has no convolution; give a benchdnn list, an ONEDNN_VERBOSE log, an ONNX model, or a CSV table "
            "with a header such as name,batch,in_channels,out_channels,size,kernel"
        )
    return layers


def _model(path: Path, sizes: Mapping[str, int] | None) -> Iterator[NamedLayer]:
    try:
        from convplan.onnx import convolutions
    except ImportError as error:
        raise UnsupportedError(str(error)) from None
    merged: dict[ConvDescriptor, NamedLayer] = {}
    for name, desc in convolutions(path, sizes):
        known = merged.get(desc) or NamedLayer(name, desc, 0, allowed_passes(desc))
        merged[desc] = known._replace(repeats=known.repeats + 1)
    return iter(merged.values())


def _text(path: Path, transposed: bool | None, remarks: Remarks) -> Iterator[NamedLayer]:
    lines = text_files.read_lines(path)
    if onednn_log.is_log(lines):
        return onednn_log.read_log(lines, remarks)
    if layer_json.is_json(lines):
        return layer_json.read_json(lines, transposed)
    text_files.refuse_long_lines(lines)
    if header := layer_csv.find_header(lines):
        return layer_csv.read_table(lines, *header, transposed, remarks)
    if any(map(_PRINTED.match, lines)):
        return _descriptors(lines)
    return benchdnn_lists.read_list(path, lines, transposed, remarks)


def _descriptors(lines: list[str]) -> Iterator[NamedLayer]:
    """A descriptor on each line, as `print` writes them."""
    for number, line in enumerate(lines, 1):
        if text := line.partition("#")[0].strip():
            with errors_at(f"line {number}"):
                yield NamedLayer(text, problems.read_descriptor(text))
