"""The comparison with cuDNN, on a mock of a card whose CUDA graphs add made-up times to a clock."""

import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import pytest

from convplan import ConvPlanError
from convplan.bench import cudnn
from convplan.cli import main
from convplan.memory.device import HOST


@pytest.fixture(autouse=True)
def card(monkeypatch):
    enqueued, clock = [], SimpleNamespace(ms=0)

    class Graph:
        capture_begin = enqueued.clear

        def capture_end(self):
            self.ms = sum(enqueued)

        def replay(self):
            clock.ms += self.ms

    class Event(mock.Mock):
        def record(self):
            self.ms = clock.ms

        def elapsed_time(self, later):
            return later.ms - self.ms

    def contenders(layer, channels_last):
        if not channels_last:
            raise ConvPlanError("no such layout")
        yield "fwd", lambda: enqueued.append(2), lambda: enqueued.append(3), not layer.tf32

    cuda = mock.Mock(CUDAGraph=Graph, Event=Event, stream=contextlib.nullcontext)
    monkeypatch.setattr(cudnn, "torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr(cudnn, "open_gpu", mock.Mock())
    monkeypatch.setattr(cudnn, "open_device", lambda name: HOST)
    monkeypatch.setattr(cudnn, "create_layer", lambda desc, device, isa: mock.MagicMock(tf32=desc.tf32))
    monkeypatch.setattr(cudnn, "_contenders", contenders)


def test_a_case_has_a_total_in_which_layers_count_as_often_as_they_occur(capsys):
    assert main(["bench", "cudnn:depthwise"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["depthwise", "total", "26.000", "39.000", "1.50"]


def test_the_other_cases_go_on_after_one_fails(capsys):
    assert main(["bench", "cudnn:all", "--batch", "2", "--json"]) == 1
    output = capsys.readouterr()
    rows = json.loads(output.out)["rows"]
    assert {row["case"] for row in rows} == {"bfloat16", "tf32", "float32", "depthwise", "fused"}
    assert (rows[0]["ms"], rows[0]["cudnn_ms"]) == pytest.approx((2, 3)) and "tf32-nchw failed" in output.err


def test_a_wrong_result_is_marked_and_the_other_layers_are_still_timed(capsys):
    assert main(["bench", "cudnn:tf32"]) == 1
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("tf32")]
    assert len(rows) > 20 and "total" in rows[-1] and all(row.endswith("WRONG") for row in rows)
