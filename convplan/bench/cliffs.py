"""Looks for cliffs: layers that are far slower, against the roof, than a neighbour in shape, type, layout or pass.

python -m convplan.bench.cliffs [TEXT]    only the families whose pattern has TEXT in it
"""

from __future__ import annotations

import argparse
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from convplan.bench.layers import measure
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.passes import PASSES
from convplan.tuning.other_programs import BUSY

CLIFF = 3  # a larger jump is flagged
_TYPES = ("bfloat16", "float16", "float64", "uint8")
_LAYOUTS = ("channels_first", "channels_last")

# Layers that differ in one number, and the values of it.
FAMILIES: Mapping[str, Sequence[int]] = {
    "mb4ic{0}oc{0}ih28kh3ph1": (63, 64, 65),
    "mb4ic{0}oc{0}ih14kh1": (255, 256, 257),
    "mb4ic{0}oc64ih56kh3ph1": (1, 2, 3, 4, 5, 8, 9, 15, 16, 17),
    "mb4ic64oc{0}ih56kh3ph1": (1, 2, 3, 4, 5, 8, 9, 15, 16, 17),
    "mb4g{0}ic{0}oc{0}ih56kh3ph1": (63, 64, 65),
    "mb4ic32oc32ih28kh7ph{0}": (2, 3, 4),
    "mb1ic64oc64ih{0}kh3ph1": (127, 128, 129),
    "mb1ic64oc64ih{0}kh1": (255, 256, 257),
    "mb1ic64oc64iw{0}kw3pw1": (16383, 16384, 16385),
    "mb{0}ic128oc128ih14kh3ph1": (1, 2, 3),
    "mb2ic32oc32ih32kh{0}": (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17),
    "mb2g64ic64oc64ih64kh{0}": (7, 8, 9, 30, 31, 32),
    "mb2ic32oc64ih128kh4sh{0}": (1, 2, 3, 4, 5, 8, 9),
    "mb4ic3oc128ih224kh{0}sh{0}": (14, 15, 16, 31, 32, 33),
    "mb2ic1oc128iw65536kw{0}sw128": (511, 512, 513),
    "mb2ic64oc64ih64kh3dh{0}": (0, 1, 2, 3, 7, 8),
    "mb8ic1ih60iw{0}oc100kh4kw300": (300, 301),
    "mb1ic256oc256iw{0}kw3": (3, 4, 5),
    "mb1ic32oc32id{0}ih32kd3kh3pd1ph1": (15, 16),
}


class Case(NamedTuple):
    layer: str  # in benchdnn's notation
    pass_name: str
    dtype: str = "float32"
    layout: str = "auto"

    def __str__(self) -> str:
        return " ".join(self)


class Jump(NamedTuple):
    factor: float
    slow: Case
    fast: Case


def neighbours(pattern: str, values: Sequence[int]) -> Iterator[tuple[Case, Case]]:
    """Each value beside the next whole number, and the last value beside its other types, layouts and passes."""
    for name in PASSES:
        for value, following in itertools.pairwise(values):
            if following == value + 1:
                yield Case(pattern.format(value), name), Case(pattern.format(following), name)
        plain = Case(pattern.format(values[-1]), name)
        yield from ((plain, plain._replace(dtype=dtype)) for dtype in _TYPES)
        yield from ((plain, plain._replace(layout=layout)) for layout in _LAYOUTS)
        if name != "fwd":
            yield plain._replace(pass_name="fwd"), plain


def jumps(pairs: Iterable[tuple[Case, Case]], slowness: Callable[[Case], float]) -> Iterator[Jump]:
    for pair in pairs:
        fast, slow = sorted(pair, key=slowness)
        yield Jump(slowness(slow) / slowness(fast), slow, fast)


@functools.cache
def time_over_roof(case: Case) -> float:
    """At least 1: a plan that beats the roof by doing less arithmetic does not make a cliff of its neighbour."""
    desc = ConvDescriptor.parse(case.layer, dtype=case.dtype, input_layout=case.layout, output_layout=case.layout)
    result = measure(desc, case.pass_name, beside_peers=False)
    if not result.is_right:
        raise AssertionError(f"{case} gives a wrong result")
    if result.disturbed:
        warnings.warn(f"{BUSY} as {case} was timed, so its jumps are unreliable", stacklevel=2)
    assert result.arithmetic_seconds and result.memory_seconds
    return max(result.seconds / max(result.arithmetic_seconds, result.memory_seconds), 1)


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 1 if there is a cliff."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", default="")
    text = parser.parse_args(arguments).text
    families = {pattern: values for pattern, values in FAMILIES.items() if text in pattern}
    if not families:
        parser.error(f"no family has {text!r} in its pattern; they are {', '.join(FAMILIES)}")
    found = []
    for pattern, values in families.items():
        for jump in jumps(neighbours(pattern, values), time_over_roof):
            found.append(jump.factor)
            if jump.factor > CLIFF:
                print(f"{jump.factor:5.1f}x  {jump.slow}, beside {jump.fast}", flush=True)
    cliffs = sum(factor > CLIFF for factor in found)
    print(f"{cliffs} of {len(found)} pairs of neighbours jump by over {CLIFF}x; the largest jump is {max(found):.1f}x")
    return int(cliffs > 0)


if __name__ == "__main__":
    raise SystemExit(main())
