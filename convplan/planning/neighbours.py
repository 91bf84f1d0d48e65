"""Plans that differ from another by one step of one knob. The planner walks them by estimate, and the tuner by time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


class Steps:
    def __init__(self, proposals: Iterable[Mapping[str, Any]]) -> None:
        """A knob that is a word may take the values that it has in `proposals`."""
        self._words: defaultdict[str, set[str]] = defaultdict(set)
        for knobs in proposals:
            for name, value in knobs.items():
                if type(value) is str:
                    self._words[name].add(value)

    def of(self, name: str, value: Any) -> Iterator[Any]:
        """The values that are one step from `value`, for the knob `name`. They need not be valid."""
        if isinstance(value, tuple):
            for i, size in enumerate(value):
                for step in self.of(name, size):
                    yield (*value[:i], step, *value[i + 1 :])
        elif isinstance(value, bool):
            yield not value
        elif isinstance(value, str):
            yield from sorted(self._words[name] - {value})
        else:
            near = (value - 1, value + 1) if value < 16 else ()
            yield from sorted({2 * value, (value + 1) // 2, *near} - {value})
