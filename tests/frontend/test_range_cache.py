"""The cache of ranges that all front ends share."""

import subprocess
import sys

import numpy as np

import convplan
from convplan import Size
from convplan.frontend.ranges import MOST_RANGES, WORK_FOR_A_PLAN, RangeCache
from convplan.oneshot import cache as oneshot_cache


def find(cache, lengths, work=0):
    return cache.find(lengths, lambda compiled: work)


def test_a_call_fits_only_if_every_axis_agrees():
    cache, size = RangeCache(), Size("n", 4, 64, multiple_of=4)
    cache.add({"twice": 2 * size, "n": size, "same": size, "fixed": 3, "free": None}, "code")
    call = {"twice": 24, "n": 12, "same": 12, "fixed": 3, "free": 99}
    compiled, sizes = find(cache, call)
    assert compiled == "code" and sizes.given == {"n": 12}
    for change in ({"twice": 20}, {"same": 8}, {"fixed": 4}, {"more": 1}):
        assert not find(cache, call | change)
    for n in (0, 14, 68):
        assert not find(cache, call | {"twice": 2 * n, "n": n, "same": n})


def test_the_oldest_range_serves_a_size_and_is_the_first_to_go():
    cache = RangeCache()
    for number in range(MOST_RANGES):
        assert not cache.overflow()
        cache.add({0: Size("n", number + 1, 99)}, number)
    assert find(cache, {0: 50})[0] == 0 and f"{MOST_RANGES} ranges" in cache.overflow()
    cache.add({0: 100}, "new")
    assert [find(cache, {0: n})[0] for n in (50, 100)] == [1, "new"] and not find(cache, {0: 1})


def test_far_sizes_run_on_the_nearest_plan_until_they_have_paid_for_their_own():
    cache = RangeCache()
    for usual in (10, 100):
        cache.add({0: Size("n", 1, 10**6, typical=usual)}, usual)
    assert [find(cache, {0: n}, WORK_FOR_A_PLAN)[0] for n in (2, 80, 81, 800)] == [10, 10, 100, 100]
    assert [bool(find(cache, {0: 5000}, WORK_FOR_A_PLAN // 2)) for _ in range(3)] == [True, True, False]
    cache.add({0: Size("n", 1, 10**6, typical=4096)}, 4096)
    assert [find(cache, {0: n})[0] for n in (800, 801, 10**6)] == [100, 4096, 4096]


def test_one_shot_calls_of_any_length_share_one_range_with_other_programs(monkeypatch):
    made, create = [], oneshot_cache.compile_layer
    monkeypatch.setattr(oneshot_cache, "compile_layer", lambda desc, **k: (made.append(desc), create(desc, **k))[1])
    for length in (3, 30, 5, 100, 2_500, 400_000) * 2:
        assert (convplan.conv(np.ones((1, 13, length)), np.ones((1, 13, 3))) == 39).all()
    assert [each.input_shape[2] for each in made] == [3, Size("axis2", 3, 1 << 22, typical=32)]


def test_one_shot_calls_do_not_import_networks():
    script = "import sys, convplan.oneshot; print('convplan.network' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
