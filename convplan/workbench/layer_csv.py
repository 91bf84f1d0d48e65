"""Reads a table of layers, as a spreadsheet saves it."""

from __future__ import annotations

import csv
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from convplan.layouts.checks import some_of
from convplan.layouts.errors import DescriptorError, shown
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import Descriptor
from convplan.problem.descriptor_text import is_descriptor
from convplan.problem.passes import PASSES
from convplan.workbench.named_layer import NamedLayer, Remarks, count, errors_at, type_keywords, type_name
from convplan.workbench.problems import is_problem, read_descriptor, read_problem, shapes_text

_HEADER_WITHIN = 200  # lines
_AXES = ("d", "h", "w")
# Our name for each column, and the other headings that are accepted for it.
_GEOMETRY = {
    "batch": "mb n batchsize",
    "in_channels": "ic c cin inputchannels",
    "out_channels": "oc k cout outputchannels filters",
    "groups": "g",
    "size": "inputsize imagesize",
    "kernel": "kernelsize filtersize",
    "stride": "strides",
    "padding": "pad",
    "dilation": "dilations",
    "output_padding": "",
    "size_d": "id d depth",
    "size_h": "ih h height",
    "size_w": "iw w width length",
    "kernel_d": "kd kerneldepth",
    "kernel_h": "kh r kernelheight",
    "kernel_w": "kw s kernelwidth",
    "stride_d": "sd stridedepth",
    "stride_h": "sh strideheight",
    "stride_w": "sw stridewidth",
    "padding_d": "pd padd",
    "padding_h": "ph padh",
    "padding_w": "pw padw",
    "dilation_d": "dild dilationdepth",
    "dilation_h": "dilh dilationheight",
    "dilation_w": "dilw dilationwidth",
}
_OTHERS = {
    "name": "layer layername",
    "problem": "benchdnn",
    "transposed": "",
    "dtype": "type",
    "repeats": "count",
    "pass": "passes",
    "notes": "note comment comments remark remarks description",
}
_KEYWORDS = ("layout", *(field.name for field in dataclasses.fields(ConvDescriptor)))
# The types that a convolution's descriptor in a file of trials has where it does not give them.
_TYPES_OF_TRIALS = dict.fromkeys(
    ("filter_dtype", "output_dtype", "grad_input_dtype", "grad_filter_dtype", "bias_dtype"), "float32"
)
_NUMERIC = ("repeats", *_GEOMETRY)
_SCIENTIFIC = re.compile(r"[+-]?\d{1,15}(?:[.,]\d{1,30})?[eE][+-]?\d{1,3}")
_FLAGS = {**dict.fromkeys(("true", "yes", "y", "1"), True), **dict.fromkeys(("false", "no", "n", "0"), False)}


def _squeezed(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading.lower())


def _columns_by_heading() -> dict[str, str]:
    columns = {}
    for name, others in (_GEOMETRY | _OTHERS).items():
        for heading in (name, *others.split()):
            columns[_squeezed(heading)] = name
    return columns


_COLUMNS = _columns_by_heading()


def find_header(lines: Sequence[str]) -> tuple[int, str] | None:
    """The index of the header's line and the delimiter, or None if the text is not a table."""
    for i, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in ",;\t|":
            known = {_COLUMNS.get(_squeezed(cell).strip('"')) for cell in line[:4096].split(delimiter)} - {None}
            if ("problem" in known or len(known) >= 3) and not line.lstrip().startswith("#"):
                return i, delimiter
    return None


def read_table(
    lines: Sequence[str], start: int, delimiter: str, transposed: bool | None, remarks: Remarks
) -> Iterator[NamedLayer]:
    # Comments are blanked first, because a quote in one would swallow the rows below it.
    text = ("\n" if line.lstrip(' "').startswith("#") else line + "\n" for line in lines[start:])
    rows = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    try:
        with errors_at(f"line {start + 1}"):
            headings = [cell.strip() for cell in next(rows)]
            columns = _columns(headings)
        for heading, name in zip(headings, columns, strict=True):
            if not name and _squeezed(heading) in map(_squeezed, _KEYWORDS):
                remarks.add("these columns are passed over; to give them, write the problem as a descriptor", heading)
        needed = next((name for name in ("descriptor", "problem") if name in columns), None)
        last_needed = max(i for i, name in enumerate(columns) if name in ("problem", "descriptor", *_GEOMETRY))
        for raw in rows:
            cells = [cell.strip() for cell in raw]
            line = start + rows.line_num
            if not any(cells) or cells == headings:
                continue
            with errors_at(f"line {line}"):
                if any(cells[len(columns) :]):
                    raise DescriptorError(f"it has more cells than the header; quote any that has a {delimiter!r}")
                if len(cells) <= last_needed:
                    raise DescriptorError(f"it has {len(cells)} of the {len(columns)} cells; start a remark with #")
                if any(_swallows_a_row(cell, delimiter, last_needed) for cell in cells):
                    raise DescriptorError("a quoted cell that ends here takes in other rows; close its quote")
                row = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
                if needed and needed not in row:
                    raise DescriptorError(f"its {needed} is empty; give the layer there, or start a remark with #")
                if "name" in row:
                    row["name"] = row["name"].removeprefix("'")  # the mark that keeps it text in a spreadsheet
                yield layer_of_row(row, transposed)
            for name in _NUMERIC:
                if _may_be_rounded(row.get(name, "")):
                    remarks.add("a spreadsheet may have rounded these numbers", f"{row[name]} (line {line})")
    except csv.Error as error:
        raise DescriptorError(f"line {start + rows.line_num}: {error}") from None


def _swallows_a_row(cell: str, delimiter: str, delimiters_in_a_row: int) -> bool:
    """Whether a quote was left open. A note may have several lines, but none that looks like a row."""
    later_lines = cell.split("\n")[1:]
    return any(line.count(delimiter) >= max(delimiters_in_a_row, 1) or is_problem(line) for line in later_lines)


def _may_be_rounded(cell: str) -> bool:
    """Whether digits are missing from a number, as when a spreadsheet saves 1024 as 1.02E+03."""
    return bool(_SCIENTIFIC.fullmatch(cell)) and int(Decimal(cell.replace(",", ".")).as_tuple().exponent) > 0


def _columns(headings: Sequence[str]) -> list[str]:
    """Our name for each column, or "" for a column that is ignored."""
    squeezed = [_squeezed(heading) for heading in headings]
    columns = [_COLUMNS.get(heading, "") for heading in squeezed]
    if "descriptor" in squeezed and "benchdnn" in squeezed:  # as in a table of trials
        columns[squeezed.index("descriptor")] = "descriptor"
    for i, (heading, name) in enumerate(zip(headings, columns, strict=True)):
        if name and name != "notes" and name in columns[:i]:
            raise DescriptorError(f"the columns {headings[columns.index(name)]!r} and {heading!r} both give the {name}")
        if name in _GEOMETRY and "problem" in columns:
            raise DescriptorError(f"the problem column already gives the geometry; remove the column {heading!r}")
        # An unknown column could be a misspelt stride, unless a problem column gives the geometry, as in our reports.
        if not name and heading and not heading.startswith("#") and "problem" not in columns:
            raise DescriptorError(
                f"the column {heading!r:.60} is not known; start its heading with # to pass over it, or use one of "
                f"{', '.join([*list(_GEOMETRY)[:10], *_OTHERS])}"
            )
    if "problem" not in columns and not {"in_channels", "out_channels"} <= set(columns):
        raise DescriptorError("the header needs a problem column, or in_channels, out_channels, size and kernel")
    return columns


def layer_of_row(row: Mapping[str, str], transposed: bool | None) -> NamedLayer:
    """The layer that a row describes. `row` has the non-empty cells, under our names for their columns."""
    if "transposed" in row:
        if row["transposed"].lower() not in _FLAGS:
            raise DescriptorError(f"transposed is {row['transposed']!r:.60}; use true or false")
        transposed = _FLAGS[row["transposed"].lower()]
    dtype = row.get("dtype", "float32")
    if "descriptor" in row:
        layer = NamedLayer(row.get("problem", row["descriptor"]), _agreed(_of_a_trial(row), row, transposed))
    elif is_descriptor(row.get("problem", "")):
        layer = NamedLayer(row["problem"], _agreed(read_descriptor(row["problem"]), row, transposed))
    elif "problem" in row:
        layer = read_problem(row["problem"], transposed, **type_keywords(dtype))
    else:
        desc = ConvDescriptor(**_geometry(row, bool(transposed)), **type_keywords(dtype))
        shapes = ("x".join(map(str, shape)) for shape in (desc.input_shape, desc.filter_shape))
        layer = NamedLayer(" by ".join(shapes), desc)
    return NamedLayer(
        row.get("name", layer.name),
        layer.descriptor,
        _count(row, "repeats", layer.repeats),
        some_of(re.findall(r"\w+", row.get("pass", "").lower()) or PASSES, "pass", PASSES),
    )


def _of_a_trial(row: Mapping[str, str]) -> Descriptor:
    text = row["descriptor"]
    desc = read_descriptor(text, **_TYPES_OF_TRIALS if text.lower().startswith("convdescriptor") else {})
    if "problem" in row and row["problem"].lower() != shapes_text(desc):
        raise DescriptorError(
            f"benchdnn is {shown(row['problem'])} and the descriptor has other shapes; empty that cell"
        )
    return desc


def _agreed(desc: Descriptor, row: Mapping[str, str], transposed: bool | None) -> Descriptor:
    """Check that the row's other cells agree with its descriptor, which already gives the whole layer."""
    if type_name(row.get("dtype", desc.dtype)) != desc.dtype:
        raise DescriptorError(f"dtype is {shown(row['dtype'])} and the problem's is {desc.dtype}; give it once")
    if "transposed" in row and transposed != getattr(desc, "transposed", False):
        raise DescriptorError(f"transposed is {row['transposed']} and the problem says otherwise; give it once")
    return desc


def _geometry(row: Mapping[str, str], transposed: bool) -> dict[str, Any]:
    inputs = _count(row, "in_channels")
    outputs = _count(row, "out_channels")
    groups = _count(row, "groups", 1)
    if inputs % groups or outputs % groups:
        raise DescriptorError(f"groups is {groups}, which must divide both {inputs} and {outputs} channels")
    axes = "".join(a for a in _AXES if f"size_{a}" in row)
    if "size" in row and not axes:
        axes = ("??" + "".join(_AXES))[-_rank(row) :]
    if not axes or not "??dhw".endswith(axes):
        raise DescriptorError("the size is missing or incomplete; give size (as in 56x56), height and width, or length")
    size, kernel = (_per_axis(row, name, axes, None) for name in ("size", "kernel"))
    word = row.get("padding", "").lower()
    return {
        "input_shape": (_count(row, "batch", 1), inputs, *size),
        "filter_shape": (inputs, outputs // groups, *kernel) if transposed else (outputs, inputs // groups, *kernel),
        "stride": _per_axis(row, "stride", axes, 1),
        "dilation": _per_axis(row, "dilation", axes, 1),
        "padding": word if word in ("same", "valid", "causal") else _per_axis(row, "padding", axes, 0),
        "output_padding": _per_axis(row, "output_padding", axes, 0),
        "groups": groups,
        "transposed": transposed,
    }


def _rank(row: Mapping[str, str]) -> int:
    """The number of axes of a row with a size column. A bare number suits any, but (2000,) has just one."""
    shown_by = {}
    for name in ("size", "kernel", "stride", "dilation"):  # not padding, since a pair may be one axis's two ends
        if name in row and (len(numbers := _numbers(row[name], name)) > 1 or _is_bracketed(row[name])):
            shown_by[name] = len(numbers)
        elif len(columns := [a for a in _AXES if f"{name}_{a}" in row]) > 1:
            shown_by[name] = len(columns)
    if not shown_by:
        (size,) = _numbers(row["size"], "size")
        raise DescriptorError(f"size {size} could be a line or a square; write ({size},) or {size}x{size}")
    return shown_by.get("size", max(shown_by.values()))


def _is_bracketed(cell: str) -> bool:
    return cell[0] + cell[-1] in ("()", "[]")


def _per_axis(row: Mapping[str, str], name: str, axes: str, default: int | None) -> list[int]:
    own = {a: _numbers(row[f"{name}_{a}"], f"{name}_{a}") for a in _AXES if f"{name}_{a}" in row}
    if own and (name in row or set(own) != set(axes) or any(len(numbers) > 1 for numbers in own.values())):
        raise DescriptorError(f"give {name} in one cell, or as one number in a column for each of the {len(axes)} axes")
    if own:
        return [own[a][0] for a in axes]
    if name not in row and default is None:
        raise DescriptorError(f"{name} is missing")
    numbers = _numbers(row.get(name, str(default)), name)
    if len(numbers) not in (1, len(axes)):
        raise DescriptorError(f"{name} is {row[name]!r:.60}; give one number, or one for each of the {len(axes)} axes")
    return numbers * (len(axes) // len(numbers))


def _numbers(cell: str, name: str) -> list[int]:
    """The whole numbers in a cell such as 3, 3.0, 1.6E+01, 3x3 or (3, 3)."""
    parts = re.split("[,;]", cell[1:-1].rstrip(",; ")) if _is_bracketed(cell) else re.split(r"[xX*\u00d7]", cell)
    found = [_whole(part.strip()) for part in parts]
    if None in found or len(found) > 5:
        raise DescriptorError(f"{name} is {shown(cell)}; write whole numbers without separators, as in 16000 or 3x3")
    return [number for number in found if number is not None]


def _whole(text: str) -> int | None:
    if _SCIENTIFIC.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        return int(number) if abs(number) < 10**15 and number == int(number) else None
    match = re.fullmatch(r"([+-]?\d{1,15})(?:[.,](0+))?", text)
    if not match or match[2] == "000":  # 16.000 and 16,000 each have two meanings
        return None
    return int(match[1])


def _count(row: Mapping[str, str], name: str, default: int | None = None) -> int:
    if name not in row and default is None:
        raise DescriptorError(f"{name} is missing")
    return count("x".join(map(str, _numbers(row.get(name, str(default)), name))), name)
