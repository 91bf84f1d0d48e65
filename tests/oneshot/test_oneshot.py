import concurrent.futures
import dataclasses
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from effort import examples
from geometries import geometries
from harness import small_integers
from hypothesis import given
from hypothesis import strategies as st
from oneshot_calls import GEOMETRY, call, empty_caches  # noqa: F401
from reference import WRITES, expected

import convplan
from convplan.codegen.compiling.background import BACKGROUND
from convplan.codegen.cpu import jit
from convplan.oneshot import cache, checked_call, conv, conv_grad_filter, conv_grad_input, conv_transpose


@pytest.fixture
def loaded(monkeypatch):
    """Weak references to the machine code that is loaded from here on."""
    conv(np.ones((1, 1, 1)), np.ones((1, 1, 1)))  # loads the thread runtime
    found, load = [], jit.Library.__init__
    monkeypatch.setattr(jit.Library, "__init__", lambda self, *a: (found.append(weakref.ref(self)), load(self, *a))[1])
    return found


def check(desc, pass_name, prepare=lambda array: array, **keywords):
    data = small_integers(desc, pass_name)
    found = call(
        desc, pass_name, {role: prepare(array) for role, array in data.items()}, algorithm="direct", **keywords
    )
    assert type(found) is type(prepare(np.ones(1)))
    np.testing.assert_array_equal(np.asarray(found), expected(desc, pass_name, data)[WRITES[pass_name]])


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if array.ndim > 2 else array


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


FORMS = {
    "channels_first": lambda array: array,
    "channels_last": channels_last,
    "fortran": np.asfortranarray,
    "reversed": lambda array: array[..., ::-1].copy()[..., ::-1],
    "sliced": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "read_only": lambda array: np.broadcast_to(array, array.shape),
    "swapped_bytes": lambda array: array.astype(array.dtype.newbyteorder()),
    "unaligned": unaligned,
    "torch": torch.from_numpy,
    "torch_channels_last": lambda array: torch.from_numpy(channels_last(array)),
    "torch_sliced": lambda array: torch.from_numpy(np.repeat(array, 2, -1))[..., ::2],
    "torch_negated_lazily": lambda array: torch._neg_view(torch.from_numpy(-array)),
}


@examples(14, times=27)
@given(geometries(), st.sampled_from(list(WRITES)), st.sampled_from(list(FORMS)), st.booleans())
def test_any_geometry(geometry, pass_name, form, bias):
    check(convplan.ConvDescriptor(**geometry, bias=bias and pass_name == "fwd"), pass_name, FORMS[form])


@pytest.mark.parametrize("pass_name", WRITES)
def test_any_strides(pass_name):
    desc = convplan.ConvDescriptor((2, 3, 5, 4), (4, 3, 2, 3), padding=1, bias=pass_name == "fwd")
    for prepare in [*FORMS.values()] * 2:  # the second call takes a shorter way
        check(desc, pass_name, prepare)


def test_results_are_new_and_follow_the_input_and_the_filter_is_read_each_time():
    x, w = channels_last(np.ones((1, 2, 3, 3), "float32")), np.ones((2, 2, 2, 2), "float32")
    first = conv_transpose(x, w, stride=2)
    w *= 3
    assert (conv_transpose(x, w, stride=2) == 6).all() and (first == 2).all()
    assert first.strides[1] == 4 and first.shape == (1, 2, 6, 6)


def test_nothing_is_kept_alive_or_frozen():
    x, w = torch.ones(1, 2, 5), torch.ones(3, 2, 2, dtype=torch.float32, requires_grad=True)
    y = conv(x, w)
    assert not y.requires_grad
    x.resize_(100)
    gone = [weakref.ref(each) for each in (x, w, y)]
    del x, w, y
    assert [each() for each in gone] == [None] * 3


def test_types_and_operands():
    x, w = np.arange(6).reshape(1, 2, 3), np.ones((2, 2, 1))
    assert conv(x, w, [1, 2], dtype="float32", post_ops=["add"], residual=-x).tolist() == [[[4, 5, 6], [2, 3, 4]]]
    assert conv(torch.ones(1, 2, 3).bfloat16(), torch.ones(1, 2, 3).bfloat16()).dtype == torch.bfloat16
    quantised = conv(x.astype("uint8"), w.astype("int8"), scale=[1, 2], input_zero_point=2, output_dtype="int8")
    assert quantised.dtype == np.int8 and quantised.tolist() == [[[-1, 1, 3], [-2, 2, 6]]]
    assert conv(x, np.full((1, 2, 3), 200, "uint8"), dtype="uint8").item() == 3000
    assert conv_grad_input(x.shape, w, x * 1.0, bias=True).tolist() == [[[3, 5, 7]] * 2]
    assert conv(np.ones((0, 2, 3)), w).shape == (0, 2, 3)
    assert not conv_grad_filter(np.ones((0, 2, 3)), w.shape, np.ones((0, 2, 3))).any()


X, W = np.ones((1, 2, 4), "float32"), np.ones((3, 2, 2), "float32")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: conv(X, torch.ones(3, 2, 2)), "w is a PyTorch tensor and x a NumPy array"),
        (lambda: conv(X.astype(int), W), "x has type int64.*dtype='float32'"),
        (lambda: conv(X.astype(complex), W, dtype="float32"), "x has type complex128"),
        (lambda: conv(X, W, dtype="int8"), "x has type float32"),
        (lambda: conv(None, W), "x is None"),
        (lambda: conv(X, W, np.ones(2)), r"bias has shape \(2,\).*\(3,\)"),
        (lambda: conv(X, W, strides=2), "'strides' is not a keyword"),
        (lambda: (conv(X, W, stride=1), conv(X, W, stride=True)), "stride has True"),
        (lambda: conv(X, W, post_ops=["add"]), "need residual="),
        (lambda: conv(X, W, residual=X), "nothing reads it"),
        (lambda: conv(X, W, accumulate=True), "use create_layer"),
        (lambda: conv(X, W, output_layout="NCW16c"), "not the layout of an array"),
        (lambda: conv_transpose(X, W, transposed=False), "call conv"),
        (lambda: conv_grad_input(X.shape, W, X), r"grad_output has shape.*\(1, 3, 3\)"),
        (lambda: conv_grad_filter(X, W.shape, np.ones((1, 3, 3))), "grad_output has type float64"),
        (lambda: conv(torch.ones(1, 2, 4), torch.ones(3, 2, 2, device="meta")), "w is on meta"),
        (lambda: conv(torch.ones(1, 2, 4).to_sparse(), torch.ones(3, 2, 2)), "dense"),
        (lambda: conv(torch._efficientzerotensor(1, 2, 4), torch.ones(3, 2, 2)), "no memory"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(convplan.ConvPlanError, match=words):
        mistake()


@pytest.mark.parametrize("pass_name", WRITES)
def test_a_new_batch_reuses_machine_code(pass_name, loaded):
    for batch in (2, 1, 3, 7, 40):
        check(convplan.ConvDescriptor((batch, 8, 9, 9), (16, 8, 3, 3), padding=1), pass_name)
    assert len(loaded) == 1


@pytest.mark.parametrize("pass_name", WRITES)
@pytest.mark.parametrize(
    "keywords",
    [
        {"padding": "same", "stride": 2},
        {"padding": [(3, -1)], "stride": 2, "transposed": True, "output_padding": 1},
        *({"padding": [(4, 2)], "dilation": 2, "padding_mode": mode} for mode in ("reflect", "replicate", "circular")),
        {"padding": [(-2, 3)], "padding_mode": "circular"},
    ],
    ids=str,
)
def test_changing_lengths_share_machine_code(pass_name, keywords, loaded):
    for length in range(97, 120):
        check(
            convplan.ConvDescriptor((2, 2, length), (2, 2, 3), **keywords),
            pass_name,
            FORMS["torch"] if length % 3 else np.array,
            padding=keywords["padding"],
        )
    assert len(loaded) <= 4  # for each library, the first length and a range


@pytest.mark.parametrize("pass_name", WRITES)
def test_same_padding_with_a_long_stride_needs_one_range(pass_name, loaded):
    for length in range(97, 110):
        check(convplan.ConvDescriptor((1, 1, length), (2, 1, 9), stride=7, padding="same"), pass_name, padding="same")
    assert len(loaded) <= 2


@pytest.mark.parametrize("pass_name", WRITES)
def test_changing_images_with_corners(pass_name):
    for size in ((5, 5), (7, 10), (8, 11)):
        desc = convplan.ConvDescriptor((1, 2, *size), (3, 2, 3, 3), padding=[(2, 1), (1, 2)], padding_mode="reflect")
        check(desc, pass_name, channels_last)


@pytest.mark.parametrize(("pass_name", "role"), [("fwd", "input"), ("bwd", "filter"), ("upd", "input")])
def test_a_new_length_spreads_no_infinity(pass_name, role):
    check(desc := convplan.ConvDescriptor((1, 1, 9), (1, 1, 3)), pass_name)
    desc = dataclasses.replace(desc, input_shape=(1, 1, 13))
    data = {name: np.ones_like(array) for name, array in small_integers(desc, pass_name).items()}
    data[role][..., 0 if role == "filter" else -1] = np.inf
    found = call(desc, pass_name, data, algorithm="direct")
    np.testing.assert_array_equal(found, call(desc, pass_name, data, algorithm="direct", plan="heuristic"))
    assert np.isinf(found).sum() == (11 if role == "filter" else 1)


@pytest.mark.parametrize("library", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("role", ["bias", "input_zero_point", "filter_zero_point"])
@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, 2**32 + 1])
def test_an_integer_past_int32_is_refused_even_after_a_call_that_fitted(library, role, value):
    x, w = library(np.full((1, 1, 1), 3, "uint8")), library(np.full((1, 1, 1), 2, "int8"))
    fitted = {"bias": 7, "input_zero_point": 4, "filter_zero_point": 3}
    assert conv(x, w, **{role: library([1])}).item() == fitted[role]
    with pytest.raises(convplan.BindError, match=f"{role} holds {value}"):
        conv(x, w, **{role: library([value])})


@pytest.mark.parametrize("library", [np.asarray, torch.as_tensor])
def test_a_zero_point_outside_its_type_is_refused_at_any_length(library):
    w = library(np.ones((40, 1, 1), "int8"))
    for length in (2, 3):
        x, points = library(np.ones((1, 1, length), "uint8")), np.zeros(40, "int32")
        fitting = {"input_zero_point": 255, "filter_zero_point": library(points), "output_zero_point": -128}
        assert (conv(x, w, output_dtype="int8", **fitting) == -128).all()
        points[-1] = 128
        for name, value in (("filter", library(points)), ("input", -1), ("input", 256), ("output", -129)):
            with pytest.raises(convplan.BindError, match=f"{name}_zero_point holds .* must fit"):
                conv(x, w, output_dtype="int8", **fitting | {"filter_zero_point": 0, f"{name}_zero_point": value})


@pytest.mark.parametrize("library", [np.asarray, torch.as_tensor])
def test_an_integer_array_that_its_new_type_would_wrap_is_refused(library):
    x, w = library([[[255, 1]]]), library([[[-128]]])
    assert conv(x, w, dtype="uint8").tolist() == [[[-32640, -128]]]
    for name, arrays in (("x", (x + 1, w)), ("w", (x, w - 1))):
        with pytest.raises(convplan.BindError, match=f"{name} holds"):
            conv(*arrays, dtype="uint8")


def test_a_new_length_is_padded_with_the_zero_point():
    for length in (4, 5):
        y = conv(np.full((1, 1, length), 9, "uint8"), np.ones((1, 1, 2), "int8"), padding=1, input_zero_point=7)
        assert y.tolist() == [[[2, *[4] * (length - 1), 2]]]


@pytest.mark.parametrize("mode", ["replicate", "reflect"])
def test_a_new_length_keeps_causal_padding_causal(mode):
    random = np.random.default_rng(0)
    w = random.standard_normal((64, 64, 3), "float32")
    for length in (500, 501):
        x = random.standard_normal((1, 64, length), "float32")
        wanted = conv(x, w, padding="causal", padding_mode=mode)
        for now in range(260, 250, -1):
            x[..., now] = np.nan
            found = conv(x, w, padding="causal", padding_mode=mode)
            np.testing.assert_array_equal(found[..., :now], wanted[..., :now])


def test_all_lengths_share_one_range_and_new_batches_another(loaded):
    for shape in [(1, 2, 9), (1, 2, 40), (1, 2, 5), (1, 2, 320), (1, 2, 321), (1, 2, 2000), (3, 2, 50), (2, 2, 60)]:
        check(convplan.ConvDescriptor(shape, (2, 2, 5)), "fwd")
    assert len(loaded) == 3


def test_a_fully_connected_layer_takes_new_batches_on_one_kernel(loaded):
    for batch in range(3, 30):
        check(convplan.ConvDescriptor((batch, 5), (7, 5)), "fwd")
    assert len(loaded) == 2


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda x: conv(x[..., :1], W, post_ops=["add"], residual=x[:, :1, :1]), "leave no output"),
        (lambda x: conv(x, W, post_ops=["add"], residual=np.ones((1, len(W), 8), "f")), "residual has shape"),
        (lambda x: conv(x[:, :1], W, post_ops=["add"], residual=np.ones((1, len(W), 9), "f")), "does not fit"),
        (lambda x: conv_grad_input((1, 2, convplan.Size("n", 2, 9)), W, x), "a Size is for create_layer"),
    ],
)
def test_a_range_does_not_let_a_mistake_through(mistake, words):
    for length in (4, 7):
        conv(np.ones((1, 2, length), "f"), W, post_ops=["add"], residual=np.ones((1, len(W), length - 1), "f"))
    with pytest.raises(convplan.ConvPlanError, match=words):
        mistake(np.ones((1, 2, 10), "f"))


@pytest.mark.family_numbers
def test_a_shape_that_keeps_coming_gets_its_own_layer(monkeypatch):
    monkeypatch.setattr(checked_call, "_PER_CALL", 10**10)
    made, create = [], cache.compile_layer
    monkeypatch.setattr(
        cache, "compile_layer", lambda d, **k: (made.append((str(d.input_shape), "plan" in k)), create(d, **k))[1]
    )
    for shape in [(1, 2, 4), *[(2, 2, 4)] * 3, *[(1, 2, 7)] * 5]:
        assert (conv(np.ones(shape, "float32"), W) == 4).all()
    assert made == [("(1, 2, 4)", False), ("(2, 2, 4)", True), ("(2, 2, 4)", False), ("(1, 2, axis2)", False)]

    BACKGROUND._thread.join(60)
    monkeypatch.delattr(jit, "object_code")  # the helper has done that
    assert (conv(np.ones((1, 2, 7), "float32"), W) == 4).all()
    assert made[4:] == [("(1, 2, 7)", False)] and BACKGROUND._helper is None


def test_eviction_frees_machine_code(loaded, monkeypatch):
    monkeypatch.setattr(cache, "layers_slot", functools.lru_cache(2)(cache.layers_slot.__wrapped__))
    gc.disable()
    try:
        for channels in range(2, 7):
            conv(np.ones((1, channels, 3)), np.ones((1, channels, 1)))
        assert [code() is not None for code in loaded] == [False, False, False, True, True]
    finally:
        gc.enable()


def test_threads_share_the_cache_while_it_evicts(monkeypatch):
    monkeypatch.setattr(cache, "layers_slot", functools.lru_cache(2)(cache.layers_slot.__wrapped__))

    def work(number):
        x = np.full((1 + number // 100, 2, 300), number, "float32")
        return (conv(torch.from_numpy(x), torch.from_numpy(W)) if number % 2 else conv(x, W)).min() == 4 * number

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(300)))
