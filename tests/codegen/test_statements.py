"""A small example of each statement of a `Program`, built by hand and compared with NumPy.

Values are small whole numbers, so every comparison is exact. Results start as `UNTOUCHED`, which shows a missing store.
"""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from programs import Runner, at, run, single_stage

from convplan.codegen.cpu.emit import emit_program
from convplan.codegen.ir.access import Access, Buffer, Guard, Step, Store, block, share, whole
from convplan.codegen.ir.index import ceil_div, index, variable
from convplan.codegen.ir.program import FIRST_IMAGE, IMAGES, Program, Stage, each_item
from convplan.codegen.ir.recorder import Recorder
from convplan.codegen.ir.statements import WORD, Addend, Contract, Fetch, Loop, Map, Mixing, Tile, Transform
from convplan.codegen.ir.views import packed
from convplan.codegen.targets.atoms import atoms_for
from convplan.codegen.targets.cpu import host_targets
from convplan.layouts.elements import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8

UNTOUCHED = 99


@pytest.fixture(params=host_targets())
def target(request):
    return host_targets()[request.param]


def numbers(*shape, dtype="float32", low=-4, high=5):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def untouched(*shape, dtype="float32"):
    return np.full(shape, UNTOUCHED, dtype)


def word_at(place):
    return Access(Buffer("words", WORD), index(place))


def loops(**counts):
    """A range for each keyword, and then their variables."""
    ranges = [whole(name, count) for name, count in counts.items()]
    return ranges, [span.variable for span in ranges]


# Map


def test_a_map_copies_its_range_and_no_more(target):
    x, y = numbers(37), untouched(40)
    i = whole("i", 37)  # no multiple of any vector's length
    copy = Map([i], at("x", x, i.variable), Store(at("y", y, i.variable)), FLOAT32)
    run(single_stage(copy), target, {"x": x, "y": y})
    assert_array_equal(y, [*x, UNTOUCHED, UNTOUCHED, UNTOUCHED])


def test_a_map_without_a_source_writes_zeros(target):
    y = untouched(21)
    ranges, (i,) = loops(i=21)
    run(single_stage(Map(ranges, None, Store(at("y", y, i)), FLOAT32)), target, {"y": y})
    assert_array_equal(y, np.zeros(21))


@pytest.mark.parametrize(("dtype", "element"), [("float32", FLOAT32), ("int8", INT8)])
def test_a_map_transposes(target, dtype, element):
    x, y = numbers(19, 35, dtype=dtype), untouched(35, 19, dtype=dtype)
    ranges, (j, i) = loops(j=35, i=19)
    transpose = Map(ranges, at("x", x, i, j), Store(at("y", y, j, i)), element)
    run(single_stage(transpose), target, {"x": x, "y": y})
    assert_array_equal(y, x.T)


def test_a_map_casts_to_the_type_of_its_destination(target):
    x = np.random.default_rng(0).standard_normal(37, np.float32)
    y = untouched(37, dtype="bfloat16")
    ranges, (i,) = loops(i=37)
    run(single_stage(Map(ranges, at("x", x, i), Store(at("y", y, i)), FLOAT32)), target, {"x": x, "y": y})
    assert_array_equal(y, x.astype("bfloat16"))


def test_a_map_sums_in_its_own_type(target):
    x, y = numbers(6, 21, dtype="int8", low=100, high=128), untouched(21, dtype="int32")
    row, column = whole("row", 6), whole("column", 21)
    source = at("x", x, row.variable, column.variable)
    total = Map([column], source, Store(at("y", y, column.variable)), INT32, sums=[row])
    run(single_stage(total), target, {"x": x, "y": y})
    assert_array_equal(y, x.sum(axis=0, dtype=np.int32))


def test_a_map_combines_by_maximum_starting_from_zero(target):
    x, y = numbers(2, 21), untouched(21)
    row, column = whole("row", 2), whole("column", 21)
    source = at("x", x, row.variable, column.variable)
    largest = Map([column], source, Store(at("y", y, column.variable)), FLOAT32, sums=[row], combine="max")
    run(single_stage(largest), target, {"x": x, "y": y})
    assert_array_equal(y, x.max(axis=0, initial=0))


def test_a_load_whose_guard_fails_gives_zero(target):
    x, y = numbers(20, low=1), untouched(25)
    ranges, (i,) = loops(i=25)
    padded = at("x", x, i - 2).guarded(Guard(i - 2, 20))
    run(single_stage(Map(ranges, padded, Store(at("y", y, i)), FLOAT32)), target, {"x": x, "y": y})
    assert_array_equal(y, np.pad(x, (2, 3)))


# Store


def test_a_store_whose_guard_fails_is_dropped(target):
    x, y = numbers(32), untouched(32)
    ranges, (i,) = loops(i=32)
    store = Store(at("y", y, i).guarded(Guard(i, 27)))
    run(single_stage(Map(ranges, at("x", x, i), store, FLOAT32)), target, {"x": x, "y": y})
    assert_array_equal(y, np.where(np.arange(32) < 27, x, UNTOUCHED))


def test_a_store_that_is_not_live_writes_zero_whatever_its_steps(target):
    x, y = numbers(32), untouched(32)
    ranges, (i,) = loops(i=32)
    store = Store(at("y", y, i), steps=(Step("clamp", numbers=(1.0, 3.0)),), live=(Guard(i, 27),))
    run(single_stage(Map(ranges, at("x", x, i), store, FLOAT32)), target, {"x": x, "y": y})
    assert_array_equal(y, np.where(np.arange(32) < 27, x.clip(1, 3), 0))


def test_the_steps_of_a_store_apply_in_order(target):
    x, y = numbers(3, 21, dtype="int32", low=-50, high=50), untouched(3, 21, dtype="int8")
    scale, bias = np.float32([0.25, 0.5, 0.75]), numbers(21)
    ranges, (row, column) = loops(row=3, column=21)
    steps = (
        Step("cast", element=FLOAT32),
        Step("mul", at("scale", scale, row)),
        Step("add", at("bias", bias, column)),
        Step("relu"),
        Step("round"),
    )
    requantise = Map(ranges, at("x", x, row, column), Store(at("y", y, row, column), steps), INT32)
    run(single_stage(requantise), target, {"x": x, "y": y, "scale": scale, "bias": bias})
    assert_array_equal(y, np.rint(np.maximum(x * scale[:, None] + bias, 0)))


def test_a_statistic_is_updated_and_leaves_the_value_alone(target):
    x, y, squares = numbers(5, 16), untouched(5, 16), np.zeros(16, np.float32)
    ranges, (row, column) = loops(row=5, column=16)
    store = Store(at("y", y, row, column), (Step("sum_of_squares", at("squares", squares, column)),))
    copy = Map(ranges, at("x", x, row, column), store, FLOAT32)
    run(single_stage(copy), target, {"x": x, "y": y, "squares": squares})
    assert_array_equal(y, x)
    assert_array_equal(squares, (x * x).sum(axis=0))


# Contract


def tile_of(target, atom, height=4, width=2):
    return Tile(atom, height, whole("vector", width), whole("lane", target.vector_bytes // atom.total.size))


def float_tile(target):
    return tile_of(target, atoms_for(target, FLOAT32, FLOAT32, FLOAT32)[0])


def columns_of(tile, size):
    """The columns of tiles that cover `size` columns of a matrix, and the matrix column that a lane then holds."""
    lanes = tile.lane.count.constant
    width = tile.vector.count.constant * lanes
    columns = whole("column", ceil_div(size, width))
    return columns, columns.variable * width + tile.vector.variable * lanes + tile.lane.variable


@pytest.mark.parametrize(("m", "n"), [(8, 64), (11, 37), (1, 1)], ids=["whole tiles", "ragged", "one element"])
def test_a_contract_multiplies_matrices(target, m, n):
    a, b, c = numbers(m, 7), numbers(7, n), untouched(m, n)
    tile = float_tile(target)
    columns, j = columns_of(tile, n)
    row, step = whole("row", m), whole("step", 7)
    exists = Guard(j, n)
    product = Contract(
        tile,
        rows=[row],
        columns=columns,
        sums=[step],
        a=at("a", a, row.variable, step.variable),
        b=at("b", b, step.variable, j).guarded(exists),
        store=Store(at("c", c, row.variable, j).guarded(exists)),
    )
    run(single_stage(product), target, {"a": a, "b": b, "c": c})
    assert_array_equal(c, a @ b)


def test_a_contract_over_several_rows_and_sums_is_a_convolution(target):
    x, w, y = numbers(2, 7, 5), numbers(3, 5, 32), untouched(2, 5, 32)
    tile = float_tile(target)
    columns, k = columns_of(tile, 32)
    rows, (image, pixel) = loops(image=2, pixel=5)  # a tile spans both images
    sums, (tap, channel) = loops(tap=3, channel=5)
    source = at("x", x, image, pixel + tap, channel)
    weights = at("w", w, tap, channel, k)
    convolution = Contract(tile, rows, columns, sums, source, weights, Store(at("y", y, image, pixel, k)))
    run(single_stage(convolution), target, {"x": x, "w": w, "y": y})
    assert_array_equal(y, sum(x[:, t : t + 5] @ w[t] for t in range(3)))


def test_a_contract_may_fetch_lines_that_do_not_exist(target):
    a, b, c = numbers(11, 7), numbers(7, 32), untouched(11, 32)
    tile = float_tile(target)
    columns, j = columns_of(tile, 32)
    row, step, line = whole("row", 11), whole("step", 7), whole("line", 50)
    far_away = Fetch([line], at("a", a, line.variable * 2**30, 0))
    factors = at("a", a, row.variable, step.variable), at("b", b, step.variable, j)
    product = Contract(tile, [row], columns, [step], *factors, Store(at("c", c, row.variable, j)), meanwhile=[far_away])
    assert "llvm.prefetch" in emit_program(single_stage(product), target)
    run(single_stage(product), target, {"a": a, "b": b, "c": c})
    assert_array_equal(c, a @ b)


def test_a_contract_keeps_unfinished_sums_apart_until_the_last_chunk(target):
    a, b, c, partial = numbers(6, 12), numbers(12, 32), untouched(6, 32), untouched(6, 32)
    tile = float_tile(target)
    columns, j = columns_of(tile, 32)
    row, chunk = whole("row", 6), whole("chunk", 3)
    step = block("step", 12, 4, chunk.variable)
    so_far = at("partial", partial, row.variable, j)
    add_so_far = Step("add", so_far.guarded(Guard(chunk.variable - 1, 3)))  # the first chunk adds zero
    product = Contract(
        tile,
        rows=[row],
        columns=columns,
        sums=[step],
        a=at("a", a, row.variable, step.variable),
        b=at("b", b, step.variable, j),
        store=Store(at("c", c, row.variable, j), (add_so_far, Step("relu"))),
        unfinished=Store(so_far, (add_so_far,)),
        remaining=2 - chunk.variable,
    )
    run(single_stage(Loop([chunk], [product])), target, {"a": a, "b": b, "c": c, "partial": partial})
    assert_array_equal(partial, a[:, :8] @ b[:8])
    assert_array_equal(c, np.maximum(a @ b, 0))


def on_dot_products(*types):
    """Parametrises a test over this machine's atoms that take these very types, several neighbours at a time."""
    cases = [
        pytest.param(target, atom, id=f"{target.isa}-{a.name}-{b.name}-{atom.name}")
        for target in host_targets().values()
        for a, b, total in types
        for atom in atoms_for(target, a, b, total)
        if atom.depth > 1 and (atom.a, atom.b) == (a, b)
    ]
    return pytest.mark.parametrize(("target", "atom"), cases)


def multiply_by_dot_products(target, atom, a, b, zero_point=None):
    """`(a - zero_point) @ b`."""
    (m, k), n = a.shape, b.shape[1]
    # The `depth` elements of `b` that one lane sums must be neighbours in memory.
    interleaved = b.reshape(k // atom.depth, atom.depth, n).transpose(0, 2, 1).copy()
    c = untouched(m, n, dtype=atom.total.dtype)
    tile = tile_of(target, atom)
    columns, j = columns_of(tile, n)
    row, step = whole("row", m), whole("step", k // atom.depth)
    zero = np.array([zero_point or 0], np.int32)
    product = Contract(
        tile,
        rows=[row],
        columns=columns,
        sums=[step],
        a=at("a", a, row.variable, step.variable * atom.depth),
        b=at("b", interleaved, step.variable, j, 0),
        store=Store(at("c", c, row.variable, j)),
        zero_point=None if zero_point is None else at("zero", zero, index(0)),
    )
    run(single_stage(product), target, {"a": a, "b": interleaved, "c": c, "zero": zero})
    return c


@on_dot_products((INT16, INT16, INT32), (UINT8, INT8, INT32), (INT8, INT8, INT32), (BFLOAT16, BFLOAT16, FLOAT32))
def test_a_deep_atom_sums_neighbouring_elements(target, atom):
    a = numbers(7, 24, dtype=atom.a.dtype, low=-100 if atom.a.signed else 0, high=100)
    b = numbers(24, 32, dtype=atom.b.dtype)
    assert_array_equal(multiply_by_dot_products(target, atom, a, b), a.astype(int) @ b.astype(int))


@on_dot_products((UINT8, INT8, INT32))
def test_a_contract_subtracts_a_zero_point(target, atom):
    a = numbers(7, 24, dtype="uint8", low=0, high=256)
    b = numbers(24, 32, dtype="int8", low=-128, high=128)
    assert_array_equal(multiply_by_dot_products(target, atom, a, b, zero_point=131), (a.astype(int) - 131) @ b)


# Transform


def test_a_transform_multiplies_a_block_by_a_matrix_along_each_axis(target):
    matrix = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))  # for the filter, in Winograd's F(2, 3)
    lanes = target.vector_bytes // FLOAT32.size
    x, y = numbers(3, 3, lanes), untouched(4, 4, lanes)
    down = Mixing(matrix, inputs=whole("r", 3), outputs=whole("i", 4))
    across = Mixing(matrix, inputs=whole("s", 3), outputs=whole("j", 4))
    lane = variable("lane", lanes)
    source = at("x", x, down.inputs.variable, across.inputs.variable, lane)
    store = Store(at("y", y, down.outputs.variable, across.outputs.variable, lane))
    run(single_stage(Transform([down, across], lane, source, store, FLOAT32)), target, {"x": x, "y": y})
    assert_array_equal(y, np.einsum("ir,js,rsl->ijl", matrix, matrix, x))


def test_a_transform_may_give_one_row_that_is_chosen_at_run_time(target):
    matrix = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
    lanes = target.vector_bytes // FLOAT32.size
    x, y = numbers(3, lanes), untouched(4, lanes)
    chosen, lane = variable("chosen", 4), variable("lane", lanes)
    mixing = Mixing(matrix, inputs=whole("r", 3), outputs=block("i", 4, 1, chosen))
    source, to = at("x", x, mixing.inputs.variable, lane), at("y", y, mixing.outputs.variable, lane)
    stage = Stage("one_row", 1, [Transform([mixing], lane, source, Store(to), FLOAT32)])
    run(Program([stage], parameters=[chosen]), target, {"x": x, "y": y}, parameters=[2])
    assert_array_equal(y, np.where(np.arange(4)[:, None] == 2, matrix @ x, UNTOUCHED))


def test_a_transform_records_the_energy_of_its_source(target):
    lanes = target.vector_bytes // FLOAT32.size
    x, y, energy = numbers(2, lanes, low=1), untouched(1, lanes), untouched(lanes)
    mixing, lane = Mixing(((1, -1),), inputs=whole("r", 2), outputs=whole("i", 1)), variable("lane", lanes)
    source, to = at("x", x, mixing.inputs.variable, lane), at("y", y, mixing.outputs.variable, lane)
    transform = Transform([mixing], lane, source, Store(to), FLOAT32, energy=at("energy", energy, lane))
    run(single_stage(transform), target, {"x": x, "y": y, "energy": energy})
    assert_array_equal(y[0], x[0] - x[1])
    assert_array_equal(energy, np.square(x).sum(0))


@pytest.mark.parametrize(("has_values", "has_source"), [(0, 1), (1, 1), (1, 0)])
def test_two_words_decide_what_a_transform_adds(target, has_values, has_source):
    lanes = target.vector_bytes // FLOAT32.size
    x, more, y = numbers(2, lanes), numbers(1, lanes), untouched(1, lanes)
    words = np.array([has_values, has_source], "uint64")
    mixing, lane = Mixing(((1, -1),), inputs=whole("r", 2), outputs=whole("i", 1)), variable("lane", lanes)
    source, to = at("x", x, mixing.inputs.variable, lane), at("y", y, mixing.outputs.variable, lane)
    addend = Addend(at("more", more, mixing.outputs.variable, lane), word_at(0), word_at(1))
    transform = Transform([mixing], lane, source, Store(to), FLOAT32, addend=addend)
    run(single_stage(transform), target, {"x": x, "y": y, "more": more, "words": words})
    assert_array_equal(y, has_source * (x[0] - x[1]) + has_values * more)


# Loop


def test_a_loop_leaves_out_the_values_whose_word_is_zero(target):
    x, y, words = numbers(4, 5), untouched(4, 5), np.array([1, 0, 0, 7], "uint64")
    (rows, columns), (row, column) = loops(row=4, column=5)
    copy = Map([columns], at("x", x, row, column), Store(at("y", y, row, column)), FLOAT32)
    loop = Loop([rows._replace(only_where=word_at(row))], [copy])
    run(single_stage(loop), target, {"x": x, "y": y, "words": words})
    assert_array_equal(y, np.where(words[:, None], x, UNTOUCHED))


def test_a_loop_runs_its_body_in_order(target):
    x = numbers(6, 21)
    running_sums = x.cumsum(axis=0)
    row, column = whole("row", 5), whole("column", 21)
    above = at("x", x, row.variable, column.variable)
    here = at("x", x, row.variable + 1, column.variable)
    add_row_above = Map([column], above, Store(here, (Step("add", here),)), FLOAT32)
    run(single_stage(Loop([row], [add_row_above])), target, {"x": x})
    assert_array_equal(x, running_sums)


def test_a_range_may_depend_on_the_loop_around_it(target):
    x, y = numbers(20, 20), untouched(20, 20)
    row = whole("row", 20)
    column = whole("column", row.variable + 1)
    position = row.variable, column.variable
    copy = Map([column], at("x", x, *position), Store(at("y", y, *position)), FLOAT32)
    run(single_stage(Loop([row], [copy])), target, {"x": x, "y": y})
    assert_array_equal(y, np.where(np.tri(20), x, UNTOUCHED))


# Stages and buffers


@pytest.mark.parametrize("threads", [1, 3])
def test_each_item_runs_exactly_once(target, threads):
    x, y = numbers(5, 100), np.zeros((5, 100), np.float32)
    row, part = whole("row", 5), whole("part", 7)
    column = share("column", 100, part)
    to = at("y", y, row.variable, column.variable)
    accumulate = Map([column], at("x", x, row.variable, column.variable), Store(to, (Step("add", to),)), FLOAT32)
    run(Program([each_item("add", [row, part], [accumulate])]), target, {"x": x, "y": y}, threads=threads)
    assert_array_equal(y, x)


def test_a_stage_sees_all_that_the_one_before_wrote_to_a_shared_buffer(target):
    x, y = numbers(40, 24), untouched(24)
    row, column = whole("row", 40), whole("column", 24)
    shared = packed("magnitudes", FLOAT32, "shared", [row, column])
    write_row = Map([column], at("x", x, row.variable, column.variable), Store(shared, (Step("abs"),)), FLOAT32)
    sum_rows = Map([column], shared, Store(at("y", y, column.variable)), FLOAT32, sums=[row])
    program = Program([each_item("write", [row], [write_row]), Stage("sum", 1, [sum_rows])])
    run(program, target, {"x": x, "y": y}, threads=3)
    assert_array_equal(y, abs(x).sum(axis=0))


def test_each_thread_has_its_own_private_buffer(target):
    x, y = numbers(2000, 500), untouched(2000, 500)  # long enough for the threads to overlap
    row, column = whole("row", 2000), whole("column", 500)
    private = packed("one_row", FLOAT32, "private", [column])
    load = Map([column], at("x", x, row.variable, column.variable), Store(private), FLOAT32)
    store = Map([column], private, Store(at("y", y, row.variable, column.variable)), FLOAT32)
    run(Program([each_item("copy", [row], [load, store])]), target, {"x": x, "y": y}, threads=3)
    assert_array_equal(y, x)


def test_a_prepared_buffer_is_filled_at_bind_time_only(target):
    w, x, y = numbers(21, low=1), numbers(21), untouched(21)
    w_at_bind = w.copy()
    i = whole("i", 21)
    prepared = packed("kept", FLOAT32, "prepared", [i])
    keep = Map([i], at("w", w, i.variable), Store(prepared), FLOAT32)
    scale = Map([i], at("x", x, i.variable), Store(at("y", y, i.variable), (Step("mul", prepared),)), FLOAT32)
    program = Program([Stage("keep", 1, [keep], when="bind"), Stage("scale", 1, [scale])])
    runner = Runner(program, target, {"w": w, "x": x, "y": y})
    w[:] = 0
    runner.run()
    assert_array_equal(y, x * w_at_bind)


@pytest.mark.parametrize("batch", [0, 1, 7])
def test_rounds_take_the_batch_a_few_images_at_a_time(target, batch):
    x, y, rounds = numbers(7, 16), untouched(16), np.zeros(1, np.float32)
    image, column = whole("image", IMAGES), whole("column", 16)  # `image` counts within the round
    total = packed("total", FLOAT32, "shared", [column])
    clear = Map([column], None, Store(total), FLOAT32)
    source = at("x", x, FIRST_IMAGE + image.variable, column.variable)
    add_images = Map([column], source, Store(total, (Step("add", total),)), FLOAT32, sums=[image])
    one, counter = np.ones(1, np.float32), at("rounds", rounds, 0)
    count_round = Map([whole("once", 1)], at("one", one, 0), Store(counter, (Step("add", counter),)), FLOAT32)
    finish = Map([column], total, Store(at("y", y, column.variable)), FLOAT32)
    stages = [
        Stage("clear", 1, [clear], when="start"),
        Stage("add", 1, [add_images, count_round], when="round"),
        Stage("finish", 1, [finish], when="end"),
    ]
    run(Program(stages, images_per_round=3), target, {"x": x, "y": y, "one": one, "rounds": rounds}, batch=batch)
    assert_array_equal(y, x[:batch].sum(axis=0))
    assert rounds[0] == ceil_div(batch, 3)


@pytest.mark.parametrize("length", [0, 5, 40])
def test_a_parameter_is_given_at_run_time(target, length):
    x, y = numbers(40), untouched(40)
    count = variable("length", 41)
    i = whole("i", count)
    copy = Map([i], at("x", x, i.variable), Store(at("y", y, i.variable)), FLOAT32)
    run(Program([Stage("copy", 1, [copy])], parameters=[count]), target, {"x": x, "y": y}, parameters=[length])
    assert_array_equal(y, np.where(np.arange(40) < length, x, UNTOUCHED))


# Routine


def test_a_routine_spells_out_its_arithmetic(target):
    """Each row less its greatest element. The last vector of a row is partly past its end."""
    x, y = numbers(3, 20), untouched(3, 20)
    code = Recorder(variable("lane", 8))

    def places(name, array, row):
        for step in code.loop(whole("step", 3)):
            column = 8 * step + code.lane
            yield at(name, array, row, column).guarded(Guard(column, 20))

    for row in code.loop(whole("row", 3)):
        greatest = code.cell(code.constant(-np.inf, FLOAT32))
        for place in places("x", x, row):
            greatest.value = greatest.value.apply("max", code.load(place, FLOAT32).where(place.guards, -np.inf))
        of_row = greatest.value.across("max")
        for place in places("x", x, row):
            code.write(Store(place._replace(buffer=at("y", y, 0, 0).buffer)), code.load(place, FLOAT32) - of_row)
    run(single_stage(code.routine), target, {"x": x, "y": y})
    assert_array_equal(y, x - x.max(1, keepdims=True))


def test_a_routine_may_branch_on_all_its_lanes(target):
    x, y = numbers(3, 8, low=0), untouched(3, 8)
    x[1, 5] = 5
    code = Recorder(variable("lane", 8))
    for row in code.loop(whole("row", 3)):
        value = code.load(at("x", x, row, code.lane), FLOAT32)
        for _ in code.when_all(value < 5):
            code.write(Store(at("y", y, row, code.lane)), value)
    run(single_stage(code.routine), target, {"x": x, "y": y})
    assert_array_equal(y, np.where([[True], [False], [True]], x, UNTOUCHED))
