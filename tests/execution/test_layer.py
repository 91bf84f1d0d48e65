"""The life of a handle: options, binding, scratch and constant filters."""

import gc
import weakref

import numpy as np
import pytest
import torch
from harness import small_integers
from reference import expected

import convplan
from convplan import BindError, ConvDescriptor, DescriptorError, UnsupportedError
from convplan.codegen.targets.cpu import host_targets

PLAIN = dict.fromkeys(("input_layout", "output_layout", "filter_layout"), "channels_first")
DESC = ConvDescriptor((2, 20, 8, 8), (20, 20, 3, 3), padding=1, **PLAIN)


@pytest.fixture
def data():
    return small_integers(DESC, "fwd")


@pytest.fixture
def layer(data):
    with convplan.create_layer(DESC, algorithm="direct") as layer:
        layer.bind(**data)
        yield layer


def assert_computes(layer, data):
    want = expected(layer.descriptor, "fwd", data)["output"]
    layer.execute("fwd")
    np.testing.assert_array_equal(data["output"], want)


def test_bind_does_not_copy(layer, data):
    data["input"] *= 2
    data["filter"] += 1
    assert_computes(layer, data)
    assert layer.bound("input") is data["input"] and layer.bound("grad_input") is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorch_channels_last_in_place(dtype):
    x, w = (
        torch.randint(-2, 3, s).to(dtype).contiguous(memory_format=torch.channels_last)
        for s in ((2, 5, 6, 7), (4, 5, 3, 3))
    )
    want = torch.nn.functional.conv2d(x.float(), w.float())
    y = torch.empty_like(want, dtype=dtype, memory_format=torch.channels_last)
    desc = ConvDescriptor(x.shape, w.shape, dtype=dtype, **dict.fromkeys(PLAIN, "channels_last"))
    layer = convplan.create_layer(desc, passes="fwd", algorithm="direct")
    layer.bind(input=x, filter=torch.nn.Parameter(w), output=y)
    layer.execute("fwd")
    assert torch.equal(y.float(), want)
    with pytest.raises(RuntimeError):
        y.resize_(10**6)


def test_dlpack(layer, data):
    class Foreign:
        def __dlpack__(self, **keywords):
            return data["input"].__dlpack__(**keywords)

    layer.bind(input=Foreign())
    assert_computes(layer, data)


def read_only(shape):
    return np.broadcast_to(np.zeros(shape, "f"), shape)


@pytest.mark.parametrize(
    "role, value, message",
    [
        ("input", np.zeros((2, 20, 8, 9), "f"), r"input has shape.*\(2, 20, 8, 8\)"),
        ("input", np.zeros(DESC.input_shape), "input has type float64.*layer.tensor"),
        ("input", np.zeros(DESC.input_shape, ">f4"), "input has type >f4"),
        ("input", np.zeros(DESC.input_shape, "f", order="F"), "input is an array with strides.*layer.wrap"),
        ("input", np.zeros(10241, "B")[1:].view("f").reshape(DESC.input_shape), "not aligned"),
        ("input", convplan.convert(np.zeros(DESC.input_shape, "f"), "NCHWc"), "NCHW16c.*layer.tensor"),
        ("input", [1.0], "input is a list"),
        ("input", None, "input is a NoneType"),
        ("input", torch.zeros(DESC.input_shape, device="meta"), "host memory"),
        ("grad_input", read_only(DESC.input_shape), "grad_input is read-only"),
        ("bias", np.zeros(20, "f"), "'bias' is not a role"),
        ("scratch", np.zeros(8, "B"), "scratch has 8 bytes"),
        ("scratch", bytes(1 << 22), "writable"),
        ("scratch", np.empty(1 << 20, object), "plain memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_bind_changes_nothing(layer, data, role, value, message):
    with pytest.raises(BindError, match=message):
        layer.bind(output=np.zeros(DESC.output_shape, "f"), **{role: value})
    assert_computes(layer, data)


def test_wrap():
    layer = convplan.create_layer(ConvDescriptor((1, 20, 4), (3, 20, 1), input_halo=1), passes="fwd")
    memory = np.zeros((1, 2, 6, 16), "f")
    assert np.shares_memory(layer.wrap("input", memory).data, memory)
    with pytest.raises(BindError, match=r"layer\.wrap"):
        layer.bind(input=memory)
    for wrong in (memory[:, :, 1:], memory.astype("d"), np.zeros((1, 2, 6, 32), "f")[..., ::2]):
        with pytest.raises(BindError, match="cannot wrap input"):
            layer.wrap("input", wrong)


def test_execute_refuses(layer, data):
    with pytest.raises(BindError, match="bwd needs grad_output, grad_input"):
        layer.execute("bwd")
    for name in ("forward", ["fwd"], None):
        with pytest.raises(BindError, match="fwd, bwd, upd, bwdupd"):
            layer.execute(name)
    layer.bind(output=data["input"])
    with pytest.raises(BindError, match="output, whose memory overlaps input"):
        layer.execute("fwd")
    gradient = layer.tensor("grad_output")
    layer.bind(grad_output=gradient, grad_input=data["input"], grad_filter=layer.tensor("grad_filter"))
    layer.execute("bwd")
    with pytest.raises(BindError, match="grad_input, whose memory overlaps input"):
        layer.execute("bwdupd")


def test_bound_memory_lives_until_released(layer):
    array = np.zeros(DESC.input_shape, "f")
    layer.bind(input=array)
    with pytest.raises(ValueError, match="resize"):
        array.resize(10**6, refcheck=False)
    alive = weakref.ref(array)
    del array
    layer.execute("fwd")
    assert alive() is not None
    layer.release("input")
    gc.collect()
    assert alive() is None
    with pytest.raises(BindError, match="needs input"):
        layer.execute("fwd")


def test_a_closed_layer_refuses(layer, data):
    layer.execute("fwd")
    layer.close()
    for call in (lambda: layer.execute("fwd"), lambda: layer.execute("fwd", thread=0), lambda: layer.bind(**data)):
        with pytest.raises(BindError, match="closed"):
            call()


def test_scratch_needs_no_alignment_and_can_be_released(layer, data):
    assert layer.scratch_size() == max(layer.scratch_size(name) for name in ("fwd", "bwdupd")) > 0
    memory = bytearray(b"\xff" * (layer.scratch_size() + 3))
    layer.bind(scratch=memoryview(memory)[3:])
    assert_computes(layer, data)
    assert memory[:3] == b"\xff" * 3 and set(memory) != {255}
    layer.release("scratch")
    assert_computes(layer, data)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_a_constant_filter_is_read_at_bind(data, algorithm):
    layer = convplan.create_layer(DESC, passes="fwd", constant_filter=True, algorithm=algorithm)
    layer.bind(**data)
    want = expected(DESC, "fwd", data)["output"]
    data["filter"] *= 2
    for factor in (1, 2):
        layer.execute("fwd")
        np.testing.assert_allclose(data["output"], factor * want, atol=1e-2)
        layer.bind(filter=data["filter"])


def test_generated_code_and_reasons_can_be_read(layer):
    assert "fmuladd" in layer.source("fwd") and "correlate" in layer.assembly("bwdupd")
    for words in ("registers", "work item", "partial filter gradients", "threads", "scratch", "not winograd_gather"):
        assert words in layer.explain(verbose=True)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"passes": ["forward"]}, DescriptorError, "passes.*fwd, bwd, upd"),
        ({"passes": []}, DescriptorError, "passes"),
        ({"threads": 0}, DescriptorError, "threads"),
        ({"isa": "sse9"}, DescriptorError, "isa.*generic"),
        ({"isa": "avx2" if "neon" in host_targets() else "neon"}, UnsupportedError, "isa.*generic"),
        ({"algorithm": "fft"}, DescriptorError, "direct, winograd"),
        ({"device": "cuda:99"}, UnsupportedError, "GPU"),
        ({"device": "tpu"}, DescriptorError, "device"),
        ({"plan": "fast"}, DescriptorError, "heuristic"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        convplan.create_layer(DESC, **options)


def test_a_fused_layer_has_only_a_forward_pass():
    desc = ConvDescriptor((1, 2, 3), (2, 2, 1), post_ops=["relu"])
    assert convplan.create_layer(desc).passes == ("fwd",)
    with pytest.raises(DescriptorError, match="forward pass only"):
        convplan.create_layer(desc, passes="bwd")


def test_scratch_for_one_pass_serves_only_that_pass():
    layer = convplan.create_layer(ConvDescriptor.parse("mb1ic32ih8oc32kh1"), passes=("fwd", "bwd"))
    layer.bind(**{role: layer.tensor(role) for role in ("input", "filter", "output", "grad_output", "grad_input")})
    layer.bind(scratch=bytearray(layer.scratch_size("fwd")))
    layer.execute("fwd")
    with pytest.raises(BindError, match=f"bwd needs {layer.scratch_size('bwd')}"):
        layer.execute("bwd")


def test_a_gradient_that_is_nearly_all_padding_is_refused():
    desc = ConvDescriptor((1, 2, 3, 3), (2, 2, 3, 3), dilation=10**5, padding="same", padding_mode="replicate")
    with pytest.raises(UnsupportedError, match="passes="):
        convplan.create_layer(desc)
    assert convplan.create_layer(desc, passes=("fwd", "upd")).scratch_size() < 1 << 20
