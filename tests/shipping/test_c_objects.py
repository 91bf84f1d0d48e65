"""Models, networks and layers as objects for C programs."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import system_packages
from c_objects import EXAMPLE, Library, build, example_results, words
from graphs import conv, each
from onnx_models import Model, normal

import convplan
from convplan import ConvDescriptor, Graph, NormDescriptor, Size
from convplan.cli import main
from convplan.codegen.standalone.driver import Code
from convplan.onnx import Session

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the objects are for Linux")
SIZES = {"n": (1, 4), "h": (8, 400), "w": (8, 400)}
OPTIONS = [f"--size={key}={least}:{most}" for key, (least, most) in SIZES.items()] + ["--threads", "2"]


def compiled(model, folder, *options):
    if not isinstance(model, os.PathLike):
        onnx.save(model, folder / "model.onnx")
        model = folder / "model.onnx"
    assert main(["compile", str(model), "--c", str(folder), *options]) == 0
    return folder


@pytest.fixture(scope="module")
def folder(detector, tmp_path_factory):
    return compiled(detector, tmp_path_factory.mktemp("c"), *OPTIONS)


@pytest.fixture(scope="module")
def library(folder):
    return Library(folder)


@pytest.fixture(scope="module")
def session(detector):
    return Session(detector, threads=2, sizes=SIZES)


def assert_same_bits(ours, theirs):
    assert [array.tobytes() for array in ours] == [array.tobytes() for array in theirs]


def test_the_example_gives_the_sessions_bits(folder, session):
    x = normal(2, 3, 30, 44)
    wanted = session.run(None, {"x": x})
    assert_same_bits(example_results(folder, (2, 30, 44), [x], wanted), wanted)


@pytest.mark.parametrize("threads", [0, 1, 64])
def test_one_handle_serves_any_sizes_in_any_order(library, session, threads):
    code, handle = library.open(threads)
    assert code == Code.OK
    for sizes in [(1, 8, 8), (4, 120, 90), (3, 8, 400), (1, 8, 8)]:
        x = normal(sizes[0], 3, *sizes[1:])
        wanted, (_, *found) = session.run(None, {"x": x}), library.run(handle, {"x": x}, sizes).values()
        assert_same_bits(found, wanted)
        assert [library.measure(each, sizes)[0] for each in library.tensors("outputs").values()] == [
            y.shape for y in wanted
        ]
    library.c.net_close(handle)


def test_handles_are_independent_and_one_may_be_shared(library, session):
    handles = [library.open()[1] for _ in range(2)]
    inputs = [normal(1, 3, 20 + 2 * number, 30) for number in range(24)]

    def results(number):
        return list(library.run(handles[number % 2], {"x": inputs[number]}, (1, *inputs[number].shape[2:])).values())[
            1:
        ]

    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, pool.map(results, range(len(inputs))), strict=True):
            assert_same_bits(found, session.run(None, {"x": x}))
    for handle in handles:
        library.c.net_close(handle)


def test_bad_sizes_and_null_pointers_give_codes(library):
    _, handle = library.open()
    x, run = normal(1, 3, 8, 8), library.c.net_run
    inputs, outputs = words([x.ctypes.data]), words([x.ctypes.data] * 2)
    for sizes in [(0, 8, 8), (5, 8, 8), (1, 9, 8), (1, 8, 402), (1, -8, 8), (1, 8, 2**63 - 2)]:
        assert run(handle, words(sizes), inputs, outputs) == Code.BAD_SIZE
        assert (
            library.c.net_shape(words(sizes), ctypes.byref(library.tensors("inputs")["x"]), None, None) == Code.BAD_SIZE
        )
    good = [handle, words((1, 8, 8)), inputs, outputs]
    for place in range(4):
        assert run(*good[:place], None, *good[place + 1 :]) == Code.BAD_ARGUMENT
    assert run(*good[:3], words([x.ctypes.data, 0])) == Code.BAD_ARGUMENT
    assert library.c.net_shape(good[1], None, None, None) == library.open(-1)[0] == Code.BAD_ARGUMENT
    assert library.c.net_open(None, 0, None) == Code.BAD_ARGUMENT
    assert np.array_equal(x, normal(1, 3, 8, 8))
    library.c.net_close(handle)
    library.c.net_close(None)
    messages = [library.c.net_error(code) for code in range(-1, len(Code) + 1)]
    assert len(set(messages)) == len(Code) + 1 and b"range" in messages[1 + Code.BAD_SIZE]


def test_damaged_and_foreign_weights_give_codes(library, folder, tmp_path):
    def code_for(data):
        (tmp_path / "weights").write_bytes(data)
        code, handle = library.open(weights=bytes(tmp_path / "weights"))
        assert not handle.value
        return code

    whole, rng = (folder / "net.weights").read_bytes(), np.random.default_rng(0)
    for length in [0, 1, 63, 64, 65, len(whole) // 2, len(whole) - 1]:
        assert code_for(whole[:length]) == Code.DAMAGED_WEIGHTS
    assert code_for(whole + b"\0") == code_for(whole[:64] + whole[128:] + whole[64:128]) == Code.DAMAGED_WEIGHTS
    for place in [*range(0, 64, 7), *rng.integers(64, len(whole), 200), len(whole) - 1]:
        changed = whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :]
        assert code_for(changed) == (Code.FOREIGN_WEIGHTS if place < 64 else Code.DAMAGED_WEIGHTS)
    assert library.open(weights=bytes(tmp_path / "missing"))[0] == Code.UNREADABLE_WEIGHTS
    assert library.open(weights=bytes(tmp_path))[0] == Code.DAMAGED_WEIGHTS


STRESS = r"""
#include <dirent.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include "net.h"
#define CHECK(holds) if (!(holds)) return printf("line %d\n", __LINE__), 1

static int allocations_left = -1, refuses_threads;
int __real_posix_memalign(void **, size_t, size_t);
int __wrap_posix_memalign(void **result, size_t alignment, size_t size) {
    return allocations_left-- == 0 ? ENOMEM : __real_posix_memalign(result, alignment, size);
}
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*start)(void *), void *argument) {
    return refuses_threads ? EAGAIN : __real_pthread_create(thread, how, start, argument);
}
static int entries(const char *folder) {
    int count = 0;
    DIR *listing = opendir(folder);
    while (readdir(listing)) count++;
    closedir(listing);
    return count;
}
static size_t in_use(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }
static float x[3 * 64 * 64], y[5 * 64 * 64], z[32 * 32 * 32];
static int run(net *model) {
    return net_run(model, (int64_t[]){1, 64, 64}, (const void *[]){x}, (void *[]){y, z});
}
static int cycle(const char *weights, int runs) {
    net *model;
    int code = net_open(weights, 2, &model);
    if (!code && runs && (code = run(model))) code = run(model) ? -1 : code;  /* the handle still works */
    net_close(model);
    return code;
}
int main(int count, char **arguments) {
    const char *weights = arguments[count - 1];
    int threads = entries("/proc/self/task"), files = entries("/proc/self/fd"), status, failures = 0;
    for (int i = 0; i < 20; i++) CHECK(cycle(weights, 1) == NET_OK);
    size_t before = in_use();
    for (int i = 0; i < 1000; i++) CHECK(cycle(weights, i % 10 == 0) == NET_OK);
    for (int code = NET_NO_MEMORY; code != NET_OK; failures++) {
        allocations_left = failures;
        code = cycle(weights, 1);
        CHECK(code == NET_OK || code == NET_NO_MEMORY);
    }
    allocations_left = -1;
    CHECK(failures > 4 && cycle(arguments[0], 1) == NET_FOREIGN_WEIGHTS);
    CHECK(in_use() < before + 16000);  /* the allocator keeps a few small blocks */
    usleep(20000);
    CHECK(entries("/proc/self/task") == threads && entries("/proc/self/fd") == files);

    net *model;
    CHECK(net_open(weights, 2, &model) == NET_OK && entries("/proc/self/task") == threads + 1);
    if (!fork()) {
        int code = run(model);
        net_close(model);
        _exit(code);
    }
    CHECK(wait(&status) > 0 && status == 0);
    net_close(model);
    refuses_threads = 1;
    return cycle(weights, 1);
}
"""


def test_nothing_leaks_and_the_system_may_refuse_anything(folder):
    (folder / "stress.c").write_text(STRESS)
    wrapping = "-Wl,--wrap=posix_memalign,--wrap=pthread_create"
    program = build(folder / "stress", folder / "stress.c", folder / "net.o", flags=[wrapping])
    done = subprocess.run([program, folder / "net.weights"], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "")


def test_two_models_link_into_one_cxx_program(folder, detector, tmp_path):
    compiled(detector, tmp_path, "--name", "other", "--size=n=1", "--size=h=8", "--size=w=8", "--precision", "high")
    (tmp_path / "both.cpp").write_text("""#include "net.h"
        #include "other.h"
        int main(int, char **files) {
            net *first; other *second;
            if (other_open(files[0], 1, &second) != OTHER_FOREIGN_WEIGHTS || OTHER_SIZES != 0) return 1;
            if (net_open(files[1], 1, &first) || other_open(files[2], 1, &second)) return 2;
            static float x[3 * 64], y[5 * 64], z[32 * 16];
            const void *inputs[] = {x}; void *outputs[] = {y, z};
            net_close(first);
            return other_run(second, nullptr, inputs, outputs) || !(y[0] > 0) || net_sizes()[1].multiple_of != 2;
        }\n""")
    program = build(tmp_path / "both", tmp_path / "both.cpp", folder / "net.o", tmp_path / "other.o", compiler="g++")
    subprocess.run([program, folder / "net.weights", tmp_path / "other.weights"], check=True)


@pytest.mark.parametrize("precision, old_cpu_runs_it", [("highest", True), ("medium", False)])
def test_an_object_for_arm(detector, session, tmp_path, precision, old_cpu_runs_it):
    system_packages.require("qemu-aarch64")
    compiled(detector, tmp_path, *OPTIONS, "--target", "neon", "--precision", precision)
    x, how = normal(2, 3, 12, 20), {"compiler": "aarch64-linux-gnu-gcc", "flags": ["-static"]}
    wanted = session.run(None, {"x": x})
    found = example_results(tmp_path, (2, 12, 20), [x], wanted, ["qemu-aarch64", "-cpu", "max"], **how)
    np.testing.assert_allclose(found[0], wanted[0], atol=1e-5 if precision == "highest" else 2e-2)
    assert (_run_on("qemu-aarch64", "cortex-a53", tmp_path, 2, 12, 20).returncode == 0) == old_cpu_runs_it
    build(tmp_path / "net.so", tmp_path / "net.o", compiler=how["compiler"], flags=["-shared", "-Wl,-z,text"])


def _run_on(emulator, cpu, folder, *sizes):
    files = [folder / f"tensor{number}" for number in range(3)]
    command = [emulator, "-cpu", cpu, folder / "program", folder / "net.weights", *map(str, sizes), *files]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 or "this processor lacks" in done.stderr
    return done


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it links a program for x86-64")
@pytest.mark.parametrize(
    "target, cpus", [("generic", {"qemu64": 0}), ("avx2", {"Nehalem": 1, "Haswell": 0}), ("amx", {"Haswell": 1})]
)
def test_a_wrong_processor_gives_a_code(detector, tmp_path, target, cpus):
    system_packages.require("qemu-x86_64")
    compiled(detector, tmp_path, "--size=n=1", "--size=h=8", "--size=w=8", "--target", target)
    build(tmp_path / "program", EXAMPLE, tmp_path / "net.o")
    normal(1, 3, 8, 8).tofile(tmp_path / "tensor0")
    assert {cpu: _run_on("qemu-x86_64", cpu, tmp_path).returncode for cpu in cpus} == cpus


def test_names_stay_text_and_sizes_that_must_agree_are_checked(tmp_path):
    odd = 'a"*/\\n??/ \u00e9\n'
    m = Model(**{odd: (1, 4, odd, 4), "y": (1, 4, "other", 4), "unused": (2,)})
    library = Library(compiled(m.proto(m.Add(m.conv(odd, 4, 4), "y")), tmp_path))
    assert list(library.tensors("inputs")) == [odd, "y", "unused"]
    _, handle = library.open()
    arrays = {odd: normal(1, 4, 7, 4), "y": normal(1, 4, 7, 4), "unused": normal(2)}
    wanted = Session(tmp_path / "model.onnx", sizes={}, fallback=False).run(None, arrays)
    assert_same_bits(list(library.run(handle, arrays, (7, 7)).values())[3:], wanted)
    addresses = words([array.ctypes.data for array in arrays.values()])
    assert library.c.net_run(handle, words((7, 6)), addresses, addresses) == Code.BAD_SIZE
    library.c.net_close(handle)


@pytest.mark.parametrize(
    "options, words_of_error",
    [
        ([], "C object cannot hand them to ONNX Runtime.*\n- CumSum"),
        (["--name", "3d"], "cannot begin the names"),
        (["--name", "size_t"], "cannot begin the names"),
        (["--name", "int"], "cannot begin the names"),
        (["--size", "h=9:3"], r"sizes\['h'\]"),
        (["--size", "h=-3"], "as width=640"),
        (["--features", "none"], "goes with --target"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_nothing_written(tmp_path, capsys, options, words_of_error):
    m = Model(x=(1, 4, "h", 4))
    onnx.save(m.proto(m.CumSum(m.conv("x", 4, 4), 1)), tmp_path / "model.onnx")
    assert main(["compile", str(tmp_path / "model.onnx"), "--c", str(tmp_path / "out"), *options]) == 2
    assert re.search(words_of_error, capsys.readouterr().err) and not (tmp_path / "out").exists()


def test_an_if_that_takes_both_branches_within_the_sizes_is_refused(tmp_path, capsys):
    text = """<ir_version: 8, opset_import: ["": 17]> model (float[1, h] x) => (float[1, h] y) {
        most = Constant<value_int = 16>()
        size = Size(x)
        is_long = Greater(size, most)
        y = If<then_branch = a () => (float[1, h] p) { p = Neg(x) },
               else_branch = b () => (float[1, h] q) { q = Abs(x) }>(is_long)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert main(["compile", str(tmp_path / "model.onnx"), "--c", str(tmp_path), "--size", "h=8:32"]) == 2
    assert "one side of its condition" in capsys.readouterr().err
    compiled(tmp_path / "model.onnx", tmp_path, "--size", "h=17:32", "--name", "threads")
    build(tmp_path / "header", tmp_path / "threads.h", flags=["-fsyntax-only", "-Wno-unused"])


# Layers and networks


def compare_passes(handle, folder, sizes=None, **keywords):
    """Runs each pass in C and in Python, on the same bytes."""
    sizes, rng = sizes or {}, np.random.default_rng(0)
    handle.resize(**sizes)
    tensors = {role: handle.tensor(role, rng.uniform(1, 3, handle.shape(role))) for role in handle.roles}
    handle.bind(**tensors)
    arrays = {role: np.array(tensor.data) for role, tensor in tensors.items()}
    convplan.write_c(handle, folder, **keywords)
    library = Library(folder, handle.passes)
    _, opened = library.open()
    for name in handle.passes:
        handle.execute(name)
        library.run(opened, arrays, tuple(sizes.values()), name)
    library.c.net_close(opened)
    roles = [role for role in tensors if role != "saved"]
    assert_same_bits([arrays[role] for role in roles], [tensors[role].data for role in roles])
    return library


@pytest.mark.parametrize(
    "desc, sizes, keywords",
    [
        (ConvDescriptor((Size("n", 1, 99), 24, 20, 20), (40, 24, 3, 3), padding=1, bias=True), {"n": 37}, {}),
        (ConvDescriptor((2, 8, 9), (8, 8, 3), dtype="uint8", filter_dtype="int8", input_halo=1), {}, {"passes": "fwd"}),
        (NormDescriptor((4, 20, 6, 6), momentum=0.1), {}, {"flush_subnormals": True}),
        (ConvDescriptor((0, 8, 9), (8, 8, 3)), {}, {}),
    ],
    ids=["rounds", "bytes", "statistics", "empty"],
)
def test_every_pass_of_a_layer(desc, sizes, keywords, tmp_path):
    compare_passes(convplan.create_layer(desc, threads=2, **keywords), tmp_path, sizes)


def test_a_constant_filter_goes_into_the_weights(tmp_path):
    desc = ConvDescriptor((1, 64, 28, 28), (64, 64, 3, 3), padding=1)
    layer = convplan.create_layer(desc, passes="fwd", constant_filter=True, algorithm="winograd")
    with pytest.raises(convplan.BindError, match="filter is constant"):
        convplan.write_c(layer, tmp_path)
    assert list(compare_passes(layer, tmp_path).tensors("inputs")) == ["input"]


def test_a_network_trains(tmp_path):
    graph = Graph()
    x, w = graph.input("x", (2, 16, Size("width", 4, 200))), graph.input("w", (16, 16, 3), gradient=True)
    y = graph.add(ConvDescriptor(x.shape, w.shape, padding=1), input=conv(graph, x, 16)[0], filter=w)
    graph.output("y", each(graph, y, "mul", x))
    library = compare_passes(convplan.create_network(graph, threads=2), tmp_path, {"width": 51})
    assert "grad_w" in library.tensors("outputs", "bwd")


def test_a_network_in_bands(tmp_path, monkeypatch):
    monkeypatch.setattr("convplan.network.scheduling.bands._operations_per_byte", lambda *_: 1000)
    graph = Graph()
    wide = conv(graph, graph.input("x", (2, 16, 112, 112)), 96, post_ops=["relu"])[0]
    depthwise = graph.add(
        ConvDescriptor(wide.shape, (96, 1, 3, 3), groups=96, padding=1), input=wide, filter=normal(96, 1, 3, 3)
    )
    graph.output("y", conv(graph, depthwise, 16)[0])
    network = convplan.create_network(graph, threads=2, heuristic=lambda decision: None)
    assert "bands" in network.explain()
    compare_passes(network, tmp_path)


def test_a_network_for_another_target_and_what_is_refused(tmp_path):
    graph = Graph()
    graph.output("y", conv(graph, graph.input("x", (1, 16, 9)), 16, 3)[0])
    network = convplan.create_network(graph)
    assert convplan.write_c(network, tmp_path, "arm", target="neon")[1].read_bytes()[18] == 183  # ELF's AArch64
    with pytest.raises(convplan.UnsupportedError, match="for the CPU"):
        convplan.write_c(network, tmp_path, target="sm_90")
    with pytest.raises(convplan.DescriptorError, match="pass a Layer, a Network or a Stream"):
        convplan.write_c(graph, tmp_path)
    network.close()
    with pytest.raises(convplan.BindError, match="closed"):
        convplan.write_c(network, tmp_path)


def test_c_goes_on_training_from_the_present_state(tmp_path):
    graph = convplan.Graph()
    x, w = graph.input("x", (4, 3)), graph.state("w", np.ones((2, 3)))
    y = graph.add(convplan.ConvDescriptor(x.shape, w.shape), input=x, filter=w) + graph.state("frozen", [1, 2])
    convplan.training.adam(y.apply("square").mean(), [w], 0.1)
    network, data = convplan.create_network(graph), normal(4, 3)
    network.bind(x=data)
    for steps_before in (0, 2):
        folder = tmp_path / str(steps_before)
        convplan.write_c(network, folder)
        library = Library(folder, ("fwd", "start"))
        _, handle = library.open()
        arrays = {name: np.full_like(network.bound(name).data, np.nan).ravel() for name in library.tensors("outputs")}
        library.run(handle, arrays, pass_name="start")
        for _ in range(2):
            library.run(handle, arrays | {"x": data})
            network.execute("fwd")
        library.c.net_close(handle)
        np.testing.assert_equal(arrays, {name: network.bound(name).numpy().ravel() for name in arrays})
        assert arrays.keys() == {"w", "frozen", "adam.runs", "w.mean", "w.square"}
