"""The handle on a GPU: memory, streams, devices and bad input."""

import dataclasses
import mmap
import pickle
import subprocess
import sys
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulated_cupy
import numpy as np
import pytest
from emulated_machine import Machine
from gpu_harness import check_exact, tiled
from harness import small_integers
from reference import expected

import convplan
from convplan import BindError, ConvDescriptor, DescriptorError, UnsupportedError
from convplan.codegen.cuda import gpu, nvrtc

DESC = ConvDescriptor((2, 16, 6, 6), (16, 16, 3, 3), padding=1, dtype="float16")


def bound_layer(desc=DESC, device="cuda"):
    layer, data = convplan.create_layer(desc, passes="fwd", device=device), small_integers(desc, "fwd")
    layer.bind(**{role: layer.tensor(role, values) for role, values in data.items()})
    return layer, expected(desc, "fwd", data)["output"]


def test_cuda_binds_channels_last_arrays_in_place(cupy):
    layer, data = convplan.create_layer(DESC, passes="fwd", device="cuda"), small_integers(DESC, "fwd")
    arrays = {role: cupy.asarray(np.ascontiguousarray(values.transpose(0, 2, 3, 1))) for role, values in data.items()}
    layer.bind(**{role: array.transpose(0, 3, 1, 2) for role, array in arrays.items()})
    layer.execute("fwd")
    np.testing.assert_array_equal(arrays["output"].get().transpose(0, 3, 1, 2), expected(DESC, "fwd", data)["output"])


def test_cuda_execute_only_launches_on_the_chosen_stream_and_device(machine):
    layer, want = bound_layer(device="cuda:1")
    with machine.on_device(1):
        streams = [sys.modules["cupy"].cuda.Stream() for _ in range(2)]
    layer.bind(scratch=convplan.convert(layer.tensor("output"), "NCHW512c"))
    layer.release("scratch")
    machine.log.clear()
    layer.execute("fwd")
    with machine.on_device(1), streams[0], machine.on_device(0):
        layer.execute("fwd")
        layer.execute("fwd", stream=streams[1])
    assert list(dict.fromkeys(machine.log)) == [("launch", 1, stream) for stream in (0, streams[0].ptr, streams[1].ptr)]
    assert layer.device == "cuda:1" and machine.device == 0
    np.testing.assert_array_equal(layer.bound("output").numpy(), want)


def test_cuda_follows_pytorchs_stream_and_binds_its_tensors(machine, monkeypatch):
    """PyTorch has no CUDA tensors without a card, so CPU tensors over emulated memory pose as them."""
    import torch

    class Posing(torch.Tensor):
        is_cuda, device = True, torch.device("cuda:0")

    layer, data = convplan.create_layer(DESC, passes="fwd", device="cuda"), small_integers(DESC, "fwd")
    tensors = {role: torch.from_numpy(v).contiguous(memory_format=torch.channels_last) for role, v in data.items()}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda number: 77, raising=False)
    layer.bind(**{role: tensor.as_subclass(Posing) for role, tensor in tensors.items()})
    layer.execute("fwd")
    assert machine.log[-1] == ("launch", 0, 77)
    layer.tensor("input")
    assert machine.log[-2:] == [("alloc", 0, 77), ("set", 0, 77)]
    layer.synchronize()
    np.testing.assert_array_equal(tensors["output"].numpy(), expected(DESC, "fwd", data)["output"])
    for size in (0, 16):
        shrunk = tensors["input"].clone().as_subclass(Posing)
        shrunk.untyped_storage().resize_(size)
        with pytest.raises(BindError, match="storage does not hold"):
            layer.bind(input=shrunk)


def test_cuda_scratch_outlives_its_work_and_release_allocates_none(machine):
    layer, _ = bound_layer(dataclasses.replace(DESC, stats=("max",)))
    memory = {role: layer.bound(role) for role in ("input", "filter", "output", "max_stats")}
    shared = sys.modules["cupy"].empty(layer.scratch_size(), "uint8")
    layer.bind(scratch=shared)
    machine.log.clear()
    layer.release()
    assert not machine.log
    layer.bind(**memory)
    own = weakref.ref(layer._memory.own_scratch.given)
    machine.log.clear()
    for _ in range(2):
        layer.execute("fwd")
        layer.bind(scratch=shared)
        assert own()
        layer.release("scratch")
    assert {call for call, *_ in machine.log} == {"launch"}
    layer.close()
    assert not own()


def test_cuda_code_is_loaded_once(machine):
    for _ in range(2):
        convplan.create_layer(DESC, passes="fwd", device="cuda").close()
    assert machine.log.count(("load", 0, None)) == 1


def test_cuda_threads_open_one_and_the_same_card(machine):
    sys.modules["cupy"].cuda.runtime.setDevice = lambda number: time.sleep(0.05)  # making a context takes a while
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(gpu.open_gpu, [0, 0])
    assert first is second


def test_cuda_work_on_one_card_leaves_no_context_on_another(machine):
    layer, want = bound_layer(device="cuda:1")
    layer.execute("fwd")
    np.testing.assert_array_equal(layer.bound("output").numpy(), want)
    ones = convplan.convert(layer.bound("input"), "NCHW").data
    convplan.conv(ones, ones)
    assert machine.contexts == {1} and not machine.thread.context


def test_cuda_empty_arrays_belong_to_their_card(machine):
    with machine.on_device(1):
        empty = sys.modules["cupy"].empty((0, 3), "float32")
    assert convplan.convert(empty, "channels_first").device == "cuda:1"


def test_cuda_graph_captures_a_pass(cupy):
    layer, want = bound_layer()
    layer.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        layer.execute("fwd")
        graph = stream.end_capture()
        assert np.isnan(layer.bound("output").numpy()).all()
        graph.launch(stream)
        np.testing.assert_array_equal(layer.bound("output").numpy(), want)


def test_cuda_refuses_memory_of_another_device(machine):
    (first, _), (second, want), host = bound_layer(), bound_layer(device="cuda:1"), convplan.create_layer(DESC)
    for layer, other, words in [(first, host, "on the host"), (host, first, "on cuda:0"), (first, second, "on cuda:1")]:
        for role in ("input", "scratch"):
            with pytest.raises(BindError, match=f"{role} is in memory {words}"):
                layer.bind(**{role: other.tensor("input")})
    with pytest.raises(BindError, match="on the host"):
        first.bind(input=np.zeros(DESC.input_shape, "float16"))
    with pytest.raises(BindError, match="not on a GPU"):
        first.bind(input=types.SimpleNamespace(__cuda_array_interface__=want.__array_interface__))
    second.bind(input=second.bound("output"))
    with pytest.raises(BindError, match="overlaps"):
        second.execute("fwd")
    with pytest.raises(BindError, match="CuPy or PyTorch stream"):
        first.execute("fwd", stream=12345)
    with pytest.raises(BindError, match="stream is on cuda:0"):
        second.execute("fwd", stream=sys.modules["cupy"].cuda.Stream())
    with pytest.raises(BindError, match="on the CPU"):
        host.execute("fwd", stream=machine.stream)


def test_cuda_tensors_move_between_devices(machine):
    desc = ConvDescriptor((2, 5, 6), (4, 5, 1), dtype="float8_e5m2")
    first, second = (convplan.create_layer(desc, passes="fwd", device=name) for name in ("cuda:0", "cuda:1"))
    values = small_integers(desc, "fwd")["input"]
    moved = pickle.loads(pickle.dumps(second.tensor("input", first.tensor("input", values))))
    assert moved.device == "cuda:1" and moved.data.dtype == np.uint8
    assert second.wrap("input", moved.data).numpy().tobytes() == values.tobytes()


def test_cuda_copy_from_its_own_memory(cupy):
    values = np.arange(4000, dtype="f")
    tensor = convplan.convert(cupy.asarray(values), "channels_first")
    tensor.copy_from(tensor.data[::-1])
    np.testing.assert_array_equal(tensor.numpy(), values[::-1])


def test_cuda_says_what_the_machine_lacks(machine, monkeypatch):
    def refusal(device="cuda"):
        with pytest.raises(UnsupportedError) as caught:
            convplan.create_layer(DESC, device=device)
        return str(caught.value)

    def no_driver(*arguments):
        raise RuntimeError("cudaErrorInsufficientDriver")

    assert "sees 2 GPUs" in refusal("cuda:2")
    sys.modules["cupy"].cuda.driver.moduleLoadData = no_driver
    assert "the driver refuses code" in refusal()
    machine.card["major"] = 7
    assert "Ampere" in refusal("cuda:1")
    runtime = sys.modules["cupy"].cuda.runtime
    runtime.getDevice = runtime.getDeviceCount = no_driver
    assert "install an NVIDIA driver" in refusal("cuda:1")
    assert "install an NVIDIA driver" in refusal()
    del sys.modules["cupy"].cuda.Stream.from_external
    assert "CuPy 14" in refusal()
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "pip install 'convplan[cuda13]'" in refusal()


@pytest.mark.parametrize("options", [{"device": "gpu"}, {"device": "cuda:-1"}, {"device": "cuda", "isa": "avx2"}])
def test_cuda_refuses_bad_options(machine, options):
    with pytest.raises(DescriptorError):
        convplan.create_layer(DESC, **options)


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"tile_rows": 48}, "tile_rows is 48"),
        ({"atom": "mma tf32"}, "atom is"),
        ({"tile_rows": 16, "warp_rows": 2}, "fewer warps"),
        ({"tile_rows": 256, "tile_columns": 256, "warp_rows": 2, "warp_columns": 2}, "registers"),
        ({"tile_rows": 256, "tile_depth": 128, "stages": 6}, "shared memory"),
        ({"split": 10**6}, "split is"),
    ],
)
def test_cuda_refuses_invalid_plans(machine, knobs, reason):
    plan = convplan.create_layer(DESC, passes="fwd", device="cuda").plan.replace("fwd", **knobs)
    with pytest.raises(DescriptorError, match=reason):
        convplan.create_layer(DESC, passes="fwd", device="cuda", plan=plan)


def test_cuda_is_not_imported_with_convplan():
    code = "import sys, convplan; convplan.create_layer; assert 'cupy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_cuda_stand_in_has_only_what_cupy_has(compiler):
    import cupy

    def compare(ours, theirs):
        for name, value in vars(ours).items():
            if isinstance(value, types.SimpleNamespace):
                compare(value, getattr(theirs, name))
            elif not name.startswith("_") and name != "nvrtc":
                assert getattr(theirs, name) == value if isinstance(value, int) else callable(getattr(theirs, name))

    compare(emulated_cupy.module(Machine(compiler)), cupy)


@pytest.mark.parametrize("groups", [1, 8], ids=["wide", "depthwise"])
def test_cuda_offsets_past_32_bits(cupy, request, groups):
    """A dilation skips most of a 5 GB image, of which the emulation maps only what is touched."""
    step, rows = 160_000_001, 5
    desc = ConvDescriptor(
        (1, 8, (rows - 1) * step + 2), (8, 8 // groups, rows), dilation=step, groups=groups, dtype="int8"
    )
    small = ConvDescriptor((1, 8, 2 * rows), desc.filter_shape, dilation=2, groups=groups, dtype="int8")
    layer, data = convplan.create_layer(desc, passes="fwd", device="cuda"), small_integers(small, "fwd")
    shape = layer.layout("input").physical_shape(desc.input_shape)
    if "machine" in request.fixturenames:
        sparse = np.frombuffer(mmap.mmap(-1, int(np.prod(shape)), mmap.MAP_PRIVATE), np.uint8)
        image = cupy.ndarray(shape, "int8", request.getfixturevalue("machine").adopt(sparse))
    else:
        image = cupy.ndarray(shape, "int8")
    for row in range(rows):
        window = convplan.Tensor(image[:, row * step : row * step + 2], layer.layout("input"), (1, 8, 2))
        window.copy_from(data["input"][..., 2 * row : 2 * row + 2])
    layer.bind(
        input=layer.wrap("input", image), filter=layer.tensor("filter", data["filter"]), output=layer.tensor("output")
    )
    layer.execute("fwd")
    np.testing.assert_array_equal(layer.bound("output").numpy(), expected(small, "fwd", data)["output"])


def test_cuda_grid_past_65535_blocks(cupy):
    desc = ConvDescriptor((1, 66000, 1), (66000, 1, 1), groups=66000)
    plan = tiled("fwd", "fma", (32, 16, 4))
    layer, values = convplan.create_layer(desc, passes="fwd", device="cuda", plan=plan), np.arange(66000.0) % 1000
    given = {"input": values.reshape(1, -1, 1), "filter": values.reshape(-1, 1, 1), "output": None}
    layer.bind(**{role: layer.tensor(role, each) for role, each in given.items()})
    layer.execute("fwd")
    np.testing.assert_array_equal(layer.bound("output").numpy().ravel(), values**2)


@pytest.mark.parametrize(
    ("atom", "right", "wrong"),
    [
        ("mma", "barrier();  // the next step's", "//"),
        ("mma", "barrier_of<THREADS>();  // every result", "//"),
        ("mma", "<AHEAD - 1>();\n                    barrier", "<AHEAD>(); barrier"),
        ("mma", "barrier_of<THREADS>();  // every result", "if (thread_index() < 32) barrier(); //"),
        ("wgmma", "share_with_products();", ";"),
        ("wgmma", "await_signal(Slots::free(slot), lap_before);", ";"),
        ("wgmma", "arrive_after_copies(Slots::full", "arrive(Slots::full"),
        ("wgmma", "await_products<1>", "await_products<2>"),
        ("wgmma", "await_products<0>();", ";"),
    ],
)
def test_cuda_emulation_catches_missing_synchronisation(machine, compiler, monkeypatch, atom, right, wrong):
    desc = ConvDescriptor((1, 32, 64), (64, 32, 13), padding=6, dtype="float16")
    plan = tiled("fwd", "mma float16", (64, 64, 32), warp_rows=2, warp_columns=2, stages=3)
    if atom == "wgmma":
        plan = tiled("fwd", "wgmma float16", (64, 64, 64), stages=4)
    check_exact(desc, "fwd", plan=plan)
    header = (compiler.folder / "gemm.cuh").read_text()
    assert header.count(right) == 1
    broken = header.replace(right, wrong).replace("#pragma once", "")
    monkeypatch.setattr(
        nvrtc, "cubin", lambda source, *_: compiler.build(source.replace('#include "gemm.cuh"', broken))
    )
    with pytest.raises((AssertionError, RuntimeError), match=r"output after fwd|wait for ever|wgmma"):
        check_exact(desc, "fwd", plan=plan)


def test_a_released_gpu_tensor_unpickles(cupy):
    tensor = pickle.loads((Path(__file__).parents[1] / "released/pickles-v1/gpu-tensor.pickle").read_bytes())
    assert (tensor.device, tensor.layout) == ("cuda:0", convplan.Layout("NHWC"))
    np.testing.assert_array_equal(tensor.numpy(), np.arange(120).reshape(2, 5, 3, 4))


def test_cuda_checks_a_zero_point_when_it_is_bound_and_never_waits_in_execute(machine):
    layer = convplan.create_layer(
        convplan.ConvDescriptor((1, 1, 1), (1, 1, 1), dtype="uint8", zero_points="input"), device="cuda"
    )
    layer.bind(**{role: layer.tensor(role) for role in layer.roles})
    with pytest.raises(convplan.BindError, match="input_zero_point holds 256"):
        layer.bind(input_zero_point=layer.tensor("input_zero_point", [256]))
    machine.log.clear()
    layer.execute("fwd")
    assert [call for call, *_ in machine.log] == ["launch"]
