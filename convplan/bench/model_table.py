"""The table for a race between whole models: a row for each library, and for each way to run the model on convplan."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping

from convplan.bench.harness import Harness, remarks
from convplan.bench.peers import PEERS, may_round
from convplan.tuning import timing
from convplan.workbench.report import Column, Row

_MODEL_PEERS = ("pytorch", "onnxruntime", "openvino")
TOLERANCE = {"highest": 1e-3, "high": 5e-2, "medium": 0.25}  # by precision. Deep random networks magnify rounding


def rows(
    harness: Harness, race: timing.Race, differences: Mapping[str, float | None], limit: float | None, by_round: bool
) -> Iterator[Row]:
    """Begin the table, and yield its rows. A result is wrong if it differs from the reference by more than `limit`.

    With `by_round`, a speed-up is the median of the rounds' ratios. Otherwise it is the ratio of the median times.
    """
    timed_peers, seconds = [name for name in race.turns if name in PEERS], race.seconds
    columns = [Column("title", "", 14), Column("ms", "ms", 9, ".3f")]
    columns += [Column(f"over_{peer}", f"over {PEERS[peer].title}", 17, ".2f") for peer in timed_peers]
    if len(timed_peers) > 1:
        columns.append(Column("over_fastest", "over the fastest", 16, ".2f"))
    harness.report.begin([*columns, Column("difference", "difference", 10, ".1e"), Column("remarks", "", 0)])
    for name, turns in race.turns.items():
        speed_ups = {
            peer: timing.ratio(race.turns[peer], turns) if by_round else seconds[peer] / seconds[name]
            for peer in timed_peers
        }
        difference = differences[name]
        is_right = None
        if difference is not None and limit is not None and not may_round(name, harness.options.precision):
            is_right = difference <= limit
        harness.has_failed |= is_right is False
        yield {
            "model": harness.subject,
            "title": PEERS[name].title if name in PEERS else name,
            "ms": 1e3 * seconds[name],
            **{f"over_{peer}": speed_ups.get(peer) for peer in _MODEL_PEERS},
            "over_fastest": min(speed_ups.values(), default=None),
            "difference": difference,
            "correct": is_right,
            "disturbed": race.disturbed,
            "remarks": "  ".join(remarks(is_right, race.disturbed)),
        }


def show_mean(harness: Harness, title: str) -> None:
    """Show the mean speed-up of the rows with this title, if several models were timed."""
    ours = [row for row in harness.report.rows if row["title"] == title and row["over_fastest"]]
    if len(ours) > 1:
        mean = harness.report.facts["geometric_mean"] = statistics.geometric_mean(row["over_fastest"] for row in ours)
        words = f"{title} over the fastest peer: {mean:.2f}, as the geometric mean of {len(ours)} models"
        harness.report.say("  ".join([words, *remarks(True, any(row["disturbed"] for row in ours))]))
