"""`Plan`: the decisions behind a layer, as a value."""

from __future__ import annotations

import json
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from convplan.layouts.checks import one_of
from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.stored import stored
from convplan.problem.passes import PASSES

FORMAT_VERSION = 1
_MAX_JSON = 1 << 16


@stored("Plan")
@dataclass(frozen=True, init=False)
class Plan:
    """A solver and its knobs for each pass. `create_layer` fills in the knobs that are missing, and checks them."""

    _passes: tuple[tuple[str, tuple[tuple[str, Any], ...]], ...]

    def __init__(self, passes: Mapping[str, Mapping[str, Any]]) -> None:
        if not isinstance(passes, Mapping) or not all(isinstance(knobs, Mapping) for knobs in passes.values()):
            raise DescriptorError(f"a plan maps pass names to mappings of knobs, not {shown(passes)}")
        frozen = {one_of(name, "pass_name", PASSES): _frozen_knobs(knobs) for name, knobs in passes.items()}
        object.__setattr__(self, "_passes", tuple((name, frozen[name]) for name in PASSES if name in frozen))

    def __repr__(self) -> str:
        return f"Plan({self._as_dict()})"

    @property
    def passes(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self._passes)

    def knobs(self, pass_name: str) -> dict[str, Any]:
        return self._as_dict()[one_of(pass_name, "pass_name", self.passes)]

    def replace(self, pass_name: str, **knobs: Any) -> Plan:
        known = self.knobs(pass_name)
        for name in knobs:
            one_of(name, "knob", known)
        return self.with_pass(pass_name, known | knobs)

    def with_pass(self, pass_name: str, knobs: Mapping[str, Any]) -> Plan:
        """A copy in which all of one pass's knobs are replaced. The new ones may name another solver."""
        return Plan({**self._as_dict(), one_of(pass_name, "pass_name", PASSES): knobs})

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, "passes": self._as_dict()})

    @classmethod
    def from_json(cls, text: str | bytes) -> Plan:
        try:
            if len(text) > _MAX_JSON:
                raise ValueError(f"it is longer than {_MAX_JSON} characters")
            stored = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
            version, passes = stored["version"], stored["passes"]
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise DescriptorError(f"this is not a plan as Plan.to_json writes it: {error!r}") from None
        if version != FORMAT_VERSION:
            raise DescriptorError(
                f"the plan has version {shown(version)} and this convplan reads {FORMAT_VERSION}; upgrade convplan"
            )
        return cls(passes)

    def _as_dict(self) -> dict[str, dict[str, Any]]:
        return {name: dict(knobs) for name, knobs in self._passes}


def _frozen_knobs(knobs: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    by_name = {str(knob): _frozen(knob, value) for knob, value in knobs.items()}
    return tuple(sorted(by_name.items()))


def _frozen(knob: str, value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, type):  # an array, or one of NumPy's scalars
        value = value.tolist()
    if isinstance(value, list | tuple) and all(isinstance(item, numbers.Integral) for item in value):
        return tuple(map(int, value))
    if not isinstance(value, bool | int | str):
        raise DescriptorError(f"knob {knob} is {shown(value)}; use a bool, an int, a string or a sequence of ints")
    return value
