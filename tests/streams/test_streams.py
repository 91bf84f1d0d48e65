"""Streams of graphs. The reference is the same graph as a network, on the whole signal."""

import concurrent.futures
import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from awkward import KINDS, awkward
from effort import either
from graphs import arrays_for, conv
from random_streams import RandomGraph, random_cuts, streamed

import convplan
from convplan import (
    AttentionDescriptor,
    BindError,
    ConvDescriptor,
    DescriptorError,
    Graph,
    NormDescriptor,
    PoolDescriptor,
    ResizeDescriptor,
    Size,
    UnsupportedError,
    create_network,
    create_stream,
)

TIME = Size("time", 40, 5000)


def whole_run(network, feeds, **sizes):
    network.resize(**sizes)
    results = {role: network.tensor(role) for role in network.roles if role not in feeds}
    network.bind(**feeds, **results)
    network.execute("fwd")
    return {role: each.numpy() for role, each in results.items()}


def graph_of(build, shape=(1, 4, TIME), dtype="float32"):
    graph = Graph()
    graph.output("y", build(graph, graph.input("x", shape, dtype)))
    return graph


def dilated(graph, x):
    return conv(graph, x, 4, 3, dilation=8, padding="causal")[0] + x


@pytest.mark.counts_as("random streams")
@pytest.mark.parametrize("seed", range(either(5, 400)))
def test_a_random_graph_in_random_chunks_equals_its_whole_run(seed):
    drawn = RandomGraph(seed, layers=either(4, 2 + seed % 9))
    stream = create_stream(drawn.graph, "time", threads=[1, 2, 5][seed % 3], chunk=[None, None, 300, 1][seed % 4])
    network = create_network(drawn.graph, algorithm="direct")
    for kind in (*[None] * 4, *KINDS):
        ordinary = drawn.signal()
        x, time = awkward(ordinary, kind, drawn.rng) if kind else ordinary, ordinary.shape[2]
        found = streamed(stream, {"x": x}, random_cuts(drawn.rng, time))
        usual, whole, marked = (
            whole_run(network, {"x": each}, time=time) for each in (ordinary, x, np.where(abs(x) > 99, np.nan, x))
        )
        for name, wanted in whole.items():
            np.testing.assert_array_equal(np.isnan(found[name]), np.isnan(wanted), strict=True)
            spared = ~np.isnan(marked[name])  # by outliers, and by NaN
            np.testing.assert_allclose(found[name][spared], wanted[spared], atol=2e-4 * abs(usual[name]).max())
            assert found[name].dtype == wanted.dtype


def chomped(graph, x):
    return graph.pad(conv(graph, x, 4, 3, padding=2)[0], [(0, -2)])


def upsampled(graph, x):
    return graph.add(ConvDescriptor(x.shape, (4, 4, 8), stride=4, padding=2, transposed=True), input=x, filter=1)


@pytest.mark.parametrize(
    ("build", "counts"),
    [
        (chomped, [1, 2, 3, 4, 5, 6]),
        (lambda g, x: conv(g, x, 4, 5)[0] + x, [0, 0, 1, 2, 3, 4]),
        (lambda g, x: conv(g, x, 4, 3, padding="causal", padding_mode="reflect")[0], [0, 0, 3, 4, 5, 6]),
        (lambda g, x: g.add(PoolDescriptor(x.shape, 3, stride=2, padding=1), input=x), [0, 1, 1, 2, 2, 3]),
        (upsampled, [2, 6, 10, 14, 18, 22]),
    ],
)
def test_a_result_comes_as_soon_as_it_is_decided(build, counts):
    stream = create_stream(graph_of(build), "time")
    lengths = [stream.push({"x": np.ones((1, 4, 1), "float32")})["y"].shape[2] for _ in counts]
    assert np.cumsum(lengths).tolist() == counts


def test_inputs_of_other_rates_and_axes_and_without_time():
    graph, batch = Graph(), Size("batch", 1, 4, typical=1)
    frames, samples = graph.input("frames", (batch, TIME, 3)), graph.input("samples", (batch, 2, 5, 2 * TIME))
    x = conv(graph, graph.permute(frames, (0, 2, 1)), 2, 3)[0] * graph.input("speaker", (batch, 2, 1))
    picture = conv(graph, samples, 2, 3, stride=(5, 2))[0]
    graph.output("y", graph.permute(x + graph.reshape(picture, x.shape), (0, 2, 1)))
    stream, network = create_stream(graph, "time"), create_network(graph)
    for images in (1, 3):
        feeds = arrays_for(frames=(images, 50, 3), samples=(images, 2, 5, 100), speaker=(images, 2, 1))
        parts = []
        for start in range(0, 50, 7):
            chunks = {
                "frames": feeds["frames"][:, start : start + 7],
                "samples": feeds["samples"][..., 2 * start :][..., :14],
            }
            speaker = feeds["speaker"].copy()
            parts.append(stream.push(chunks | ({} if start else {"speaker": speaker}))["y"])
            speaker[...] = 0  # the stream has its own copy
        found = np.concatenate([*parts, stream.finish()["y"]], 1)
        np.testing.assert_array_equal(found, whole_run(network, feeds, time=50, batch=images)["y"], strict=True)


def test_rows_that_merge_the_batch_with_time():
    def mixed(graph, x):
        def linear(x):
            rows = graph.reshape(x, (3 * TIME, 4))
            return graph.add(ConvDescriptor(rows.shape, (4, 4)), input=rows, filter=arrays_for(w=(4, 4))["w"])

        early = linear(x)
        late = conv(graph, graph.permute(graph.reshape(early, x.shape), (0, 2, 1)), 4, 5)[0]
        return graph.reshape(early + graph.reshape(graph.permute(late, (0, 2, 1)), early.shape), x.shape)

    graph, feeds = graph_of(mixed, (3, TIME, 4)), arrays_for(x=(3, 50, 4))
    found = streamed(create_stream(graph, "time"), feeds, [1, 2, 3, 4, 30], {"x": 1, "y": 1})
    np.testing.assert_equal(found, whole_run(create_network(graph), feeds, time=50))
    with pytest.raises(UnsupportedError, match="no axis of time alone"):
        create_stream(graph_of(lambda g, x: g.reshape(x, (4 * TIME,))), "time")


def test_bytes_are_padded_with_their_zero_point():
    def quantised(graph, x):
        x = graph.add(PoolDescriptor(x.shape, 3, stride=1, padding=1, dtype="int8"), input=x)
        desc = ConvDescriptor(x.shape, (4, 4, 3), padding=2, dtype="int8", zero_points=["input"])
        return graph.add(desc, input=x, filter=arrays_for(w=desc.filter_shape)["w"], input_zero_point=7)

    graph, x = graph_of(quantised, dtype="int8"), (arrays_for(x=(1, 4, 60))["x"] - 9).astype("int8")
    wanted = whole_run(create_network(graph), {"x": x}, time=60)
    np.testing.assert_equal(streamed(create_stream(graph, "time"), {"x": x}, [1, 2, 30]), wanted)


def test_a_signal_may_be_far_longer_than_its_size_and_takes_no_more_memory(monkeypatch):
    stream, chunk = create_stream(graph_of(dilated), "time"), {"x": arrays_for(x=(1, 4, 5))["x"]}
    steady = [stream.push(chunk)["y"] for _ in range(9)][-1]
    tracemalloc.start()
    assert all((stream.push(chunk)["y"] == steady).all() for _ in range(2000))
    assert tracemalloc.get_traced_memory()[1] < 20_000
    tracemalloc.stop()
    years = 24 * 5 * 2**40  # a multiple of the ring's period
    stream._time, stream._counts = stream._time + years, [stream._counts[0] + years]
    assert (stream.push(chunk)["y"] == steady).all()
    monkeypatch.setattr("convplan.streams.stream.LONGEST_CHUNK", 7)
    assert (stream.push({"x": np.tile(chunk["x"], 4)})["y"] == np.tile(steady, 4)).all()


def test_streams_share_their_network_and_run_side_by_side():
    graph, signals = graph_of(dilated), arrays_for(x=(4, 1, 4, 300))["x"]
    streams = [create_stream(graph, "time"), create_stream(graph_of(dilated), "time")]
    streams += [streams[0].copy(), copy.deepcopy(streams[1])]
    assert len({id(each._code) for each in streams}) == 1
    assert streams[0].state_size <= 3 * 16 * 4 * 4 + 64

    def run(stream, x):
        return np.concatenate([stream.push({"x": part})["y"] for part in np.split(x, 100, 2)], 2)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        found = list(threads.map(run, streams, signals))
    assert all((each == run(streams[0].reset() or streams[0], x)).all() for each, x in zip(found, signals, strict=True))
    twin, more = streams[1].copy(), {"x": signals[0]}
    np.testing.assert_equal(twin.push(more), streams[1].push(more))


def test_a_saved_stream_opens_without_compiling(tmp_path, monkeypatch):
    stream, feeds = create_stream(graph_of(dilated), "time", threads=1), arrays_for(x=(1, 4, 50))
    stream.save(tmp_path / "stream.cvp")
    wanted = streamed(stream, feeds, [9])
    with pytest.warns(UserWarning, match="compiled again"):
        np.testing.assert_equal(streamed(convplan.load(tmp_path / "stream.cvp", threads=2), feeds, [3]), wanted)
    monkeypatch.setattr("convplan.streams.compiled.image_for_cpu", None)
    np.testing.assert_equal(streamed(convplan.load(tmp_path / "stream.cvp"), feeds, [20]), wanted)
    with pytest.raises(UnsupportedError, match="save it"):
        pickle.dumps(stream)


def test_signals_that_the_whole_run_would_refuse():
    def ones(length):
        return {"x": np.ones((1, 4, length), "float32")}

    stream = create_stream(graph_of(lambda g, x: conv(g, x, 4, 9, padding=0)[0]), "time")
    assert stream.finish()["y"].shape == stream.push(ones(8))["y"].shape == (1, 4, 0)
    assert stream.push(ones(1))["y"].shape[2] + stream.finish()["y"].shape[2] == 1
    with pytest.raises(UnsupportedError, match="widen that Size"):
        create_stream(graph_of(lambda g, x: conv(g, x, 4, stride=9)[0], (1, 4, Size("time", 1, 5))), "time")
    stream = create_stream(graph_of(lambda g, x: g.pad(x, 5, mode="reflect")), "time")
    stream.push(ones(5))
    with pytest.raises(BindError, match="time=5, which is too short"):
        stream.finish()
    assert stream.push(ones(1))["y"].shape[2] + stream.finish()["y"].shape[2] == 16
    stream = create_stream(graph_of(dilated, (1, 4, Size("time", 4, 400, multiple_of=4))), "time")
    stream.push(ones(5))
    with pytest.raises(BindError, match="multiples of 4; push 3 more"):
        stream.finish()


def test_a_bad_chunk_changes_nothing_and_an_interruption_is_remembered(monkeypatch):
    stream, x = create_stream(graph_of(dilated), "time"), arrays_for(x=(1, 4, 30))["x"]
    wanted = streamed(stream, {"x": x}, [])["y"]
    stream.push({"x": x[..., :10]})
    for bad, words in [
        (x, "pass a dict"),
        ({}, "are missing"),
        ({"x": x, "z": x}, "no input 'z'"),
        ({"x": x.astype(float)}, "use astype"),
        ({"x": x[0]}, "has shape"),
        ({"x": x[:, :3]}, r"needs \(1, 4, 30\)"),
        ({"x": "text"}, "x"),
    ]:
        with pytest.raises(BindError, match=words):
            stream.push(bad)
    assert (stream.push({"x": x[..., 10:]})["y"] == wanted[..., 10:]).all()

    def interrupted(given):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stream._code.program, "run", interrupted)
        stream.push({"x": x})
    with pytest.raises(BindError, match="interrupted"):
        stream.push({"x": x})
    stream.reset()
    assert (stream.push({"x": x})["y"] == wanted).all()


def named(desc, **operands):
    return lambda graph, x: graph.add(
        desc, input=x, name="culprit", **{role: x if y is None else y for role, y in operands.items()}
    )


SHAPE = (1, 4, TIME)


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: x * named(PoolDescriptor(SHAPE, TIME, kind="average"))(g, x),
        named(NormDescriptor(SHAPE, kind="instance"), scale=1, bias=0),
        named(AttentionDescriptor(SHAPE), key=None, value=None),
        named(ResizeDescriptor(SHAPE, 2 * TIME, kind="linear", align_corners=True)),
        named(ResizeDescriptor(SHAPE, TIME // 3)),
        named(ConvDescriptor(SHAPE, (4, 4, 3), padding=1, padding_mode="circular"), filter=1),
        named(ConvDescriptor(SHAPE, (4, 4, 4), stride=3, padding="same"), filter=1),
        lambda g, x: g.pad(x, [(0, 20 - TIME)], name="culprit"),
        lambda g, x: g.pad(x, [(0, TIME)], name="culprit"),
    ],
)
def test_a_layer_that_needs_the_whole_signal_is_named(build):
    with pytest.raises(UnsupportedError, match=r"the layer culprit .* whole signal"):
        create_stream(graph_of(build), "time")


@pytest.mark.parametrize(
    ("axis", "keywords", "words"),
    [
        ("length", {}, "no Size called 'length'; use 'time'"),
        ("time", {"chunk": 0}, "chunk"),
        ("time", {"sizes": {"batch": 2}}, "not a size"),
        ("time", {"device": "cuda"}, "runs on the CPU"),
        ("time", {"precision": "low"}, "precision"),
    ],
)
def test_mistakes_are_named(axis, keywords, words):
    with pytest.raises((DescriptorError, UnsupportedError, BindError), match=words):
        create_stream(graph_of(dilated), axis, **keywords)
