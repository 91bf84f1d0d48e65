"""Times layers, fits the cost model to them and validates the fit, within a time budget."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

from convplan.calibration.fitting import Errors, errors, fitted
from convplan.calibration.measuring import Clock, Timed, timed_cases, with_measured_bandwidths
from convplan.codegen.targets.cpu import CpuTarget, host_target
from convplan.planning import calibrated
from convplan.planning.tuning_file import calibration_path
from convplan.tuning.other_programs import BUSY

_MEASURING_SHARE = 0.88  # of the budget; the rest is for fitting
_JUDGES = 4  # one case in this many is held out of the fit, to validate it
_LEAST_QUIET_SHARE = 0.75  # the share of the cases that must be undisturbed; the others are left out
_ERRORS = ("median error", "mean regret", "worst regret")


class Calibration(NamedTuple):
    target: CpuTarget  # with the new numbers
    timings: list[Timed]
    # The errors on the held-out cases: with the built-in numbers and any saved ones, and with the new ones.
    before: dict[str, Errors]
    after: Errors
    judges: int  # the number of held-out cases
    disturbed: bool  # whether other programs disturbed too many timings to leave them out

    @property
    def objection(self) -> str | None:
        """The reason why the new numbers must not replace the ones in use, or None."""
        if self.disturbed:
            return f"{BUSY}; calibrate again when the machine is idle"
        for numbers, theirs in self.before.items():
            for words, old, new in zip(_ERRORS, theirs, self.after, strict=True):
                if not new <= old:
                    return (
                        f"its {words} is {new:.2%}, and that of the {numbers} numbers {old:.2%}; "
                        "keep those, or give a larger --budget"
                    )
        return None


def calibrate(target: CpuTarget, threads: int, budget: float, report: Callable[[str], object]) -> Calibration:
    deadline = time.perf_counter() + _MEASURING_SHARE * budget
    clock = Clock(target, threads)
    measured, disturbed = with_measured_bandwidths(target, threads, clock)
    timings = []
    for each in timed_cases(target, threads, clock, deadline):
        timings.append(each)
        report(f"{len(timings)} layers timed, {max(deadline - time.perf_counter(), 0):.0f} s left")

    report("fitting")
    measured = dataclasses.replace(measured, gigahertz=round(clock.hertz / 1e9, 3))
    cases = [each for each in timings if len(each.plans) > 1]  # a lone plan would have no regret, whatever the numbers
    quiet = [each for each in cases if not each.disturbed]
    disturbed |= len(quiet) < _LEAST_QUIET_SHARE * len(cases)
    cases = cases if disturbed else quiet
    judges = cases[::_JUDGES]
    # There is no second fit to all the cases, so that the numbers that are judged are those that are saved.
    new = fitted(measured, threads, [each for number, each in enumerate(cases) if number % _JUDGES])
    before = {"built in": errors(target, threads, judges)}
    if (in_use := calibrated.calibrated(host_target(target.isa))).numbers_from == str(calibration_path()):
        before["earlier"] = errors(in_use, threads, judges)
    return Calibration(new, timings, before, errors(new, threads, judges), len(judges), disturbed)
