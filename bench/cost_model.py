"""For each shape in a candidate log, compares the cost model's choice with the fastest.

The log is what `--candidate-log` writes, or the archive of the kit's `measure`. It needs no GPU.
"""

import argparse
import json
import statistics
import sys
import tarfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from markdown import table

LOG = "candidates.jsonl"
CHAIN = " | "  # It joins the shapes of two convs that one kernel computes.


@dataclass
class Candidate:
    name: str
    predicted: float
    measured: float | None  # None if it failed.


@dataclass
class Ranking:
    """The candidates of one shape, at one size, on one GPU."""

    gpu: str
    shape: str
    sizes: str
    candidates: list[Candidate]

    @property
    def choice(self) -> Candidate:
        return min(self.candidates, key=lambda it: it.predicted)

    @property
    def best(self) -> Candidate:
        return min(self.candidates, key=lambda it: it.measured or float("inf"))

    @property
    def ratio(self) -> float | None:
        chosen, best = self.choice.measured, self.best.measured
        return chosen / best if chosen and best else None


def _size(symbol: str, predicted: int, measured: int) -> str:
    return f"{symbol}={measured}" + f" (predicted at {predicted})" * (predicted != measured)


def read(lines: Iterable[str]) -> list[Ranking]:
    """Of the shapes that have a time. A candidate that was timed again gets the median."""
    predicted: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
    times: dict[tuple[tuple[str, str, str], str], list[float]] = defaultdict(list)
    for number, line in enumerate(lines, 1):
        try:
            entry = json.loads(line)
            if entry["version"] != 1:
                raise ValueError(f"it has version {entry['version']}, and this script reads 1")
            at = ", ".join(_size(symbol, **it) for symbol, it in entry.get("sizes", {}).items())
            key = entry["gpu"], entry["shape"], at
            predicted[key][entry["candidate"]] = float(entry["predicted_us"])
            if "measured_us" in entry:
                times[key, entry["candidate"]].append(float(entry["measured_us"]))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            if line.strip() and line.endswith("\n"):  # A kill may cut the last line short.
                raise ValueError(f"line {number} is not of a candidate log: {error!r}") from None
    rankings = {}
    for key, named in predicted.items():
        medians = {name: statistics.median(times[key, name] or [0]) for name in named}
        if any(medians.values()):
            candidates = [Candidate(name, named[name], medians[name] or None) for name in named]
            rankings[key] = Ranking(*key, candidates)
    for (gpu, shape, at), chain in rankings.items():
        parts = [rankings.get((gpu, part, at)) for part in shape.split(CHAIN)]
        if len(parts) == 2 and parts[0] and parts[1]:
            chain.candidates += _unchained(parts[0], parts[1])
    return list(rankings.values())


def _unchained(first: Ranking, second: Ranking) -> list[Candidate]:
    """A chain's other rivals: the choices for its two convs, and their best."""
    pairs = {
        f"{a.name} + {b.name}": (a, b)
        for a, b in [(first.choice, second.choice), (first.best, second.best)]
    }
    return [
        Candidate(
            name, a.predicted + b.predicted, a.measured and b.measured and a.measured + b.measured
        )
        for name, (a, b) in pairs.items()
    ]


def summary(rankings: list[Ranking]) -> str:
    ratios = [it.ratio for it in rankings if it.ratio]
    text = f"No choice of the cost model was timed, in {len(rankings)} shapes."
    if ratios:
        text = (
            f"The cost model chose the best for {ratios.count(1)} of {len(rankings)} shapes. Its "
            f"choice takes {statistics.geometric_mean(ratios):.2f} times as long as the best by "
            f"the geometric mean, and {max(ratios):.2f} times at worst."
        )
    failed = len(rankings) - len(ratios)
    return text + f" For {failed} its choice failed." * bool(ratios and failed)


def report(rankings: list[Ranking]) -> str:
    def cells(it: Ranking) -> list[str]:
        choice, best = it.choice, it.best
        measured = f"{choice.measured:.1f}" if choice.measured else "failed"
        return [
            f"{it.ratio:.2f}x" if it.ratio else "-",
            *(choice.name, f"{choice.predicted:.1f}", measured),
            *(best.name, f"{best.measured:.1f}", str(len(it.candidates))),
            f"`{it.shape}` {it.sizes}",
        ]

    heads = ["Slower", "Choice", "Predicted, µs", "Measured, µs", "Best", "Its µs", "Of", "Shape"]
    sections = []
    for gpu in dict.fromkeys(it.gpu for it in rankings):
        own = sorted((it for it in rankings if it.gpu == gpu), key=lambda it: -(it.ratio or 1e9))
        sections += [f"## {gpu}", table(heads, map(cells, own)), summary(own)]
    return "\n\n".join(sections)


def text_of(path: Path) -> str:
    if not tarfile.is_tarfile(path):
        return path.read_text(encoding="utf-8-sig")
    with tarfile.open(path) as archive:
        files = (archive.extractfile(it) for it in archive if Path(it.name).name == LOG)
        return "".join(file.read().decode() for file in files if file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    path = parser.parse_args().log
    try:
        rankings = read(text_of(path).splitlines(keepends=True))
    except (EOFError, OSError, ValueError, tarfile.TarError) as error:
        sys.exit(f"{path}: {error}")
    if not rankings:
        sys.exit(f"{path} holds no time of a candidate. The simulator records none")
    print(report(rankings))


if __name__ == "__main__":
    main()
