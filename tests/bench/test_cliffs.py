"""The search for cliffs, with times that are made up except in the last test."""

import json

from convplan import ConvDescriptor
from convplan.bench import cliffs
from convplan.cli import main


def test_only_what_jumps_by_over_three_is_flagged(monkeypatch, capsys):
    def slowness(harness, case):
        if case == cliffs.Neighbour("ic8ih8oc8kh1", "upd"):
            return 7, False
        return 2.9 if case.dtype == "uint8" else 1, False

    monkeypatch.setattr(cliffs, "FAMILIES", {"ic8ih8oc{0}kh1": (4, 7, 8, 9)})
    monkeypatch.setattr(cliffs, "time_over_roof", slowness)
    assert main(["bench", "cliffs:all"]) == 1
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  7.0  ic8ih8oc8kh1 upd float32 auto, beside ic8ih8oc7kh1 upd float32 auto",
        "  7.0  ic8ih8oc8kh1 upd float32 auto, beside ic8ih8oc9kh1 upd float32 auto",
        "2 of 26 pairs jump by over 3x; the largest jump is 7.0x",
    ]


def test_every_family_is_of_valid_layers():
    for pattern, values in cliffs.FAMILIES.items():
        assert all(ConvDescriptor.parse(pattern.format(value)).flops for value in values)


def test_a_pair_is_measured_and_marked_on_a_busy_machine(busy_machine, monkeypatch, capsys):
    plain = cliffs.Neighbour("mb1ic8ih8oc8kh3", "bwd")
    monkeypatch.setattr(
        cliffs, "neighbours", lambda *_: [(plain, plain._replace(dtype="uint8", layout="channels_last"))]
    )
    monkeypatch.setattr(cliffs, "CLIFF", 0)
    assert main(["bench", "cliffs:kw300", "--json"]) == 1
    output = capsys.readouterr()
    (row,) = json.loads(output.out)["rows"]
    assert row["jump"] >= 1 and row["disturbed"] and "other programs" in output.err and str(plain) in output.err
