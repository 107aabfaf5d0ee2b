"""The tables and the plot of `cpu.py`."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from contender import ARTIFACT, OPENVINO, ORT, OURS
from limits import families_table, kernels_table, share_of_limit
from markdown import table
from race import Race
from zoo import QUANTISED

Races = Mapping[str, Race]


def contenders(races: Races) -> list[str]:
    return list(dict.fromkeys(who for race in races.values() for who in race.rounds))


def summary(races: Races) -> str:
    """A pooler alone gains so much that it would swamp a mean."""
    gains = {name: race.gain() for name, race in races.items()}
    counted = [
        gains[name]
        for name, race in races.items()
        if name not in QUANTISED and any("conv" in it.ops for it in race.kernels)
    ]
    weakest = min(gains, key=gains.__getitem__)
    words = f"The weakest row is `{weakest}`, at {gains[weakest]:.2f}x."
    if len(counted) < 2:
        return words
    mean = statistics.geometric_mean(counted)
    return (
        f"The geometric mean of the {len(counted)} fp32 models with convs is {mean:.2f}x. {words}"
    )


def times_table(races: Races) -> str:
    field, rows = contenders(races), []
    for name, race in races.items():
        low, _, high = statistics.quantiles(race.ratios())
        times = [f"{race.ms(who):.1f}" if who in race.rounds else "" for who in field]
        gain = [f"{race.gain():.2f}x", f"{low:.2f} to {high:.2f}", f"{len(race.ratios())}"]
        errors = [f"{race.errors[it]:.1e}" if it in race.errors else "" for it in (OURS, OPENVINO)]
        rows.append([f"`{name}`", *times, *gain, f"{share_of_limit(race.kernels):.0%}", *errors])
    heads = ["Gain", "Quartiles", "Rounds", "Of the limit", "Error", f"{OPENVINO}'s"]
    return table(["Model", *field, *heads], rows)


def costs_table(races: Races) -> str:
    units, field = {"peak_bytes": 2**20, "start_ms": 1, "first_ms": 1}, (OURS, ARTIFACT, ORT)
    rows = [
        [
            f"`{name}`",
            *(f"{race.start(who, key) / units[key]:.0f}" for key in units for who in field),
            f"{race.cold_ms:.0f}",
        ]
        for name, race in races.items()
    ]
    heads = [f"{it}: {who}" for it in ("Peak MiB", "Start", "First result") for who in field]
    return table(["Model", *heads, "Start with no cache"], rows)


def report(races: Races) -> str:
    families = families_table(it for race in races.values() for it in race.kernels)
    return "\n\n".join([summary(races), times_table(races), costs_table(races), families])


def kernels_report(races: Races) -> str:
    return "\n\n".join(
        f"## {name}\n\n{families_table(race.kernels)}\n\n{kernels_table(race.kernels)}"
        for name, race in races.items()
    )


def plot(races: Races, path: Path) -> None:
    from matplotlib.figure import Figure

    peers = [who for who in contenders(races) if who not in (OURS, ARTIFACT)]
    figure = Figure(figsize=(8, 1.2 + 0.2 * (len(peers) + 1) * len(races)), layout="constrained")
    axes, height = figure.subplots(), 1 / (len(peers) + 1)
    for i, peer in enumerate(peers):
        gains = {row: it.gain(peer) for row, it in enumerate(races.values()) if peer in it.rounds}
        rows = [row + (i - (len(peers) - 1) / 2) * height for row in gains]
        bars = axes.barh(rows, [it - 1 for it in gains.values()], height, left=1, label=peer)
        axes.bar_label(bars, [f"{it:.1f}x" for it in gains.values()], padding=2, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(races)), list(races))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("detfuse's speed-up over each peer")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)
