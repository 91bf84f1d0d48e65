"""Records each finished part of an experiment as a line of JSON, so that an interrupted experiment can resume."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from convplan.layouts.errors import DescriptorError, UnsupportedError, shown
from convplan.planning.saved import as_path

FORMAT_VERSION = 2
_START = b'{"journal_version": '  # how every line begins


class Journal:
    def __init__(self, file: Any) -> None:
        """The file need not exist yet. A file that is not a journal is refused, and never changed."""
        self._path = as_path(file)
        self._results: dict[str, Any] = {}
        try:
            with self._path.open("a+b") as stream:
                stream.seek(0)
                for number, line in enumerate(stream, 1):
                    self._read(number, line)
        except OSError as error:
            raise UnsupportedError(f"{self._path} cannot be opened: {error.strerror}") from None

    def find(self, question: Any) -> Any:
        return self._results.get(json.dumps(question, sort_keys=True))

    def add(self, question: Any, result: Any) -> None:
        line = json.dumps({"journal_version": FORMAT_VERSION, "question": question, "result": result})
        try:
            with self._path.open("a", encoding="utf-8") as stream:
                stream.write(f"\n{line}")  # a line that was cut short must not run into this one
        except OSError as error:
            raise UnsupportedError(f"{self._path} cannot be written: {error.strerror}") from None
        self._results[json.dumps(question, sort_keys=True)] = result

    def _read(self, number: int, line: bytes) -> None:
        line = line.removeprefix(b"\xef\xbb\xbf").strip()
        if not (line.startswith(_START) or _START.startswith(line)):
            raise DescriptorError(f"{self._path} is not the journal of an experiment (see line {number}); name another")
        try:
            stored = json.loads(line)
            version, question, result = stored["journal_version"], stored["question"], stored["result"]
        except (ValueError, KeyError, RecursionError):  # empty, or cut short as it was written: that part runs again
            return
        if version not in (1, FORMAT_VERSION):
            raise DescriptorError(
                f"{self._path} has version {shown(version)} and this convplan reads up to {FORMAT_VERSION}; "
                "upgrade convplan"
            )
        with contextlib.suppress(AttributeError, KeyError, TypeError):  # edited: that part runs again
            self._results[json.dumps(question, sort_keys=True)] = _from_version_1(result) if version == 1 else result


def _from_version_1(result: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has only the tuner's trials, as lists. Its earliest lines lack `invalid` and `disturbed`."""
    fields = ("knobs", "seconds", "spread", "disturbed")
    invalid = [who for who, regret in result["regret"].items() if regret is None]
    trials = [dict(zip(fields, trial, strict=False)) for trial in result["trials"]]
    return {"invalid": invalid, "disturbed": False, **result, "trials": trials}
