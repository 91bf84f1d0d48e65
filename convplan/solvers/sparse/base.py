"""What the solvers that skip zeros share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from convplan.solvers.base import CpuSolver


class Sparse(CpuSolver[Any]):
    """Adds skipping to the plans of the direct solver that follows this class among a solver's bases."""

    algorithm = "sparse"

    @abstractmethod
    def with_skipping(self, dense: Any) -> Iterator[Any]:
        """The candidates that add skipping to one of the direct solver's. There are none where it would not pay."""

    @property
    def density(self) -> float:
        return self.problem.input_density or 1

    def candidates(self) -> Iterator[Any]:
        if self.problem.input_density is not None:
            for dense in super().candidates():  # type: ignore[safe-super]
                yield from self.with_skipping(dense)

    def why_no_candidates(self) -> str:
        return "input_density is not given" if self.problem.input_density is None else "too few products are zero"
