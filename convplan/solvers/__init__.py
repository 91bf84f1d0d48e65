"""The ways to compute a contraction. Each solver declines, proposes knobs, estimates them and lowers them."""

from typing import Any

from convplan.solvers.base import Solver
from convplan.solvers.correlate import Correlate
from convplan.solvers.gather import Gather

SOLVERS: tuple[type[Solver[Any]], ...] = (Gather, Correlate)
