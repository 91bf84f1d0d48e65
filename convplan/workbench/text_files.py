"""Turns a file into lines, within limits that are several times oneDNN's largest list."""

from __future__ import annotations

from pathlib import Path

from convplan.layouts.errors import DescriptorError

MAX_BYTES, MAX_LINES = 64 << 20, 2_000_000
LONGEST_LINE = 20_000
_SAVE_AS = 'save it as UTF-8, which a spreadsheet calls "CSV UTF-8"'


def read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DescriptorError(f"it cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise DescriptorError(f"it is larger than {MAX_BYTES >> 20} MiB; keep a part, such as one training step")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise DescriptorError(f"line {number}: it is not UTF-8 text; {_SAVE_AS}") from None
    if "\0" in text:
        raise DescriptorError(f"it is not text, or not UTF-8; {_SAVE_AS}")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n", MAX_LINES)
    if len(lines) > MAX_LINES:
        raise DescriptorError(f"it has more than {MAX_LINES} lines; keep a part, such as one training step")
    return lines


def refuse_long_lines(lines: list[str]) -> None:
    for number, line in enumerate(lines, 1):
        if len(line) > LONGEST_LINE:
            raise DescriptorError(f"line {number}: it has more than {LONGEST_LINE} characters; give each layer a line")
