"""Writes the text of `Session.explain`: which pieces run where, and why."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from convplan.onnx.arranging.pieces import ModelPiece
from convplan.onnx.reading.branches import BRANCHES
from convplan.onnx.reading.dataflow import Op
from convplan.onnx.session.image import Shapes
from convplan.onnx.session.ports import shapes_in_words

_MOST_NAMED = 3  # how many of the nodes that share a reason are named


def explain(
    pieces: Sequence[ModelPiece],
    reasons: Mapping[Op, str],
    networks: Mapping[ModelPiece, Any],
    branches: Mapping[ModelPiece, Mapping[bool, str]],
    made_up: Shapes | None = None,
) -> str:
    """`branches` has the explanations within each If that is a piece of its own.

    `made_up` has the shapes that the pieces were chosen for, if no call has given those.
    """
    ours = sum(piece.ops[0] not in reasons for piece in pieces)
    theirs = len(pieces) - ours - len(branches)
    lines = [f"{ours} network{'s' * (ours != 1)} and {theirs} piece{'s' * (theirs != 1)} on ONNX Runtime"]
    if branches:
        lines[0] += f", and {len(branches)} If{'s' * (len(branches) != 1)} with networks within"
    if made_up:
        lines[0] += f", for {shapes_in_words(made_up)}"
    for number, piece in enumerate(pieces):
        if piece in branches:
            lines.append(f"piece {number}, the branches of If [{piece.ops[0].name}]")
            for holds, name in BRANCHES.items():
                text = branches[piece].get(holds, "it cannot run at these sizes")
                lines.append(textwrap.indent(f"{name}: {text}", "  "))
            continue
        is_theirs = piece.ops[0] in reasons
        where = "ONNX Runtime" if is_theirs else "convplan"
        lines.append(f"piece {number}, on {where}: {len(piece.ops)} node{'s' * (len(piece.ops) > 1)}")
        if is_theirs:
            lines += [f"  {line}" for line in listed({op: reasons[op] for op in piece.ops})]
            continue
        kinds = Counter(op.kind for op in piece.ops)
        lines.append("  " + ", ".join(f"{count} {kind}" for kind, count in kinds.items()))
        if piece in networks:
            lines.append(textwrap.indent(networks[piece].explanation, "  "))
    return "\n".join(lines)


def explain_lacking(reasons: Mapping[Op, str], error: Exception) -> str:
    lines = [f"The first run will choose the pieces, since made-up inputs did not serve: {error}"]
    return "\n".join(lines + [f"  {line}" for line in listed(reasons)])


def listed(reasons: Mapping[Op, str]) -> list[str]:
    """Describe the nodes that fall back, in one line for each operator and reason."""
    names: dict[tuple[str, str], list[str]] = {}
    for op, reason in reasons.items():
        names.setdefault((op.kind, reason), []).append(op.name)
    lines = []
    for (kind, reason), each in names.items():
        more = f" and {len(each) - _MOST_NAMED} more" if len(each) > _MOST_NAMED else ""
        lines.append(f"{kind} [{', '.join(each[:_MOST_NAMED])}{more}]: {reason}")
    return lines
