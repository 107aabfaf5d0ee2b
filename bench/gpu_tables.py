"""The figures of `gpu.py`, and their tables. Times are in µs, with a warm and then a cold L2."""

from dataclasses import dataclass, field

from markdown import table

WAYS = TUNED, UNTUNED, PORTABLE = "tuned", "untuned", "without wgmma"


@dataclass
class Figure:
    times: list[float]  # None on the simulator.
    error: float = 0


@dataclass
class Row:
    floor: float = 0
    ours: dict[str, Figure] = field(default_factory=dict)  # By way.
    peers: dict[str, Figure] = field(default_factory=dict)


def _time(figure: Figure | None, cache: int) -> str:
    return "-" if not figure else f"{figure.times[cache]:.1f}" if figure.times else "right"


def _cells(row: Row, cache: int) -> list[str]:
    timed = [(it.times[cache], way) for way, it in row.peers.items() if it.times]
    theirs, best = min(timed, default=(0, "-"))
    ours = {way: it.times[cache] for way, it in row.ours.items() if it.times}
    errors = [it.error for it in row.ours.values()]
    return [
        *(_time(row.ours.get(way), cache) for way in WAYS),
        best,
        f"{theirs:.1f}" if theirs else "-",
        *(f"{theirs / ours[way]:.2f}x" if theirs and way in ours else "-" for way in WAYS[:2]),
        f"{row.floor:.0f}",
        f"{row.floor / ours[TUNED]:.0%}" if TUNED in ours else "-",
        f"{max(errors):.1e}" if errors else "-",
    ]


def ours_table(rows: dict[str, Row], timed: bool) -> str:
    heads = ["Workload", "L2", "Tuned, µs", "Untuned", "Without wgmma", "Best peer", "Its µs"]
    heads += ["Speed-up, tuned", "Untuned", "H100 floor, µs", "Floor's share", "Error"]
    caches = ["warm", "cold"] if timed else ["-"]
    lines = [
        [name, it, *_cells(row, i)] for name, row in rows.items() for i, it in enumerate(caches)
    ]
    return table(heads, lines)


def peers_table(rows: dict[str, Row]) -> str:
    ways = list(dict.fromkeys(way for row in rows.values() for way in row.peers))

    def cell(figure: Figure | None) -> str:
        return " / ".join(dict.fromkeys(_time(figure, cache) for cache in (0, 1)))

    lines = [[name, *(cell(row.peers.get(way)) for way in ways)] for name, row in rows.items()]
    return table(["Peers, warm / cold µs", *ways], lines) if ways else ""
