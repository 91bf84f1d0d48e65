"""Numbers that carry their derivatives, so that one run of an estimate tells how every factor moves it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Sloped(float):
    """A float whose sums, products and quotients are `Sloped` too. Other operations see just its value."""

    slopes: NDArray[np.float64]
    __hash__ = object.__hash__  # so that no cache answers with the result for a plain number of the same value

    def __new__(cls, value: float, slopes: NDArray[np.float64]) -> Sloped:
        number = super().__new__(cls, value)
        number.slopes = slopes
        return number

    def __add__(self, other: float) -> Sloped:
        return Sloped(float(self) + float(other), self.slopes + slopes_of(other))

    def __sub__(self, other: float) -> Sloped:
        return Sloped(float(self) - float(other), self.slopes - slopes_of(other))

    def __mul__(self, other: float) -> Sloped:
        return Sloped(float(self) * float(other), self.slopes * float(other) + float(self) * slopes_of(other))

    def __truediv__(self, other: float) -> Sloped:
        quotient = float(self) / float(other)
        return Sloped(quotient, (self.slopes - quotient * slopes_of(other)) / float(other))

    def __rsub__(self, other: float) -> Sloped:
        return Sloped(other - float(self), -self.slopes)

    def __rtruediv__(self, other: float) -> Sloped:
        return Sloped(other / float(self), -other / float(self) ** 2 * self.slopes)

    __radd__, __rmul__ = __add__, __mul__


def slopes_of(number: float) -> Any:
    return number.slopes if isinstance(number, Sloped) else 0.0
