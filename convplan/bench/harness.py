"""What every benchmark shares: its threads and peers, its races, and the report that its figures go to."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from convplan.layouts.checks import whole_number
from convplan.layouts.errors import DescriptorError
from convplan.planning.explore import target_of
from convplan.planning.layer_planner import checked_threads
from convplan.tuning import timing
from convplan.workbench import options as given
from convplan.workbench.report import Column, Report

_ALWAYS_TAKEN = ("layers", "style", "against", "alone")


class Harness:
    def __init__(self, options: Namespace, report: Report) -> None:
        self.options, self.report = options, report
        target = target_of(options.device, options.isa)
        self.threads = checked_threads(options.threads, target)
        self.machine = report.facts["machine"] = given.machine(target, options)
        self.peers: list[str] = []  # the other libraries to time, as keys of `peers.PEERS`
        self.has_failed = False  # makes the exit status 1
        self.disturbed: list[str] = []  # what was being timed in each race that other programs disturbed
        self.subject = ""  # what is being timed now

    def refuse_options_but(self, used: str, benchmark: str) -> None:
        for option, value in vars(self.options).items():
            if value != self.options.default_of(option) and option not in (*used.split(), *_ALWAYS_TAKEN):
                raise DescriptorError(f"{benchmark} does not use --{option.replace('_', '-')}; leave it out")

    def rounds(self, default: int = 5) -> int:
        return default if self.options.rounds is None else whole_number(self.options.rounds, "--rounds", 1)

    def batch(self, default: int = 1) -> int:
        return default if self.options.batch is None else whole_number(self.options.batch, "--batch", 1)

    def race(self, runs: Mapping[Any, Any], rounds: int = 5, rest: float = timing.REST_SECONDS) -> timing.Race:
        """`timing.race`, with a note of any disturbance. --rounds overrides `rounds`."""
        race = timing.race(runs, self.threads, self.rounds(rounds), rest)
        if race.disturbed:
            self.disturbed.append(self.subject)
        return race

    def begin_study(self, name: str) -> None:
        self.subject = name
        self.report.say(f"{name}, {self.machine}")
        self.report.begin([Column("value", "figure", 9, ".4g"), Column("unit", "", 3), Column("words", "of what", 0)])

    def check(self, what: str, difference: float, limit: float) -> None:
        """Fail the command, and say so, if a study's result is further than `limit` from its peer's, or is NaN."""
        if not difference <= limit:
            self.has_failed = True
            warnings.warn(f"{what} is WRONG: it differs from its peer's by {difference:.1e}", stacklevel=2)

    def figure(self, what: str, value: float, unit: str = "x") -> None:
        """Report a study's figure. It is marked if any race of the study so far was disturbed."""
        disturbed = self.subject in self.disturbed
        row = {"study": self.subject, "what": what, "value": float(value), "unit": unit, "disturbed": disturbed}
        self.report.add(row, words="  ".join([what, *remarks(True, disturbed)]))


def remarks(is_right: bool | None, is_disturbed: bool) -> list[str]:
    """The warnings that stand beside a row's figures. `is_right` is None if the result was not checked."""
    applies = {"WRONG": is_right is False, "not checked": is_right is None, "DISTURBED": is_disturbed}
    return [words for words in applies if applies[words]]
