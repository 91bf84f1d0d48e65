"""How much each test does: a seeded sample in CI, and far more with CONVPLAN_TRUST=long."""

import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

LONG = os.environ.get("CONVPLAN_TRUST") == "long"
PASSES = ("fwd", "bwd", "upd")


def either(quick, long):
    return long if LONG else quick


def examples(quick, times=15):
    """Sets how many cases a property test draws. The long form draws `times` as many."""
    return settings(max_examples=either(quick, quick * times))


def batches(cases, quick, size=200):
    """Parametrises a test over lists of cases: `quick` of them, or all in lists of `size`."""
    cases = list(cases)
    random.Random(0).shuffle(cases)
    lists = either([cases[:quick]], [cases[i : i + size] for i in range(0, len(cases), size)])
    return pytest.mark.parametrize("cases", lists, ids=map(str, range(len(lists))))


def in_new_process(*bodies, seconds=240):
    """Runs code where a crash, a hang or a limit on memory harms nothing else. It must leave stderr empty."""
    code = "".join(map(textwrap.dedent, bodies))
    paths = [str(Path(__file__).parents[1] / "trust"), str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning", "-c", code],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
        capture_output=True,
        text=True,
        timeout=either(seconds, 10 * seconds),
    )
    print(result.stdout[-2000:])
    assert (result.returncode, result.stderr) == (0, ""), result.stderr[-4000:]
