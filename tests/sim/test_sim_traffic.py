"""The counts of sectors and bank conflicts, on accesses whose cost is known."""

import pytest
from sim_harness import ints, kernel, run


def traffic(body, tmp_path, monkeypatch):
    """(requests, cost, least) for each space and direction, over two blocks of one warp."""
    monkeypatch.setenv("DETFUSE_SIM_TRAFFIC", str(tmp_path / "traffic"))
    run(kernel(body, prelude="__shared__ __align__(16) int s[2048];"), ints(2048), 1, grid=2)
    rows = [line.split() for line in (tmp_path / "traffic").read_text().splitlines()]
    assert {row[0] for row in rows} == {"k"}
    return {f"{row[2]} {row[3]}": tuple(int(word) // 2 for word in row[4:]) for row in rows}


@pytest.mark.parametrize(
    ("element", "sectors", "least"),
    [
        ("out[t]", 4, 4),
        ("out[t + 1]", 5, 4),
        ("out[8 * t]", 32, 4),
        ("out[n]", 1, 1),
        ("((int4*)out)[t].x", 16, 4),
    ],
)
def test_sectors(element, sectors, least, tmp_path, monkeypatch):
    counts = traffic(f"{element} = 7;", tmp_path, monkeypatch)
    assert counts == {"global write": (1, sectors, least)}


@pytest.mark.parametrize(
    ("vector", "index", "passes", "least"),
    [
        ("int", "t", 1, 1),
        ("int", "n", 1, 1),
        ("int", "2 * t", 2, 1),
        ("int", "32 * t", 32, 1),
        ("int", "33 * t", 1, 1),
        ("int2", "t", 2, 2),
        ("int4", "t", 4, 4),
        ("int4", "8 * t", 32, 4),
        ("int4", "8 * t + t % 8", 4, 4),
    ],
)
def test_bank_conflicts(vector, index, passes, least, tmp_path, monkeypatch):
    counts = traffic(f"(({vector}*)out)[t] = (({vector}*)s)[{index}];", tmp_path, monkeypatch)
    assert counts["shared read"] == (1, passes, least)
