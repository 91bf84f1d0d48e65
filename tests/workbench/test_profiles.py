import pytest
from graphs import residual_block, run

import convplan
from convplan.workbench import plot_profile, profile


def test_a_profile_has_a_row_for_each_step(tmp_path):
    network = convplan.create_network(residual_block((1, 16, 8, 8), "channels_last")[0], threads=1)
    run(network, {})
    found = profile(lambda: network.execute("fwd"), repeats=2)
    assert [row["work"] for row in found.rows] == ["conv 3x3 16>16 at 8x8, relu", "conv 1x1 16>16 at 8x8, add, relu"]
    assert sum(row["share_of_time"] for row in found.rows) == pytest.approx(1)
    assert all(row["share_of_roof"] > 0 and row["roof"] in ("FMA", "memory") for row in found.rows)
    assert str(found).splitlines()[-1].startswith("2 steps take")
    plot_profile(found, "$ a block", tmp_path / "profile.png")
    assert (tmp_path / "profile.png").read_bytes().startswith(b"\x89PNG")


def test_the_work_is_counted_at_the_present_sizes():
    network = convplan.create_network(residual_block((1, 16, convplan.Size("height", 1, 40), 8), "channels_last")[0])
    network.resize(height=3)
    run(network, {})
    row = profile(lambda: network.execute("fwd"), repeats=2).rows[0]
    assert row["gflops"] * row["ms"] * 1e6 == pytest.approx(2 * 16 * 16 * 9 * 3 * 8)


def test_what_runs_no_network_is_refused():
    with pytest.raises(convplan.DescriptorError, match="at least one"):
        profile(lambda: None)
