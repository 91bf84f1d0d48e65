"""`explain`: what a compiled or converted model runs where, and why."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

_NO_GRAPH = "No graph of the convplan back end ran. Pass the result of torch.compile(model, backend='convplan')."


@dataclass
class _Notes:
    graphs: list[str] = field(default_factory=list)  # their descriptions
    objections: list[str] = field(default_factory=list)  # to devices, one for each convolution that PyTorch ran there


_notes: ContextVar[_Notes | None] = ContextVar("notes", default=None)  # while `explain` runs


def explain(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> str:
    """Call a model once, and say what each graph of the convplan back end ran where.

    For a converted model, say which of its convolutions fell back to PyTorch because of their device.
    """
    notes = _Notes()
    token = _notes.set(notes)
    try:
        model(*inputs, **keywords)
    finally:
        _notes.reset(token)
    lines = [f"graph {number}: {text}" for number, text in enumerate(notes.graphs, 1)]
    for reason in dict.fromkeys(notes.objections):
        count = notes.objections.count(reason)
        lines.append(f"PyTorch runs {count} convolution{'s' * (count != 1)} itself, because {reason}")
    return "\n".join(lines) or _NO_GRAPH


def note(describe: Callable[[], str]) -> None:
    """Record the description of a graph that has just run, if `explain` is listening."""
    if notes := _notes.get():
        notes.graphs.append(describe())


def note_unplanned(reason: str, has_usable_devices: bool = True) -> None:
    outcome = "convplan runs each convolution alone and PyTorch the rest" if has_usable_devices else "it has no network"
    note(lambda: f"{outcome}, because {reason}")


def note_objection(reason: str) -> None:
    """Record that a convolution falls back to PyTorch because of its device."""
    if notes := _notes.get():
        notes.objections.append(reason)
