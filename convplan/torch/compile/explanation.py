"""`explain`: what a compiled model runs where, and why."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from convplan.torch.compile.programs import Program
from convplan.torch.compile.regions import BoundRegion, Region
from convplan.torch.compile.symbolic import is_number

_graphs: ContextVar[list[str] | None] = ContextVar("graphs", default=None)  # in words, while `explain` is at work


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


def note(program: Program, regions: Sequence[BoundRegion]) -> None:
    found = _graphs.get()
    if found is None:
        return
    lines, waiting, calls = [], list(regions), 0
    for each in program.order:
        if isinstance(each, Region):
            lines.append(f"network, for {len(each.nodes)} nodes:")
            lines += [f"  {line}" for line in waiting.pop(0).latest.image.explanation.splitlines()]
        elif each.name in program.kept and each.target is not operator.getitem and not is_number(each):
            lines.append(f"PyTorch runs {each.name} ({each.target}): {program.reasons[each]}")
            calls += 1
    heading = f"{_counted(len(regions), 'network')} and {_counted(calls, 'call')} of PyTorch's"
    found.append("\n  ".join([heading, *lines]))


def note_unplanned(reason: str) -> None:
    found = _graphs.get()
    if found is not None:
        found.append(f"convplan runs each convolution alone and PyTorch the rest, because {reason}")


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
