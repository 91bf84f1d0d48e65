"""`explain`: what a compiled model runs where, and why."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

_graphs: ContextVar[list[str] | None] = ContextVar("graphs", default=None)  # descriptions, while `explain` runs


def explain(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> str:
    """Call a model that was compiled with the convplan back end once, and say what each of its graphs ran where."""
    found: list[str] = []
    token = _graphs.set(found)
    try:
        model(*inputs, **keywords)
    finally:
        _graphs.reset(token)
    if not found:
        return "No graph of the convplan back end ran. Pass the result of torch.compile(model, backend='convplan')."
    return "\n".join(f"graph {number}: {text}" for number, text in enumerate(found, 1))


def note(describe: Callable[[], str]) -> None:
    """Record the description of a graph that has just run, if `explain` is listening."""
    if (found := _graphs.get()) is not None:
        found.append(describe())


def note_unplanned(reason: str) -> None:
    note(lambda: f"convplan runs each convolution alone and PyTorch the rest, because {reason}")
