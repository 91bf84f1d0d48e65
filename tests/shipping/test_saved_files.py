"""`save` and `convplan.load`."""

import dataclasses
import gc
import hashlib
import os
import subprocess
import sys
import warnings
import weakref

import numpy as np
import onnx
import pytest
import stored
from effort import either
from graphs import conv, run
from onnx_models import Model, compiled_run, normal

import convplan
from convplan import ConvDescriptor, DescriptorError, Graph, UnsupportedError
from convplan.cli import main
from convplan.codegen.targets.cpu import host_target, host_targets
from convplan.execution import encoding, saved_file, sections
from convplan.onnx import Session

pytestmark = pytest.mark.filterwarnings("error:.*compiled again")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.cvp"


@pytest.fixture
def no_compiling(monkeypatch):
    def forbid():
        monkeypatch.setenv("CONVPLAN_CACHE_MB", "0")
        monkeypatch.setattr("convplan.network.compiling.compiler.NetworkCompiler", None)
        monkeypatch.setattr("convplan.onnx.session.reader.ModelReader.outline", None)

    return forbid


def small_network(**keywords):
    graph = Graph()
    graph.output("y", conv(graph, graph.input("x", (1, 2, 5)), 2)[0])
    return convplan.create_network(graph, **keywords)


def assert_alike(first, second, *shapes):
    for shape in shapes:
        np.testing.assert_equal(first.run(None, {"x": normal(*shape)}), second.run(None, {"x": normal(*shape)}))


def test_a_session_with_ranges_opens_without_compiling_and_can_be_saved_again(detector, file, no_compiling):
    session = Session(detector, sizes={"n": (1, 4), "h": (8, 400), "w": (8, 400)}, precision="high")
    session.save(file)
    no_compiling()
    convplan.load(file).save(str(file))
    loaded = convplan.load(file)
    assert_alike(session, loaded, (1, 3, 8, 8), (3, 3, 40, 90))
    assert (loaded.explain(), loaded.get_inputs()) == (session.explain(), session.get_inputs())


def test_pieces_for_onnx_runtime_and_external_data_are_saved(tmp_path, file, no_compiling, monkeypatch):
    m = Model(x=(1, 32, "h", 64))
    proto = m.proto(m.conv(m.CumSum(m.conv("x", 32, 32), 1), 32, 32))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    session = Session(tmp_path / "model.onnx")
    compiled_run(session, {"x": normal(1, 32, 64, 64)})
    session.save(file)
    (tmp_path / "data").unlink()
    with pytest.warns(UserWarning, match="compiled again"):
        again = convplan.load(file, threads=session._model.settings.threads + 1)
    np.testing.assert_allclose(
        *(compiled_run(each, {"x": normal(1, 32, 64, 64)}) for each in (session, again)), atol=1e-3
    )
    no_compiling()
    loaded = convplan.load(file)
    assert_alike(session, loaded, (1, 32, 64, 64), (1, 32, 50, 64))
    assert loaded.explain().startswith("2 networks and 1 piece") and "took the latest" not in loaded.explain()
    monkeypatch.setattr("convplan.onnx.session.fallback.is_installed", lambda: False)
    with pytest.raises(UnsupportedError, match="install onnxruntime"):
        convplan.load(file)


@pytest.mark.parametrize("has_convolution", [False, True])
def test_a_session_that_has_compiled_nothing_compiles_after_loading(file, has_convolution):
    m = Model(x=(1, 4, "h", 4))
    session = Session(m.proto(m.conv("x", 4, 4) if has_convolution else m.Neg("x")).SerializeToString())
    session.save(file)
    loaded, feeds = convplan.load(file), {"x": normal(1, 4, 9, 4)}
    np.testing.assert_equal(compiled_run(loaded, feeds), compiled_run(session, feeds))


def test_the_command_writes_a_file_that_a_bare_process_opens(detector, file, capsys):
    assert main(["compile", str(detector), "--size", "h=8:64", "--size", " w = 16 ", "--output", str(file)]) == 0
    said = capsys.readouterr()
    assert "planning and compiling" in said.err and str(file) in said.out
    program = """if True:
        import pickle, sys, numpy, convplan
        pickle.loads = pickle.load = pickle.Unpickler = None
        assert convplan.load(sys.argv[1]).run(None, {"x": numpy.ones((2, 3, 10, 16), "f")})[0].shape == (2, 5, 10, 16)
        assert not {"onnx", "onnxruntime", "convplan.planning.planner"} & sys.modules.keys()
    """
    subprocess.run(
        [sys.executable, "-Werror", "-c", program, file], env=os.environ | {"CONVPLAN_CACHE_MB": "0"}, check=True
    )
    assert b"\x80\x04\x95" not in file.read_bytes() and b"\x80\x05\x95" not in file.read_bytes()  # how a pickle begins


def test_the_command_spares_the_models_own_files_and_takes_inputs_of_any_rank(tmp_path, file):
    m = Model(x=None)
    onnx.save(m.proto(m.conv("x", 32, 32)), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    for output, status in {"data": 2, "model.onnx": 2, "n" * 300: 2, file.name: 0}.items():
        assert main(["compile", str(tmp_path / "model.onnx"), "-o", str(tmp_path / output)]) == status
    feeds = {"x": normal(1, 32, 5, 5)}
    np.testing.assert_equal(
        *(compiled_run(each, feeds) for each in (convplan.load(file), Session(tmp_path / "model.onnx")))
    )


def test_a_network_of_every_kind_of_node(file, no_compiling):
    graph, _ = stored.graph_of_every_kind()
    network = convplan.create_network(graph, flush_subnormals=True)
    network.save(file)
    no_compiling()
    loaded = convplan.load(file)
    assert (type(loaded), loaded.passes, loaded.explain()) == (convplan.Network, network.passes, network.explain())
    for each in (network, loaded):
        each.resize(width=10)
    data = {"x": normal(*network.shape("x"))}
    np.testing.assert_equal(run(loaded, data)["y"], run(network, data)["y"])


@pytest.mark.parametrize("channels", [4, 1600])
def test_a_network_saves_its_constants_as_they_were(file, channels):
    graph, w = Graph(), np.ones((channels, channels), "f")
    graph.output(
        "y", graph.add(ConvDescriptor((1, channels), w.shape), input=graph.input("x", (1, channels)), filter=w)
    )
    network, alive = convplan.create_network(graph, threads=1), weakref.ref(w)
    w[:] = 7
    del graph, w
    gc.collect()
    network.save(file)
    with pytest.warns(UserWarning, match="compiled for 1 threads, and 2 will run"):
        again = convplan.load(file, threads=2)
    for each in (convplan.load(file), again):
        assert alive() is None and (run(each, {"x": np.ones((1, channels))})["y"] == channels).all()


@pytest.mark.parametrize("kind", ["network", "session"])
@pytest.mark.parametrize("change", ["release", "lacking", "better", "architecture"])
def test_code_that_does_not_suit_is_never_loaded(detector, file, monkeypatch, kind, change):
    handle = small_network() if kind == "network" else Session(detector, sizes={"n": 1, "h": 8, "w": 8})
    handle.save(file)
    saved = saved_file.Saved.of(sections.read_sections(file))
    changes = {
        "release": {"source": "other"},
        "lacking": {"features": [*saved.build.features, "future"]},
        "better": {"features": saved.build.features[1:]},
        "architecture": {"triple": "riscv64-unknown-linux-gnu"},
    }
    rubbish = [b"not for this process"] * len(saved.code)
    saved_file.write_saved(file, kind, saved.options, saved.build._replace(**changes[change]), saved.model, rubbish)
    with pytest.warns(UserWarning, match="compiled again, because .*another (version|processor)") as caught:
        loaded = convplan.load(file)
    assert caught[0].filename == __file__ and loaded.explain() == handle.explain()


def test_a_chosen_instruction_set_serves_a_better_processor_and_is_dropped_for_a_worse(file, monkeypatch):
    small_network(isa="generic").save(file)
    assert "target: generic" in convplan.load(file).explain()
    small_network(isa=host_target().isa).save(file)
    others = {isa: each for isa, each in host_targets().items() if isa == "generic"}
    if host_target().isa != "generic":
        for module in ("convplan.execution.saved_file", "convplan.codegen.targets.cpu"):
            monkeypatch.setattr(f"{module}.host_targets", lambda: others)
        with pytest.warns(UserWarning, match="another processor"):
            assert "target: generic" in convplan.load(file).explain()


def test_a_file_for_another_architecture_compiles_again(detector, file):
    other = "generic" if host_target().is_arm else "neon"
    assert (
        main(["compile", str(detector), *(f"--size={key}=8" for key in "nhw"), "--target", other, "-o", str(file)]) == 0
    )
    with pytest.warns(UserWarning, match="another processor"):
        assert_alike(convplan.load(file), Session(detector, sizes=dict.fromkeys("nhw", 8)), (8, 3, 8, 8))


def test_truncations_and_a_thousand_changes_are_refused(file):
    small_network().save(file)
    whole, rng = file.read_bytes(), np.random.default_rng(0)
    for length in [*reversed(range(500, len(whole), either(7, 1))), *reversed(range(500))]:
        os.truncate(file, length)
        with pytest.raises(DescriptorError, match="damaged"):
            convplan.load(file)
    for place in [*range(200), *rng.integers(len(whole), size=1000)]:
        file.write_bytes(whole[:place] + bytes([whole[place] ^ rng.integers(1, 256)]) + whole[place + 1 :])
        with pytest.raises(DescriptorError, match="damaged"):
            convplan.load(file)
    file.write_bytes(whole + b"\n")
    with pytest.raises(DescriptorError, match="damaged"):
        convplan.load(file)


def test_a_later_format_and_other_mistakes_name_the_fix(detector, file, tmp_path):
    rest = (2).to_bytes(4, "little") + b"anything at all"
    file.write_bytes(sections.MAGIC + hashlib.sha256(rest).digest() + rest)
    with pytest.raises(UnsupportedError, match=r"version 2.*upgrade convplan"):
        convplan.load(file)
    for path, words in {
        detector: "convplan.onnx.Session",
        tmp_path: "cannot read",
        3: "no path",
        "": "no path",
    }.items():
        with pytest.raises(DescriptorError, match=words):
            convplan.load(path)
    for path in (tmp_path, tmp_path / "missing/model.cvp", os.devnull):
        with pytest.raises(DescriptorError, match="cannot write"):
            small_network().save(path)


def test_a_failed_save_leaves_the_old_file(file, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    network = small_network()
    file.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(DescriptorError, match="No space"):
        network.save(file)
    assert file.read_bytes() == b"old" and list(file.parent.glob("model*")) == [file]


def test_a_graph_with_a_users_subclass_runs_but_is_not_saved(file):
    @dataclasses.dataclass(frozen=True, init=False, repr=False)
    class Mine(ConvDescriptor):
        pass

    graph = Graph()
    graph.output("y", graph.add(Mine((1, 2), (2, 2)), input=graph.input("x", (1, 2)), filter=np.eye(2)))
    with warnings.catch_warnings(), pytest.raises(UnsupportedError, match="subclasses"):
        convplan.create_network(graph).save(file)


def test_arrays_keep_their_values_types_and_compactness():
    cube = np.arange(24).reshape(2, 3, 4)
    arrays = [
        cube.transpose(2, 0, 1),
        cube[:, ::-1, 1::2],
        cube.astype(">f4"),
        np.array(3.5),
        np.zeros((0, 2), "bfloat16"),
    ]
    arrays += [np.array(["a", "bc"]), np.array([None, "x"]), np.broadcast_to(cube[0, 0], (10**6, 4)), np.float32(-0.0)]
    data = encoding.encoded({"arrays": arrays, (1, frozenset("ab")): [float("inf"), b"\0", {2}]})
    found = encoding.decoded(data)
    assert len(data) < 3000 and found[1, frozenset("ab")] == [float("inf"), b"\0", {2}]
    for ours, theirs in zip(found["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
