"""The ways to compute a contraction. Each solver declines, proposes knobs, estimates them and lowers them."""

from typing import Any

from convplan.solvers.base import Solver
from convplan.solvers.correlate import Correlate
from convplan.solvers.gather import Gather
from convplan.solvers.winograd_correlate import WinogradCorrelate
from convplan.solvers.winograd_gather import WinogradGather

SOLVERS: tuple[type[Solver[Any]], ...] = (Gather, Correlate, WinogradGather, WinogradCorrelate)
