"""Fits the factors to timings, by least squares on logarithms.

What matters most is the order of one case's plans, so their differences count for more than their common error. Each
factor is also drawn towards the value that it had, and one that the timings say nothing about stays there.
"""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convplan.calibration.measuring import Timed, planner_of
from convplan.calibration.slopes import Sloped, slopes_of
from convplan.codegen.targets.cpu import CpuTarget
from convplan.solvers.cost.factors import FITTED, Factors, limits

_STEPS = 6
_LONGEST_STEP = 0.4  # in the logarithm of a factor
# The expected size of each kind of deviation, as the logarithm of a ratio.
_PLAN_SPREAD = 0.05  # between a plan's error and its case's
_CASE_SPREAD = 0.12  # the error that a case's plans have in common
_FACTOR_SPREAD = 0.25  # between a factor and its starting value
_OUTLYING = 3  # an error of more than this many spreads is an outlier, and pulls no harder


class Errors(NamedTuple):
    estimate: float  # the median of the estimates' errors, as a share of the time
    regret: float  # how much longer the lowest estimate's plan takes than the fastest, in the geometric mean
    worst_regret: float


def errors(target: CpuTarget, threads: int, timings: Sequence[Timed]) -> Errors:
    misses, regrets = [], []
    for each in timings:
        estimates = _estimates(target, threads, each)
        misses += [abs(estimate / measured - 1) for estimate, measured in zip(estimates, each.cycles, strict=True)]
        regrets.append(each.cycles[estimates.index(min(estimates))] / min(each.cycles))
    return Errors(statistics.median(misses), statistics.geometric_mean(regrets) - 1, max(regrets) - 1)


def fitted(target: CpuTarget, threads: int, timings: Sequence[Timed]) -> CpuTarget:
    """The target with its factors fitted to the timings, by Gauss-Newton steps from the ones that it has."""
    factors = Factors(**dict(target.fitted))
    first = np.log([getattr(factors, name) for name in FITTED])
    least, most = np.log([limits(name) for name in FITTED]).T
    unit = np.eye(len(FITTED))
    logarithms = first
    for _ in range(_STEPS):
        values = [Sloped(value, value * slopes) for value, slopes in zip(np.exp(logarithms), unit, strict=True)]
        trial = _with_factors(target, values)
        rows = [_equations(trial, threads, each) for each in timings]
        rows.append(np.column_stack([unit, logarithms - first]) / _FACTOR_SPREAD)
        system = np.vstack(rows)
        step = np.linalg.lstsq(system[:, :-1], -system[:, -1])[0]
        logarithms = np.clip(logarithms + np.clip(step, -_LONGEST_STEP, _LONGEST_STEP), least, most)
    return _with_factors(target, [float(f"{value:.4g}") for value in np.exp(logarithms)])


def _with_factors(target: CpuTarget, values: Sequence[float]) -> CpuTarget:
    return dataclasses.replace(target, fitted=tuple(zip(FITTED, values, strict=True)))


def _estimates(target: CpuTarget, threads: int, timed: Timed) -> list[float]:
    planner = planner_of(timed.case, target, threads)
    return [planner.checked(knobs).cycles for knobs in timed.plans]


def _equations(target: CpuTarget, threads: int, timed: Timed) -> NDArray[np.float64]:
    """A row for each plan and one for the case: an error's derivatives, then the error, divided by its usual spread."""
    sloped, measured = _estimates(target, threads, timed), np.array(timed.cycles)
    estimates = np.array([float(each) for each in sloped])
    slopes = np.array([np.zeros(len(FITTED)) + slopes_of(each) for each in sloped]) / estimates[:, None]
    plans = np.column_stack([slopes, np.log(estimates / measured)])

    # A plan matters if it is among the fastest, or is thought to be.
    weights = np.maximum(measured.min() / measured, estimates.min() / estimates) ** 2
    common = np.average(plans, axis=0, weights=weights)
    rows = np.vstack([(plans - common) * weights[:, None] / _PLAN_SPREAD, common / _CASE_SPREAD])
    # Limit the pull of outliers: timings that the model cannot explain, or that another program has spoilt.
    robust: NDArray[np.float64] = rows / np.sqrt(np.maximum(np.abs(rows[:, -1:]) / _OUTLYING, 1))
    return robust
