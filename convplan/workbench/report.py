"""A command's rows, as a table for a terminal, as CSV or as JSON."""

from __future__ import annotations

import csv
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

Row: TypeAlias = Mapping[str, Any]

FORMAT_VERSION = 1
# Text that a spreadsheet takes for a formula, a number or a date: it starts with no letter, or looks like "dec1".
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/., ]*\d[-/.,\d ]*$", re.IGNORECASE
)


class Column(NamedTuple):
    """One column of the table in a terminal. CSV and JSON have every key of a row, whatever the columns."""

    key: str
    heading: str
    width: int
    number: str = ""  # the format of a numeric column, which is right-aligned

    def cell(self, value: Any) -> str:
        if self.number:
            if value is None:
                value = "-"
            text = value if isinstance(value, str) else format(value, self.number)
            return text.rjust(self.width)
        text = "".join(letter if letter.isprintable() else " " for letter in str(value or ""))
        if self.width and len(text) > self.width:
            text = "..." + text[3 - self.width :]
        return text.ljust(self.width)


class Report:
    """Tables and CSV appear row by row. JSON appears at the end, with the rows so far if the command is stopped."""

    def __init__(self, style: str, **facts: Any) -> None:
        self.style, self.facts = style, facts
        self.rows: list[Row] = []
        self._columns: Sequence[Column] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if self.style == "json" and (self.rows or kind is None):
            print(json.dumps({"version": FORMAT_VERSION, **self.facts, "rows": self.rows}, indent=1))

    def say(self, text: str) -> None:
        """Print text that goes with the table, and is left out of CSV and JSON."""
        if self.style == "table":
            print(text, flush=True)

    def begin(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self.show({column.key: column.heading for column in columns})

    def show(self, row: Row) -> None:
        if self._columns:
            self.say(table_line(self._columns, row))

    def add(self, row: Row, **shown: Any) -> None:
        """Add a row to the output. The cells in `shown` appear only in the table."""
        self.show({**row, **shown})
        if self.style == "csv":
            writer = csv.writer(sys.stdout, lineterminator="\n")
            if not self.rows or list(row) != list(self.rows[-1]):  # studies may differ in their columns
                writer.writerow(row.keys())
            writer.writerow([csv_cell(value) for value in row.values()])
            sys.stdout.flush()
        self.rows.append(row)


def table_line(columns: Sequence[Column], row: Row) -> str:
    return "  ".join(column.cell(row.get(column.key, "")) for column in columns).rstrip()


def is_above_roof(row: Row) -> bool:
    return (row["share_of_roof"] or 0) > 1


def roof_cell(row: Row) -> str | None:
    """The roof's name, marked where the row's share of it is above 100%."""
    return f"{row['roof']}*" if is_above_roof(row) else row["roof"]


def csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, dict | list | tuple):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = " ".join(value.splitlines()) if "\r" in value else value
    if _NOT_TEXT.match(text) and not text.startswith("/"):
        return "'" + text  # the apostrophe makes a spreadsheet keep it as text
    return text
