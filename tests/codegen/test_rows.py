"""Which heights of tile are compiled for a number of rows."""

from convplan import Size
from convplan.codegen.cpu.rows import balanced_heights, tile_heights
from convplan.codegen.ir.index import index, minimum, variable


def test_a_known_count_gets_just_the_heights_that_its_loop_takes():
    for most in range(1, 15):
        table = balanced_heights(most)
        for count in range(1, most**2 + 3 * most):
            taken, left = set(), count
            while left:
                taken.add(height := table[min(left, len(table) - 1)])
                left -= height
            assert tile_heights(most, index(count)) == [(height, True) for height in sorted(taken, reverse=True)]


def test_blocks_get_the_heights_of_a_full_block_and_of_the_last():
    def rows_of_a_block(total):
        return minimum(100, total - 100 * variable("block", 2))

    assert tile_heights(10, rows_of_a_block(196)) == [(10, True), (9, True)]
    assert tile_heights(10, rows_of_a_block(102)) == [(10, True), (2, True)]
    assert tile_heights(10, rows_of_a_block(Size("n", 101, 200))) == [(10, True), (9, False), (7, False)]
