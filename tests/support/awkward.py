"""Data with zeros, outliers or NaN in a few places."""

import numpy as np

KINDS = ("zeros", "outliers", "nan")


def awkward(array, kind, rng):
    """A copy in which a box is all zeros, or up to three elements are outliers or NaN. Ends are likely places."""
    array = array.copy()
    if kind == "zeros":
        halves = [[slice(None), slice(size // 2, None), slice(size // 2 + 1)] for size in array.shape]
        array[tuple(each[rng.integers(3)] for each in halves)] = 0
        return array
    for _ in range(rng.integers(1, 4)):
        place = tuple(rng.choice([0, size - 1, *rng.integers(size, size=2)]) for size in array.shape)
        array[place] = np.nan if kind == "nan" else rng.choice([-1, 1]) * 10 ** rng.uniform(3, 6)
    return array
