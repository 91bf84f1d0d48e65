"""Where a repacked or transformed filter lives, and when it is made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from convplan.codegen.ir.access import Home, Range
from convplan.codegen.ir.program import Stage, each_item
from convplan.codegen.ir.statements import Statement


class FilterHome(NamedTuple):
    """Says whether each work item packs its own copy of the filter, or a stage packs one that all items share."""

    pack_filter: str  # the knob: "per item" or "shared"
    constant_filter: bool  # if so, a shared copy is made once when the filter is bound, and not at each run

    @property
    def is_shared(self) -> bool:
        return self.pack_filter == "shared"

    @property
    def memory(self) -> Home:
        if not self.is_shared:
            return "private"
        return "prepared" if self.constant_filter else "shared"

    def stage(self, name: str, items: Sequence[Range], body: Sequence[Statement]) -> Stage:
        """The stage that makes a shared copy."""
        return each_item(name, items, body, "bind" if self.constant_filter else "start")
