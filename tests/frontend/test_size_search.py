"""The search for the widest ranges that a model allows."""

import pytest

from convplan import Size
from convplan.codegen.ir.sizes import bounds, is_sure, ranges_in, substituted
from convplan.frontend.size_search import narrowed, open_range, widest_sizes

HEIGHT, WIDTH = open_range("h", 96, 2, 4).size, open_range("w", 320, 3, 4).size


def limits(size):
    (found,) = ranges_in(size)
    return found.least, found.most, found.multiple_of


def search(shapes, holds, changing=()):
    def accepts(replacements):
        return holds(*[[substituted(size, replacements) for size in shape] for shape in shapes])

    return narrowed(shapes, accepts, changing)


@pytest.mark.parametrize("a, b", [(80, 128), (50, 144)])
def test_valid_numbers_give_the_same_ranges_from_nearby_first_sizes(a, b):
    full = [open_range("a", a, 2, 4), open_range("b", b, 3, 4, multiple_of=16)]
    found = widest_sizes(full, lambda sizes: sizes["a"] >= 23 and sizes["a"] * sizes["b"] <= 2**26)
    assert found == {"a": Size("a", 23, 8192, typical=64), "b": Size("b", 16, 8192, typical=128, multiple_of=16)}


def test_one_axis_that_must_stay_leaves_the_other_free():
    found = search([(HEIGHT, WIDTH)], lambda shape: shape[0] == 96 and is_sure(shape[1] >= 7))
    assert found["h"] == 96 and limits(found["w"]) == (7, 16384, 1)


def test_each_axis_gets_the_multiple_that_it_needs():
    found = search([(HEIGHT, WIDTH)], lambda shape: shape[0] % 32 == 0 and shape[1] % 5 == 0)
    assert limits(found["h"]) == (32, 16384, 32) and limits(found["w"]) == (5, 16380, 5)


def test_sizes_that_must_agree_follow_one_size():
    other, twice = open_range("other", 96, 2, 4).size, open_range("twice", 192, 2, 4).size
    found = search([(HEIGHT,), (other,)], lambda first, second: first == second)
    assert found["h"] == found["other"] == HEIGHT
    found = search([(HEIGHT,), (twice,)], lambda first, second: 2 * first[0] == second[0])
    assert found["twice"] == 2 * found["h"] == 2 * HEIGHT


def test_a_limit_on_a_product_is_shared():
    found = search([(HEIGHT, WIDTH)], lambda shape: bounds(shape[0] * shape[1])[1] <= 2**24)
    assert limits(found["h"]) == limits(found["w"]) == (1, 4096, 1)


def test_a_narrow_range_is_taken_only_by_a_size_that_changes():
    def holds(shape):
        return is_sure(shape[0] >= 90) and is_sure(shape[0] <= 100)

    assert search([(HEIGHT,)], holds)["h"] == 96
    assert limits(search([(HEIGHT,)], holds, ["h"])["h"]) == (90, 100, 1)
