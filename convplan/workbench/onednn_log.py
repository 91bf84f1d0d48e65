"""Reads the logs that ONEDNN_VERBOSE makes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convplan.layouts.errors import DescriptorError
from convplan.workbench.named_layer import NamedLayer, Remarks, errors_at
from convplan.workbench.onednn_types import DIRECTIONS, TYPE_PATTERN, Types, typing_of
from convplan.workbench.problems import is_problem, read_problem

_EVENT = re.compile(r"exec(:external)?|create(:\w*cache\w*)?")


class _Record(NamedTuple):
    kind: str
    pass_name: str
    types: Types
    problem: str


def is_log(lines: Sequence[str]) -> bool:
    return any(_is_from_onednn(line.lower()) for line in lines)


def read_log(lines: Sequence[str], remarks: Remarks) -> Iterator[NamedLayer]:
    """The convolutions that ran, each with its count. If the log has no runs, the convolutions that were created."""
    found: dict[str, Counter[_Record]] = {"exec": Counter(), "create": Counter()}
    first_lines: dict[_Record, int] = {}
    for number, line in enumerate(map(str.lower, lines), 1):
        if "convolution" not in line or not _is_from_onednn(line):
            continue
        # The fields' places have changed between versions, so they are found by their contents.
        fields = [field.strip() for field in line.split(",")]
        event = next(filter(_EVENT.fullmatch, fields), None)
        kind = next((field for field in fields if field in ("convolution", "deconvolution")), None)
        if not event or not kind:
            continue
        direction = next(filter(DIRECTIONS.get, fields), None)
        if direction and fields[-1] and is_problem(fields[-2]):
            record = _Record(kind, DIRECTIONS[direction], _types(line), fields[-2])
            found[event.partition(":")[0]][record] += 1
            first_lines.setdefault(record, number)
        elif number == len(lines):  # the program was stopped as it wrote
            remarks.add("the last record is cut short, and is left out", f"line {number}")
        else:
            raise DescriptorError(f"line {number}: this convolution's record is incomplete; remove the line")
    names: dict[tuple[str, ...], str] = {}
    for record, runs in (found["exec"] or dict.fromkeys(found["create"], 1)).items():
        typing = typing_of(record.types, record.pass_name)
        if typing.remark:
            remarks.add(typing.remark, f"{record.problem} (line {first_lines[record]})")
        if not typing.keywords:
            continue
        with errors_at(f"line {first_lines[record]}"):
            desc = read_problem(record.problem, record.kind == "deconvolution", **dict(typing.keywords)).descriptor
        next_name = f"{record.kind.removesuffix('olution')} {len(names) + 1}"
        name = names.setdefault((record.kind, desc.dtype, record.problem), next_name)
        yield NamedLayer(name, desc, runs, (record.pass_name,))


def _is_from_onednn(line: str) -> bool:
    """Whether a line is a record of oneDNN's log. A record that a list quotes in a comment does not count."""
    mark = re.search(r"dnnl?_verbose,", line)
    return mark is not None and not re.search(r"^\s*(#|//)|\s#\s", line[: mark.start()])


def _types(line: str) -> Types:
    def of(tensor: str, default: str) -> str:
        match = re.search(rf"{tensor}[_:]({TYPE_PATTERN})", line)
        return match[1] if match else default

    source = of("src", "f32")
    return Types(source, of("wei", source), of("dst", source))
