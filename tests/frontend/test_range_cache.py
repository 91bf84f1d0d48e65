"""The cache of ranges that all front ends share."""

import subprocess
import sys

import numpy as np

import convplan
from convplan import Size
from convplan.frontend.ranges import MOST_RANGES, RangeCache
from convplan.oneshot import cache as oneshot_cache


def test_a_call_fits_only_if_every_axis_agrees():
    cache, size = RangeCache(), Size("n", 4, 64, multiple_of=4)
    cache.add({"twice": 2 * size, "n": size, "same": size, "fixed": 3, "free": None}, "code")
    call = {"twice": 24, "n": 12, "same": 12, "fixed": 3, "free": 99}
    compiled, sizes = cache.find(call)
    assert compiled == "code" and sizes.given == {"n": 12} and not cache.find(call, lambda compiled: False)
    for change in ({"twice": 20}, {"same": 8}, {"fixed": 4}, {"more": 1}):
        assert not cache.find(call | change)
    for n in (0, 14, 68):
        assert not cache.find(call | {"twice": 2 * n, "n": n, "same": n})


def test_the_oldest_range_serves_a_size_and_is_the_first_to_go():
    cache = RangeCache()
    for number in range(MOST_RANGES):
        assert not cache.overflow()
        cache.add({0: Size("n", number + 1, 99)}, number)
    assert cache.find({0: 50})[0] == 0 and f"{MOST_RANGES} ranges" in cache.overflow()
    cache.add({0: 100}, "new")
    assert [cache.find({0: n})[0] for n in (50, 100)] == [1, "new"] and not cache.find({0: 1})


def test_one_shot_calls_that_alternate_past_the_cap_compile_once(monkeypatch):
    monkeypatch.setattr("convplan.frontend.ranges.MOST_RANGES", 2)
    made, create = [], oneshot_cache.compile_layer
    monkeypatch.setattr(oneshot_cache, "compile_layer", lambda desc, **k: (made.append(desc), create(desc, **k))[1])
    for length in (3, 4, 100, 2_500) * 3:
        assert (convplan.conv(np.ones((1, 13, length)), np.ones((1, 13, 1))) == 13).all()
    assert len(made) == 4


def test_one_shot_calls_do_not_import_networks():
    script = "import sys, convplan.oneshot; print('convplan.network' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
