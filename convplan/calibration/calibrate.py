"""Measures, fits and judges the fit, within a budget of time."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

from convplan.calibration.fitting import Errors, errors, fitted
from convplan.calibration.measuring import Clock, Timed, timed_cases, with_measured_bandwidths
from convplan.codegen.cpu.target import CpuTarget

_MEASURING_SHARE = 0.88  # of the budget; the rest is for fitting
_JUDGES = 4  # one case in this many is kept from the first fit


class Calibration(NamedTuple):
    target: CpuTarget  # with the new numbers
    timings: list[Timed]
    # Of the built-in factors and of fitted ones, on cases that the fit did not see.
    before: Errors
    after: Errors
    judges: int  # those cases


def calibrate(target: CpuTarget, threads: int, budget: float, report: Callable[[str], object]) -> Calibration:
    deadline = time.perf_counter() + _MEASURING_SHARE * budget
    clock = Clock(target, threads)
    measured = with_measured_bandwidths(target, threads, clock)
    timings = []
    for each in timed_cases(target, threads, clock, deadline):
        timings.append(each)
        report(f"{len(timings)} layers timed, {max(deadline - time.perf_counter(), 0):.0f} s left")

    report("fitting")
    measured = dataclasses.replace(measured, gigahertz=round(clock.hertz / 1e9, 3))
    judges = timings[::_JUDGES]
    others = [each for number, each in enumerate(timings) if number % _JUDGES]
    before = errors(target, threads, judges)
    after = errors(fitted(measured, threads, others), threads, judges)
    return Calibration(fitted(measured, threads, timings), timings, before, after, len(judges))
