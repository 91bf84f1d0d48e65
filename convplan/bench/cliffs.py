"""`convplan bench cliffs:NAME`: finds layers that are far slower than a neighbour in shape, type, layout or pass."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from convplan.bench.harness import Harness, remarks
from convplan.bench.layers import measure
from convplan.layouts.errors import DescriptorError
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.passes import PASSES
from convplan.workbench.report import Column

CLIFF = 3  # neighbours whose times, relative to their roofs, differ by more than this factor are flagged
_TYPES = ("bfloat16", "float16", "float64", "uint8")
_LAYOUTS = ("channels_first", "channels_last")

# Each family is a benchdnn string with one open number, and the values to try for that number.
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


class Neighbour(NamedTuple):
    layer: str  # in benchdnn's notation
    pass_name: str
    dtype: str = "float32"
    layout: str = "auto"

    def __str__(self) -> str:
        return " ".join(self)


def neighbours(pattern: str, values: Sequence[int]) -> Iterator[tuple[Neighbour, Neighbour]]:
    """Pairs to compare: values that differ by one, and the last value with its other types, layouts and passes."""
    for name in PASSES:
        for value, following in itertools.pairwise(values):
            if following == value + 1:
                yield Neighbour(pattern.format(value), name), Neighbour(pattern.format(following), name)
        plain = Neighbour(pattern.format(values[-1]), name)
        yield from ((plain, plain._replace(dtype=dtype)) for dtype in _TYPES)
        yield from ((plain, plain._replace(layout=layout)) for layout in _LAYOUTS)
        if name != "fwd":
            yield plain._replace(pass_name="fwd"), plain


def time_over_roof(harness: Harness, case: Neighbour) -> tuple[float, bool]:
    """The layer's time as a multiple of its roof's, and whether other programs disturbed the timing."""
    desc = ConvDescriptor.parse(case.layer, dtype=case.dtype, input_layout=case.layout, output_layout=case.layout)
    result = measure(desc, case.pass_name, (), harness.rounds(), threads=harness.threads)
    if not result.is_right:
        raise AssertionError(f"{case} gives a wrong result")
    if result.disturbed:
        harness.disturbed.append(str(case))
    # At least 1, so that a plan that beats the roof by doing less arithmetic does not make a cliff of its neighbour.
    return max(result.seconds["convplan"] / max(result.seconds["FMA"], result.seconds["memory"]), 1), result.disturbed


def run(harness: Harness, names: Sequence[str]) -> None:
    """A name selects the families whose pattern contains it. Finding a cliff fails the command."""
    for name in names:
        if name != "all" and not any(name in pattern for pattern in FAMILIES):
            raise DescriptorError(f"no family has {name!r} in its pattern; use all, or a part of {', '.join(FAMILIES)}")
    patterns = [pattern for pattern in FAMILIES if any(name == "all" or name in pattern for name in names)]
    timed, report = functools.cache(functools.partial(time_over_roof, harness)), harness.report
    report.begin([Column("jump", "jump", 5, ".1f"), Column("words", "slow layer, beside its neighbour", 0)])
    jumps = []
    for pattern in patterns:
        for pair in neighbours(pattern, FAMILIES[pattern]):
            fast, slow = sorted(pair, key=timed)
            jumps.append(timed(slow)[0] / timed(fast)[0])
            if jumps[-1] > CLIFF:
                disturbed = timed(slow)[1] or timed(fast)[1]
                row = {"jump": jumps[-1], "slow": str(slow), "fast": str(fast), "disturbed": disturbed}
                report.add(row, words="  ".join([f"{slow}, beside {fast}", *remarks(True, disturbed)]))
    report.say(f"{len(report.rows)} of {len(jumps)} pairs jump by over {CLIFF}x; the largest jump is {max(jumps):.1f}x")
    harness.has_failed = bool(report.rows)
