"""`Size`: its arithmetic, its bounds, and what it refuses."""

import itertools
import pickle

import pytest
from effort import examples
from hypothesis import given
from hypothesis import strategies as st

from convplan import (
    ConvDescriptor,
    DescriptorError,
    NormDescriptor,
    PoolDescriptor,
    ResizeDescriptor,
    Size,
    UnsupportedError,
)
from convplan.codegen.ir.sizes import Sizes, bounds, larger, smaller

HEIGHT, WIDTH = Size("height", 1, 13, typical=7), Size("width", 4, 24, multiple_of=4)
STEPS = {
    "add": lambda a, b, n: a + b,
    "subtract": lambda a, b, n: a - b,
    "multiply": lambda a, b, n: a * b,
    "scale": lambda a, b, n: n * a,
    "shift": lambda a, b, n: a - n,
    "divide": lambda a, b, n: (a + 1) // n,
    "divide by a size": lambda a, b, n: (n - a) // larger(b, 1),
    "remainder": lambda a, b, n: a % n,
    "smaller": lambda a, b, n: smaller(a, b),
    "larger": lambda a, b, n: larger(a, n),
}


def computed(recipe, height, width):
    values = [height, width]
    for name, first, second, number in recipe:
        values.append(STEPS[name](values[-1 - first % len(values)], values[second % len(values)], number))
    return values[-1]


@examples(165, times=28)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 1), st.integers(0, 9), st.integers(1, 5))))
def test_arithmetic_agrees_with_numbers_and_keeps_to_its_bounds(recipe):
    size = computed(recipe[:7], HEIGHT, WIDTH)
    stored, (low, high) = pickle.loads(pickle.dumps(size)), bounds(size)
    for height, width in itertools.product(range(1, 14), range(4, 25, 4)):
        given = {"height": height, "width": width}
        wanted = computed(recipe[:7], height, width)
        assert Sizes(given).of(size) == Sizes(given).of(stored) == eval(repr(size), given.copy()) == wanted
        assert low <= wanted <= high


def test_a_negated_size_keeps_its_sign_inside_a_division():
    for size, wanted in ((WIDTH + -HEIGHT // 2, 6), (WIDTH + -HEIGHT % 4, 9)):
        assert eval(repr(size), {"height": 3, "width": 8}) == wanted


def test_a_positive_size_stays_positive_inside_other_formulas():
    half = HEIGHT // 2 + HEIGHT % 2  # each of its terms can be zero, but not both
    for divisor in ((half + 4) // 5 * 5, smaller(half, WIDTH), larger(half, WIDTH - 9), half * WIDTH // 4):
        assert bounds(divisor)[0] > 0
        for height in range(1, 14):
            sizes = Sizes({"height": height, "width": 4})
            assert sizes.of(100 // divisor) == 100 // sizes.of(divisor)


def test_equal_sizes_are_written_alike():
    assert ((HEIGHT - 1) // 2 + 1 - 1) // 2 + 1 == (HEIGHT + 3) // 4
    assert 16 * (HEIGHT + 2) * WIDTH == WIDTH * (16 * HEIGHT + 32)
    assert WIDTH // 4 * 4 == WIDTH and HEIGHT // 2 * 2 != HEIGHT
    assert 6 * HEIGHT * (HEIGHT + 1) // HEIGHT == 6 * (HEIGHT + 1)
    assert 8 * HEIGHT * WIDTH // (2 * WIDTH * HEIGHT) == 4
    assert divmod(7, HEIGHT) == (7 // HEIGHT, 7 % HEIGHT)
    assert HEIGHT - HEIGHT == 0 and type(HEIGHT - HEIGHT) is int
    assert pickle.loads(pickle.dumps(HEIGHT * WIDTH // 3)) == HEIGHT * WIDTH // 3


def test_a_size_never_passes_for_its_typical_value():
    assert HEIGHT < 14 and not WIDTH < 4
    with pytest.raises(UnsupportedError, match="height < 9 must be known in advance"):
        min(9, HEIGHT)
    with pytest.raises(TypeError):
        range(HEIGHT)


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda: Size("two words", 1, 9), "keyword of resize"),
        (lambda: Size("n", 0, 9), "least has 0"),
        (lambda: Size("n", 9, 9), "most has 9"),
        (lambda: Size("n", 1, 9.5), "most has 9.5"),
        (lambda: Size("n", 1, 9, typical=10), "typical has 10"),
        (lambda: Size("n", 4, 9, multiple_of=4), "most=9 is no multiple of 4"),
        (lambda: HEIGHT // 0, "divisor must always be positive"),
        (lambda: WIDTH % (HEIGHT - 1), "divisor must always be positive"),
        (lambda: ResizeDescriptor((1, 4, HEIGHT), Size("height", 1, 9)), "two different sizes"),
        (lambda: ConvDescriptor((1, HEIGHT, 9), (4, 7, 3)), "Size for its channels"),
        (lambda: ConvDescriptor((1, 4, 20), (4, 4, HEIGHT)), "only the input's shape can change"),
        (lambda: ConvDescriptor((1, 4, HEIGHT), (4, 4, 3)), "no output .for height from 1 to 13"),
        (lambda: ConvDescriptor((1, 4, HEIGHT - 1), (4, 4, 1)), "has height - 1"),
        (lambda: ConvDescriptor((1, 4, HEIGHT), (4, 4, 3), padding=1, padding_mode="reflect"), "too wide"),
        (lambda: ConvDescriptor((1, 4, HEIGHT), (4, 4, 3), stride=HEIGHT), "stride has height"),
        (lambda: ConvDescriptor((1, 4, 40), (4, 4, 3), padding=HEIGHT, transposed=True), "transposed layer cannot"),
        (lambda: ConvDescriptor((1, 4, HEIGHT, Size("height", 1, 9)), (4, 4, 1, 1)), "two different sizes"),
        (lambda: ConvDescriptor((1, 4, *[Size("n", 1, 2**30)] * 2), (4, 4, 1, 1)), "too large"),
        (lambda: PoolDescriptor((1, 4, WIDTH), WIDTH // 2), "as long as its axis"),
        (lambda: NormDescriptor((1, 4, HEIGHT), kind="instance"), "single value"),
        (lambda: ResizeDescriptor((1, 4, Size("n", 9, 2**21)), 5), "one side"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(DescriptorError, match=words):
        mistake()
