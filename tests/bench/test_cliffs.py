"""The search for cliffs, with times that are made up except in the last test."""

import pytest

from convplan import ConvDescriptor
from convplan.bench import cliffs


def test_only_what_jumps_by_over_three_is_flagged(monkeypatch, capsys):
    def slowness(case):
        if case == cliffs.Case("ic8ih8oc8kh1", "upd"):
            return 7
        return 2.9 if case.dtype == "uint8" else 1

    monkeypatch.setattr(cliffs, "FAMILIES", {"ic8ih8oc{0}kh1": (4, 7, 8, 9)})
    monkeypatch.setattr(cliffs, "time_over_roof", slowness)
    assert cliffs.main([]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "  7.0x  ic8ih8oc8kh1 upd float32 auto, beside ic8ih8oc7kh1 upd float32 auto",
        "  7.0x  ic8ih8oc8kh1 upd float32 auto, beside ic8ih8oc9kh1 upd float32 auto",
        "2 of 26 pairs of neighbours jump by over 3x; the largest jump is 7.0x",
    ]


def test_an_unknown_family_is_refused(capsys):
    with pytest.raises(SystemExit):
        cliffs.main(["nothing"])
    assert "no family has 'nothing'" in capsys.readouterr().err


def test_every_family_is_of_valid_layers():
    for pattern, values in cliffs.FAMILIES.items():
        assert all(ConvDescriptor.parse(pattern.format(value)).flops for value in values)


def test_a_case_is_measured():
    assert cliffs.time_over_roof(cliffs.Case("mb1ic8ih8oc8kh3", "bwd", "uint8", "channels_last")) >= 1
