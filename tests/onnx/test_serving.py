"""A session in a service: its start, its ranges, compiling in the background, and calls from several threads."""

import concurrent.futures
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import Model, agree, compiled_run, normal, on_onnx_runtime, summary

from convplan import BindError, DescriptorError, load
from convplan.codegen.compiling import workshop
from convplan.network.running.workspace import Workspace
from convplan.onnx import Session
from convplan.onnx.session import dispatcher
from convplan.onnx.session.fallback import RuntimeSession
from convplan.onnx.session.reader import ModelReader

ALONE = "1 network and 0 pieces on ONNX Runtime"


def pyramid():
    """It takes multiples of 4."""
    m = Model(x=["batch", 16, "height", "width"])
    top = m.conv("x", 16, 16)
    return m.proto(m.Add(top, m.Resize(m.conv(top, 16, 16, strides=[4, 4]), "", [1.0, 1, 4, 4])))


def with_cuts(cuts, opset=20):
    m, y = Model(opset, x=[1, 64, "height", 32]), "x"
    for _ in range(cuts):
        y = m.Atan(m.conv(y, 64, 64))
    return m.proto(y)


def image(height, width=32, batch=1, channels=16):
    return {"x": normal(batch, channels, height, width)}


def assert_right(session, proto, feeds):
    np.testing.assert_allclose(session.run(None, feeds)[0], on_onnx_runtime(proto, feeds)[0], atol=1e-4, strict=True)


@pytest.fixture
def compilations(monkeypatch):
    """The feeds of each compilation. Clear its `gate` to hold them up."""

    class Log(list):
        gate = threading.Event()

    log, real = Log(), ModelReader.arrangements

    def arrangement(reader, feeds, earlier):
        log.append(feeds)
        assert log.gate.wait(60)
        return real(reader, feeds, earlier)

    log.gate.set()
    monkeypatch.setattr(ModelReader, "arrangements", arrangement)
    yield log
    log.gate.set()


@pytest.fixture
def runtime_runs(monkeypatch):
    runs, real = [], RuntimeSession.run
    monkeypatch.setattr(RuntimeSession, "run", lambda *arguments: (runs.append(1), real(*arguments))[1])
    return runs


@pytest.mark.parametrize("first", [(32, 32), (64, 400)])
def test_the_range_follows_from_the_model_and_not_from_the_first_call(first, compilations):
    session = agree(pyramid(), (1, 16, *first), (1, 16, 4, 4), (3, 16, 8, 900), (1, 16, 200, 12))
    assert len(compilations) == 1
    assert "height from 4 to 16384 in multiples of 4, width from 4 to 16384 in multiples of 4" in session.explain()


def test_an_axis_that_cannot_shrink_leaves_the_others_free(compilations):
    m = Model(x=[1, 16, "height", "width"])
    proto = m.proto(m.AveragePool(m.conv("x", 16, 16), kernel_shape=[24, 2], strides=[24, 2]))
    session = agree(proto, *[(1, 16, 24, width) for width in (200, 50, 2)])
    assert len(compilations) == 1 and "height from 24 to 16384, width from 2 to 16384" in session.explain()


def test_no_call_waits_for_a_compilation(compilations, runtime_runs):
    compilations.gate.clear()
    session = Session(proto := pyramid(), threads=2)
    for height in (8, 12, 40):
        assert_right(session, proto, image(height))
    assert len(runtime_runs) == 3 and not session.wait_until_compiled(0.01)
    compilations.gate.set()
    assert session.wait_until_compiled()
    assert_right(session, proto, image(16))
    assert len(runtime_runs) == 3 and len(compilations) == 1


def test_without_a_fallback_only_the_call_that_needs_a_compilation_waits(compilations):
    m = Model(x=["batch", 16, 8, 8])
    session = agree(proto := m.proto(m.conv("x", 16, 16)), (1, 16, 8, 8), fallback=False)
    compilations.gate.clear()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(assert_right, session, proto, image(8, 8, batch=3))
        for _ in range(20):
            assert_right(session, proto, image(8, 8))
        assert not waiting.done()
        compilations.gate.set()
        waiting.result()


def test_bad_calls_do_not_use_up_the_compilations(compilations):
    session = Session(proto := pyramid())
    for _ in range(10):
        with pytest.raises(BindError):
            session.run(None, image(13))
        session.wait_until_compiled()
    compiled_run(session, image(12))
    assert_right(session, proto, image(16))
    assert summary(session) == (ALONE, 1)


def test_a_good_call_is_compiled_for_although_a_bad_one_came_first(compilations):
    compilations.gate.clear()
    session = Session(proto := pyramid())
    with pytest.raises(BindError):
        session.run(None, image(13))
    assert_right(session, proto, image(12))
    compilations.gate.set()
    assert "failed" not in session.explain() and summary(session) == (ALONE, 1)


def test_an_axis_that_has_changed_stays_open(compilations):
    m = Model(x=["n", 4, 8, 8], y=["k", 4, 8, 8])
    session = Session(m.proto(m.conv("x", 4, 8), m.conv("y", 4, 8)))
    for n, k in [(1, 1), (2, 1), (2, 2), (3, 2), (3, 3), (4, 3)]:
        compiled_run(session, {"x": normal(n, 4, 8, 8), "y": normal(k, 4, 8, 8)})
    assert len(compilations) == 3


@pytest.mark.parametrize("counts", [(4, 0, 4), (0, 0, 4)])
def test_a_call_that_selects_nothing_leaves_the_convolutions_with_convplan(counts):
    m = Model(x=["n", 32, 16, 16])
    m.inputs.append(onnx.helper.make_tensor_value_info("keep", onnx.TensorProto.BOOL, ["n"]))
    session = Session(proto := m.proto(m.conv(m.conv(m.Compress("x", "keep", axis=0), 32, 128), 128, 32)))
    for count in counts:
        assert_right(session, proto, {"x": normal(4, 32, 16, 16), "keep": np.arange(4) < count})
        session.wait_until_compiled()
    assert summary(session) == summary(Session(proto)) == ("1 network and 1 piece on ONNX Runtime", 1)


@pytest.mark.parametrize("sizes, most_compilations", [(None, 2), ({"t": (100, 2000)}, 1)])
def test_a_node_that_would_narrow_a_changing_axis_is_handed_back(sizes, most_compilations, compilations):
    m = Model(x=[1, 64, "t"])
    length, weights = m.Shape("x", start=2), normal(512, 64, 8) / 64
    padded = m.Pad("x", m.Concat([0] * 5, m.Mod(m.Sub([8], m.Mod(length, [8])), [8]), axis=0))
    decoded = m.ConvTranspose(m.Conv(padded, weights, strides=[8]), weights, strides=[8])
    session = Session(proto := m.proto(m.Add("x", m.Slice(decoded, [0], length, [2]))), sizes=sizes)
    for t in (640, 611, 700, 333, 1003):
        assert_right(session, proto, {"x": normal(1, 64, t)})
        session.wait_until_compiled()
    assert len(compilations) <= most_compilations and "no network fitted" not in session.explain()


@pytest.mark.parametrize("step, ends", [(4, (30, 34)), (32, (1, 100)), (32, (200, 240)), (14, (14, 518))])
def test_given_sizes_open_if_they_hold_a_valid_size(step, ends):
    m = Model(x=[1, 4, "height", 2 * step])
    top = m.conv("x", 4, 8)
    pooled = m.MaxPool(top, kernel_shape=[step] * 2, strides=[step] * 2)
    session = Session(proto := m.proto(m.Add(top, m.Resize(pooled, "", [1.0, 1, step, step]))), sizes={"height": ends})
    assert_right(session, proto, image(ends[1] // step * step, 2 * step, channels=4))
    assert "no network fitted" not in session.explain()


def test_a_tiny_first_call_gets_a_second_plan_in_the_background(compilations):
    session = agree(proto := pyramid(), (1, 16, 4, 4))
    compilations.gate.clear()
    assert_right(session, proto, image(128, 128))
    compilations.gate.set()
    assert "plans and bytes are for batch=1, height=128, width=128" in session.explain() and len(compilations) == 2


def test_calls_far_from_the_plan_get_another_once_they_have_taken_long(compilations, monkeypatch):
    session = agree(pyramid(), (1, 16, 64, 64), (1, 16, 4, 64))
    assert len(compilations) == 1
    monkeypatch.setattr(dispatcher, "FAR_SECONDS", 0)
    compiled_run(session, image(4, 64))
    assert summary(session) == (ALONE, 2) and len(compilations) == 2


@pytest.mark.parametrize("fallback", [True, False])
def test_given_sizes_compile_at_opening_and_never_later(fallback, compilations, runtime_runs):
    proto = pyramid()
    session = Session(proto, sizes={"batch": (1, 3), "height": (8, 400), "width": 32}, fallback=fallback)
    assert len(compilations) == 1
    for feeds in (image(8), image(400), image(12, batch=3)):
        assert_right(session, proto, feeds)
    assert not runtime_runs
    if fallback:
        assert_right(session, proto, image(404))
        assert "outside the sizes that the session was given" in session.explain()
    else:
        with pytest.raises(BindError, match=r"x of shape \[1, 16, 404, 32\].*its ranges in explain"):
            session.run(None, image(404))
    assert len(compilations) == 1


@pytest.mark.parametrize("ends, words", [((320, 960), "320 to 960"), ((35, 50), "36 to 48"), ((60, 64), "60 to 64")])
def test_given_sizes_keep_every_multiple_that_the_model_takes(ends, words):
    session = Session(pyramid(), sizes={"batch": 1, "height": ends, "width": 8})
    assert f"height from {words} in multiples of 4" in session.explain()


@pytest.mark.parametrize(
    "sizes, words",
    [
        ([32], "must be a dict"),
        ({"depth": 3}, r"\['depth'\]; the model's open axes are \['batch', 'height', 'width'\]"),
        ({"height": (1, 2, 3)}, "a number, or the least and the most"),
        ({"height": (9, 8)}, "height"),
        ({"height": 0}, "height"),
        ({"height": 2.5}, "height"),
    ],
)
def test_wrong_sizes_are_named(sizes, words):
    with pytest.raises(DescriptorError, match=words):
        Session(pyramid(), sizes=sizes)


def test_a_warm_start_neither_compiles_nor_imports_onnx(tmp_path):
    onnx.save(proto := with_cuts(2), tmp_path / "model.onnx")
    script = """if True:
        import sys, numpy
        import convplan.onnx
        session = convplan.onnx.Session("model.onnx", threads=2)
        numpy.save("y.npy", session.run(None, {"x": numpy.load("x.npy")})[0])
        print(session.explain().partition("\\n")[0])
        print({"onnx", "convplan.planning.planner", "convplan.codegen.cpu.emit"} & sys.modules.keys())
    """
    for height in (32, 57):
        np.save(tmp_path / "x.npy", x := normal(1, 64, height, 32))
        lines = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).splitlines()
    assert lines == ["2 networks and 2 pieces on ONNX Runtime", "set()"]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), on_onnx_runtime(proto, {"x": x})[0], atol=1e-4)


@pytest.mark.parametrize("is_external", [False, True])
def test_the_cache_never_serves_other_weights(is_external, tmp_path):
    for number in (1, 2):
        m = Model(x=(1, 16, 8, 8))
        proto = m.proto(m.Conv("x", np.full((32, 16, 1, 1), float(number))))
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=is_external, location="data")
        assert (Session(tmp_path / "model.onnx").run(None, {"x": np.ones((1, 16, 8, 8), "f")})[0] == 16 * number).all()


def test_a_cache_that_has_lost_files_is_filled_again(cache_folder):
    agree(proto := with_cuts(1), (1, 64, 32, 32))
    for number, file in enumerate(sorted(cache_folder.glob("kernels/*/*"), key=lambda each: -each.stat().st_size)):
        if number % 2 == 0:
            file.unlink()
    assert summary(agree(proto, (1, 64, 32, 32)))[1] == 1


@pytest.mark.parametrize("opset", [7, 10, 11, 20])
def test_pieces_of_onnx_runtime_may_give_fixed_shapes(opset):
    m, y = Model(opset, x=[1, 64, 32, 32]), "x"
    for _ in range(2):
        y = m.Atan(m.Reshape(m.Atan(m.conv(y, 64, 64)), [1, 64, 32, 32]))
    assert summary(agree(m.proto(y), (1, 64, 32, 32)))[0] == "2 networks and 2 pieces on ONNX Runtime"


@pytest.mark.parametrize("opset", [7, 20])
def test_all_pieces_share_one_session_of_onnx_runtime(opset):
    session = agree(with_cuts(3, opset), (1, 64, 32, 32), (1, 64, 9, 32))
    assert summary(session)[0] == "3 networks and 3 pieces on ONNX Runtime"
    (arrangement,) = session._main.arrangements
    assert len({piece._session for piece in arrangement.pieces[1::2]}) == 1


def test_calls_run_side_by_side(monkeypatch):
    session, both, real = agree(proto := pyramid(), (1, 16, 8, 8)), threading.Barrier(2, timeout=20), Workspace.run
    monkeypatch.setattr(Workspace, "run", lambda *arguments: (both.wait(), real(*arguments)))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda height: assert_right(session, proto, image(height)), [8, 12, 8, 8]))


def test_threads_get_right_results_while_the_session_compiles():
    session = Session(proto := with_cuts(2), threads=2)
    feeds = [image(height, channels=64) for height in range(20, 44)]
    wanted = [on_onnx_runtime(proto, each)[0] for each in feeds]

    def serve(seed):
        random, left = np.random.default_rng(seed), 30
        while left:
            number = random.integers(len(feeds))
            np.testing.assert_allclose(session.run(None, feeds[number])[0], wanted[number], atol=1e-4)
            left -= session.wait_until_compiled(0.02)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert summary(session)[1] == 2


@pytest.mark.family_numbers
def test_a_helper_process_compiles(monkeypatch):
    monkeypatch.setattr(dispatcher, "Helper", workshop.Helper)
    monkeypatch.setattr(dispatcher, "_SMALL_MODEL_BYTES", 0)
    monkeypatch.setattr("convplan.onnx.arranging.arrangement.encoded_arrangements", None)
    assert summary(agree(pyramid(), (1, 16, 8, 8))) == (ALONE, 1)


def test_a_helper_ends_with_a_session_that_never_ran(monkeypatch):
    monkeypatch.setattr(dispatcher, "Helper", workshop.Helper)
    monkeypatch.setattr(dispatcher, "_SMALL_MODEL_BYTES", 0)
    session = Session(pyramid(), threads=2)
    process = session._main._helper._process
    del session
    assert process.poll() is not None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_child_that_is_forked_during_a_compilation_compiles_for_itself(threads, compilations):
    compilations.gate.clear()
    session = Session(proto := pyramid(), threads=threads)
    assert_right(session, proto, image(8))

    def in_child():
        compilations.gate = threading.Event()
        compilations.gate.set()
        compiled_run(session, image(8))
        assert_right(session, proto, image(12))
        assert "fwd:" in session.explain()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(120)
    child.kill()
    compilations.gate.set()
    assert child.exitcode == 0 and summary(session) == (ALONE, 1)


def test_deterministic_compute_gives_the_first_call_the_same_bits(runtime_runs):
    options = onnxruntime.SessionOptions()
    options.use_deterministic_compute = True
    session = Session(pyramid(), options)
    runtime_runs.clear()
    first = session.run(None, image(8, 8))[0]
    compiled_run(session, image(128, 128))
    assert np.array_equal(first, session.run(None, image(8, 8))[0]) and not runtime_runs


def test_a_reproducible_session_gives_the_same_bits_whatever_came_before(runtime_runs, tmp_path):
    used, new = Session(pyramid(), threads=1, reproducible=True), Session(pyramid(), threads=7, reproducible=True)
    runtime_runs.clear()
    used.run(None, image(8, 8))
    used.save(tmp_path / "used.cvp")
    used, feeds = load(tmp_path / "used.cvp"), image(64, 48)
    assert np.array_equal(used.run(None, feeds)[0], new.run(None, feeds)[0]) and not runtime_runs
    assert "sizes:" not in used.explain()


def test_onnx_runtime_does_not_stand_in_where_it_would_give_other_results():
    m = Model(x=(1, 1, "length"))
    session = Session(m.proto(m.ConvTranspose("x", np.ones((1, 1, 2)), strides=[3], auto_pad="SAME_UPPER")))
    assert session.run(None, {"x": normal(1, 1, 4)})[0].shape == (1, 1, 12)


def test_a_model_that_onnx_runtime_cannot_open_compiles_once_in_the_first_call(compilations):
    proto, wanted = pyramid(), on_onnx_runtime(pyramid(), image(8))[0]
    proto.ir_version = 99
    session = Session(proto)
    np.testing.assert_allclose(session.run(None, image(8))[0], wanted, atol=1e-4)
    assert len(compilations) == 1 and "took the latest call" not in session.explain()


def test_a_pyramid_that_rounds_up_is_not_cut_for_the_odd_sizes_that_it_takes():
    m = Model(x=(1, 32, "height", 64))
    half = m.conv("x", 32, 32, strides=[2, 1])
    proto = m.proto(m.Add(half, m.Resize(m.conv(half, 32, 32, strides=[2, 1]), "", [1.0, 1, 2, 1])))
    session = agree(proto, (1, 32, 63, 64), (1, 32, 64, 64), sizes={"height": (32, 256)})
    assert session.explain().startswith("1 network and 0 pieces")
