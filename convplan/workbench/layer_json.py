"""Reads the layers back from a command's JSON, or from trials in JSON lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from convplan.layouts.errors import DescriptorError, shown
from convplan.workbench import report, trial_files
from convplan.workbench.layer_csv import layer_of_row
from convplan.workbench.named_layer import NamedLayer, errors_at

_OPENING, _OPENING_WITHIN = re.compile(r'[\s\[]*\{\s*("|$)'), 20  # lines
_COLUMNS = ("name", "problem", "descriptor", "transposed", "dtype", "repeats", "pass")
_KINDS = "give the --json of explain, bench or tune, or a file of trials"


def is_json(lines: Sequence[str]) -> bool:
    """Whether the text is JSON, even below stray lines, so that the error can name those lines as the fault."""
    return any(_OPENING.match(line) for line in lines[:_OPENING_WITHIN])


def read_json(lines: Sequence[str], transposed: bool | None) -> Iterator[NamedLayer]:
    rows = [row for document in _documents("\n".join(lines)) for row in _rows(document)]
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or not _is_text(row.get("problem", row.get("descriptor"))):
            raise DescriptorError(f"row {number} has no layer as text under problem or descriptor; {_KINDS}")
        cells = {name: str(row[name]) for name in _COLUMNS if row.get(name) not in (None, "")}
        if row.get("benchdnn"):
            cells["problem"] = str(row["benchdnn"])
        with errors_at(f"row {number}"):
            yield layer_of_row(cells, transposed)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _documents(text: str) -> Iterator[Any]:
    """The JSON documents in the text: a single one, or one for each line."""
    decoder, end = json.JSONDecoder(), 0
    while True:
        while text[end : end + 1].isspace():
            end += 1
        if end == len(text):
            return
        try:
            document, end = decoder.raw_decode(text, end)
        except (ValueError, RecursionError) as error:
            raise DescriptorError(
                f"it looks like JSON, but is damaged ({error}); mend that, or write it again"
            ) from None
        yield document


def _rows(document: Any) -> list[Any]:
    is_trial = isinstance(document, dict) and "descriptor" in document and "rows" not in document
    if not is_trial and not (isinstance(document, dict) and isinstance(document.get("rows"), list)):
        raise DescriptorError(f"it is JSON without rows of layers; {_KINDS}")
    known = trial_files.FORMAT_VERSION if is_trial else report.FORMAT_VERSION
    if str(version := document.get("version")) not in [str(each + 1) for each in range(known)]:
        raise DescriptorError(
            f"it has version {shown(version)} and this convplan reads up to {known}; upgrade convplan"
        )
    return [document] if is_trial else list(document["rows"])
