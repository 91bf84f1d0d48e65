"""Writes the text of `Session.explain`: which pieces run where, and why."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any

from convplan.onnx.session.arrangement import PieceArrangement, listed
from convplan.onnx.session.regions import OnnxRegion


def explain(arrangement: PieceArrangement, made_up: Mapping[str, Any] | None = None) -> str:
    """`made_up` has the feeds that the pieces were chosen for, if no caller gave those."""
    pieces = arrangement.pieces
    ours = [piece for piece in pieces if isinstance(piece, OnnxRegion)]
    theirs = len(pieces) - len(ours)
    lines = [f"{len(ours)} network{'s' * (len(ours) != 1)} and {theirs} piece{'s' * (theirs != 1)} on ONNX Runtime"]
    if made_up is not None:
        lines[0] += "".join(f", for {name} of shape {list(each.shape)}" for name, each in made_up.items())
    for number, piece in enumerate(pieces):
        where = "convplan" if isinstance(piece, OnnxRegion) else "ONNX Runtime"
        lines.append(f"piece {number}, on {where}: {len(piece.ops)} node{'s' * (len(piece.ops) > 1)}")
        if not isinstance(piece, OnnxRegion):
            lines += [f"  {line}" for line in listed({op: arrangement.reasons[op] for op in piece.ops})]
            continue
        lines.append(
            "  " + ", ".join(f"{count} {kind}" for kind, count in Counter(op.kind for op in piece.ops).items())
        )
        compiled = [variant.network for _, variant in piece.variants.entries if variant.network]
        lines += [textwrap.indent(each.image.explanation, "  ") for each in compiled]
        if piece.handed_back:
            lines.append(f"  ONNX Runtime took the latest call that no network fitted: {piece.handed_back}")
    return "\n".join(lines)


def explain_lacking(arrangement: PieceArrangement, error: Exception) -> str:
    lines = [f"The first run will choose the pieces, since made-up inputs did not serve: {error}"]
    return "\n".join(lines + [f"  {line}" for line in listed(arrangement.reasons)])
