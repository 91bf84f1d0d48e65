"""Contexts, and the order between streams: convplan's work beside CuPy's and PyTorch's."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oneshot_calls import empty_caches  # noqa: F401

import convplan
from convplan import BindError, ConvDescriptor, Graph, Layout, PoolDescriptor

VALUES = np.arange(1, 25, dtype="f").reshape(1, 4, 6)  # one shape for all tests, so that they share their kernels
PADDED = Layout("NCW", halo=1)
SIDE_STREAM = 77


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def on_card(number, values):
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(number):
        return cupy.asarray(values)


def with_halo(values):
    return np.pad(values, [(0, 0), (0, 0), (1, 1)])


@pytest.fixture
def cupy_in_pytorchs_stream(machine, monkeypatch):
    """As inside `with torch.cuda.stream(...)`, which CuPy knows nothing of."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda card: SIDE_STREAM, raising=False)
    return sys.modules["cupy"]


def test_cupys_kernels_still_run_after_a_call_on_a_new_thread(cupy):
    x, w = cupy.asarray(VALUES), cupy.asarray(np.ones((1, 4, 1), "f"))

    def work():
        y = convplan.conv(x[..., ::-1], w)  # CuPy copies that view, so it binds the context inside the call
        y -= 1
        return y.get()

    np.testing.assert_array_equal(on_a_new_thread(work), VALUES.sum(1, keepdims=True)[..., ::-1] - 1)


def test_a_new_thread_keeps_its_current_card(machine):
    x, w, bias = (on_card(1, np.ones(shape, dtype)) for shape, dtype in [((1, 1, 1), "i1")] * 2 + [(1, "i8")])
    own = on_card(0, VALUES)

    def work():
        convplan.conv(x, w, bias)  # CuPy fetches the bias, and for that chooses card 1
        assert machine.device == 0
        own.__isub__(1)
        return own.get()

    np.testing.assert_array_equal(on_a_new_thread(work), VALUES - 1)


def test_allocating_keeps_the_stream_that_the_caller_uses(cupy):
    def work():
        stream = cupy.cuda.Stream().use()
        convplan.convert(cupy.asarray(VALUES), "NCW")
        return cupy.cuda.get_current_stream().ptr == stream.ptr

    assert on_a_new_thread(work)


def test_data_is_assigned_on_the_tensors_card(machine):
    whole = convplan.convert(on_card(1, VALUES), PADDED)
    whole.data = on_card(1, with_halo(VALUES) + 1)
    whole.channels(0, 2).data = on_card(1, with_halo(VALUES)[:, :2] - 1)
    with machine.on_device(1):
        np.testing.assert_array_equal(whole.data.get(), with_halo(VALUES + np.float32([-1, -1, 1, 1])[:, None]))


def test_arithmetic_on_data_leaves_the_halo_zero(cupy):
    tensor = convplan.convert(cupy.asarray(VALUES), PADDED)
    tensor.data -= 1
    tensor.channels(0, 2).data -= 1
    np.testing.assert_array_equal(tensor.data.get(), with_halo(VALUES - np.float32([2, 2, 1, 1])[:, None]))


def test_arithmetic_on_data_takes_its_turn_in_pytorchs_stream(cupy_in_pytorchs_stream):
    tensor = convplan.convert(cupy_in_pytorchs_stream.asarray(VALUES), PADDED)
    tensor.data -= 1
    np.testing.assert_array_equal(tensor.numpy(), VALUES - 1)
    tensor.channels(0, 2).data -= 1
    np.testing.assert_array_equal(tensor.data.get(), with_halo(VALUES - np.float32([2, 2, 1, 1])[:, None]))


def test_a_conversion_takes_its_turn_among_cupys_work_on_the_same_arrays(cupy_in_pytorchs_stream):
    cupy = cupy_in_pytorchs_stream
    of_a_temporary = convplan.convert(cupy.asarray(VALUES), "NCW")  # CuPy's pool hands its memory out again
    np.testing.assert_array_equal(of_a_temporary.numpy(), VALUES)
    out = cupy.asarray(0 * VALUES)
    wrapped = convplan.convert(of_a_temporary, "NCW", out=out)
    np.testing.assert_array_equal(out.get(), VALUES)
    out -= 1
    np.testing.assert_array_equal(wrapped.numpy(), VALUES - 1)


def test_a_layer_follows_the_work_that_fills_its_bound_arrays(cupy_in_pytorchs_stream):
    desc = ConvDescriptor(VALUES.shape, (1, 4, 1), input_layout="NCW")
    layer = convplan.create_layer(desc, passes="fwd", device="cuda")
    layer.bind(filter=layer.tensor("filter", np.ones((1, 4, 1))), output=layer.tensor("output"))
    layer.bind(input=cupy_in_pytorchs_stream.asarray(VALUES))
    layer.execute("fwd")
    np.testing.assert_array_equal(layer.bound("output").numpy(), VALUES.sum(1, keepdims=True))


def test_the_default_stream_of_a_thread_gives_way_to_pytorchs(cupy_in_pytorchs_stream, machine):
    with cupy_in_pytorchs_stream.cuda.Stream.ptds as default:
        source = cupy_in_pytorchs_stream.asarray(VALUES)
        convplan.convert(source, "NCW")
    assert ("launch", 0, SIDE_STREAM) in machine.log and ("launch", 0, default.ptr) not in machine.log


def test_another_librarys_stream_is_followed_and_never_waited_for(cupy):
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        array = cupy.asarray(VALUES)
        foreign = SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
    out = convplan.convert(foreign, "NCW")
    np.testing.assert_array_equal(out.numpy(), VALUES)
    with theirs:
        array -= 1
        theirs.begin_capture()
        convplan.convert(foreign, out=out)
        graph = theirs.end_capture()
        graph.launch(theirs)
        np.testing.assert_array_equal(out.numpy(), VALUES - 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda tensor, layer: tensor.numpy(),
        lambda tensor, layer: tensor.copy_from(VALUES),
        lambda tensor, layer: tensor.copy_from(tensor),
        lambda tensor, layer: setattr(tensor, "data", tensor.data),
        lambda tensor, layer: setattr(tensor.channels(0, 2), "data", tensor.data[:, 2:]),
        lambda tensor, layer: layer.synchronize(),
    ],
    ids=["to the host", "from the host", "overlapping", "padded data", "a slice's data", "synchronize"],
)
def test_what_a_graph_cannot_hold_is_refused_and_the_capture_goes_on(cupy, call):
    layer = convplan.create_layer(
        ConvDescriptor(VALUES.shape, (1, 4, 1), input_layout="NCW"), passes="fwd", device="cuda"
    )
    with cupy.cuda.Stream(non_blocking=True) as stream:
        tensor, doubled = convplan.convert(cupy.asarray(VALUES), PADDED), cupy.asarray(2 * VALUES)
        stream.begin_capture()
        try:
            with pytest.raises(BindError, match="CUDA graph"):
                call(tensor, layer)
            tensor.copy_from(doubled)
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
        np.testing.assert_array_equal(tensor.numpy(), 2 * VALUES)


@pytest.mark.parametrize("waiter", ["convplan", "another library"])
def test_a_network_runs_while_another_thread_waits_for_the_card(machine, waiter):
    """CUDA forbids that wait during a capture, such as the one of a network's second run."""
    graph = Graph()
    y = graph.input("x", VALUES.shape)
    for _ in range(3):
        y = graph.add(PoolDescriptor(y.shape, 3, stride=1, padding=1, kind="max"), input=y)
    graph.output("y", y)
    network = convplan.create_network(graph, device="cuda")
    network.bind(x=network.tensor("x", VALUES), y=network.tensor("y"))
    network.execute("fwd")
    network.bound("x").copy_from(2 * VALUES)

    driver, errors = sys.modules["cupy"].cuda.driver, []

    def wait():
        try:
            network.synchronize() if waiter == "convplan" else machine.wait_for_card()
        except RuntimeError as error:
            errors.append(error)

    def launch_beside_the_wait(*arguments):
        driver.launchKernel = machine.launch
        thread.start()
        thread.join(0.1 if waiter == "convplan" else None)
        machine.launch(*arguments)

    thread, driver.launchKernel = threading.Thread(target=wait), launch_beside_the_wait
    network.execute("fwd")
    thread.join()
    assert len(errors) == (waiter != "convplan")
    np.testing.assert_array_equal(network.bound("y").numpy(), 2 * VALUES[..., [3, 4, 5, 5, 5, 5]])


def test_a_one_shot_call_says_that_cupy_has_no_8_bit_floats(cupy):
    with pytest.raises(BindError, match="CuPy has no arrays of float8_e5m2"):
        convplan.conv(cupy.asarray(VALUES), cupy.asarray(np.ones((1, 4, 1), "f")), output_dtype="float8_e5m2")
