"""A stream that is forked or interrupted in a push says so, and works again after a reset."""

import os
import signal
import warnings

import numpy as np
import pytest

from convplan import BindError, DescriptorError, Graph, Size, create_stream
from convplan.streams.compiled import StreamModel

TIME = Size("time", 1, 100)
FEEDS = {"x": np.ones((1, 4, 3), "float32"), "gain": np.full((1, 4, 1), 2, "float32")}


def amplifier():
    graph = Graph()
    graph.output("y", graph.input("x", (1, 4, TIME)) * graph.input("gain", (1, 4, 1)))
    return graph


@pytest.fixture
def stream():
    return create_stream(amplifier(), "time", threads=1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_can_push_although_the_stream_was_busy_at_the_fork(stream):
    with stream._lock, warnings.catch_warnings(action="ignore"):  # as another thread's push would hold it
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                os._exit(int((stream.push(FEEDS)["y"] != 2).any()))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_an_interruption_after_the_kernels_have_run_is_not_forgotten(stream, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StreamModel, "by_name", interrupt)
        stream.push(FEEDS)
    with pytest.raises(BindError, match="interrupted"):
        stream.finish()
    stream.reset()
    assert (stream.push(FEEDS)["y"] == 2).all()


@pytest.mark.parametrize("axis", [TIME, np.arange(3)])
def test_the_axis_is_given_by_name(axis):
    with pytest.raises(DescriptorError, match="pass the name of a Size"):
        create_stream(amplifier(), axis)
