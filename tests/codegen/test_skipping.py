"""A small example of each statement that skips zeros, built by hand and compared with NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from programs import at, run, single_stage

from convplan.codegen.ir.access import Access, Buffer, Store, whole
from convplan.codegen.ir.index import index
from convplan.codegen.ir.statements import WORD, Contract, Dots, Either, Map, Mark, Tile
from convplan.codegen.targets.atoms import atoms_for
from convplan.codegen.targets.cpu import host_targets
from convplan.layouts.elements import FLOAT32

pytestmark = pytest.mark.parametrize("target", host_targets().values(), ids=host_targets())
ROW = whole("row", 19)
WORD_OF_ROW = Access(Buffer("words", WORD), ROW.variable)


def numbers(*shape):
    """A third of them are zero."""
    return np.random.default_rng(shape).integers(-1, 2, shape).astype("float32")


def words_of(flags):
    return np.array([sum(1 << int(bit) for bit in np.flatnonzero(row)) for row in flags], np.uint64)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bits", [5, 37, 64])
def test_a_mark_has_a_bit_for_each_element_that_is_not_zero(target, bits, transposed, dtype):
    x, words, bit = numbers(19, bits).astype(dtype), np.full(19, 99, np.uint64), whole("bit", bits)
    x[0, :3] = -0.0, np.nan, np.inf
    stored = x.T.copy() if transposed else x
    position = (bit.variable, ROW.variable) if transposed else (ROW.variable, bit.variable)
    mark = Mark([ROW], [bit], at("x", stored, *position), WORD_OF_ROW)
    run(single_stage(mark), target, {"x": stored, "words": words})
    assert_array_equal(words, words_of(x != 0))


@pytest.mark.parametrize(("most", "branch"), [(56, "many"), (57, "few")])
def test_either_counts_the_bits_of_all_its_words(target, most, branch):
    arrays = {"words": np.full(19, 0b10011, np.uint64), "few": np.ones(1, "f"), "many": np.ones(1, "f")}
    few, many = ([Map([whole("once", 1)], None, Store(at(name, arrays[name], 0)), FLOAT32)] for name in ("few", "many"))
    run(single_stage(Either([ROW], WORD_OF_ROW, index(most), few, many)), target, arrays)
    assert [name for name in ("few", "many") if arrays[name] == 0] == [branch]


@pytest.mark.parametrize("height", [1, 2])
def test_a_contract_takes_only_the_marked_steps(target, height):
    lanes = target.vector_bytes // FLOAT32.size
    a, b, c, taken = numbers(19, 40), numbers(40, 2 * lanes), numbers(19, 2 * lanes), numbers(19, 41)[:, :40] > 0
    taken[3] = False
    tile = Tile(atoms_for(target, FLOAT32, FLOAT32, FLOAT32)[0], height, whole("vector", 2), whole("lane", lanes))
    step, j = whole("step", 40), tile.vector.variable * lanes + tile.lane.variable
    factors = at("a", a, ROW.variable, step.variable), at("b", b, step.variable, j)
    store = Store(at("c", c, ROW.variable, j))
    product = Contract(tile, [ROW], whole("column", 1), [step], *factors, store, nonzeros=WORD_OF_ROW)
    run(single_stage(product), target, {"a": a, "b": b, "c": c, "words": words_of(taken)})
    assert_array_equal(c, (a * taken) @ b)


def test_dots_add_to_the_marked_results_alone(target):
    lanes = target.vector_bytes // FLOAT32.size
    a, b, c, wanted = numbers(19, 3 * lanes), numbers(40, 3 * lanes), numbers(19, 40), numbers(19, 41)[:, :40] > 0
    want = c + wanted * (a @ b.T)
    bit, held, lane = whole("bit", 40), whole("held", 3), whole("lane", lanes).variable
    summed = held.variable * lanes + lane
    factors = at("a", a, ROW.variable, summed), at("b", b, bit.variable, summed)
    atom = atoms_for(target, FLOAT32, FLOAT32, FLOAT32)[0]
    dots = Dots(atom, [ROW], [bit], held, lane, *factors, WORD_OF_ROW, at("c", c, ROW.variable, bit.variable))
    run(single_stage(dots), target, {"a": a, "b": b, "c": c, "words": words_of(wanted)})
    assert_array_equal(c, want)
