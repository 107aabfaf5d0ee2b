"""One model's race on the CPU, in which detfuse and its peers take turns."""

import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import processes
from contender import ARTIFACT, OPENVINO, ORT, OURS
from limits import Kernel

TOLERANCE = 1e-4
LEAST_ROUNDS = 5


class Failure(Exception):
    """A contender could not run the model."""


@dataclass
class Race:
    rivals: list[str]  # The peers that the gain is over.
    rounds: dict[str, list[float]] = field(default_factory=dict)  # ms.
    errors: dict[str, float] = field(default_factory=dict)  # Against ONNX Runtime.
    starts: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    cold_ms: float = 0
    kernels: list[Kernel] = field(default_factory=list)

    def ms(self, who: str) -> float:
        return statistics.median(self.rounds[who])

    def start(self, who: str, key: str) -> float:
        return statistics.median(it[key] for it in self.starts[who])

    def ratios(self, peer: str = "") -> list[float]:
        """Of each round, to this peer or else to the fastest."""
        theirs = self.rounds[peer or min(self.rivals, key=self.ms)]
        return [a / b for a, b in zip(theirs, self.rounds[OURS], strict=True)]

    def gain(self, peer: str = "") -> float:
        return statistics.median(self.ratios(peer))

    def right(self) -> bool:
        """Some models magnify rounding, as the distance between the two peers then shows."""
        apart = self.errors.get(OPENVINO, math.inf)
        worst = max(self.errors[OURS], self.errors.get(ARTIFACT, 0))
        return worst <= max(TOLERANCE, 3 * apart if math.isfinite(apart) else 0)


def error(got: Any, wanted: Any) -> float:
    """As a share of the largest value. Detections may change places, since their scores can tie."""
    if got.shape != wanted.shape or not np.isfinite(got).all():
        return math.inf
    if not wanted.size:
        return 0
    scale = max(float(np.abs(wanted).max()), 1e-30)
    if wanted.ndim in (2, 3):  # A table of boxes and scores, whose pixels must not hide the scores.
        rows = -1 if wanted.shape[-1] > wanted.shape[-2] else -2
        scale = np.maximum(np.abs(wanted).max(rows, keepdims=True), min(scale, 1))
    width = wanted.shape[-1] if wanted.ndim > 1 else 1
    ours, theirs = ((it / scale).reshape(-1, width) for it in (got, wanted))
    worst = np.abs(ours - theirs).max()
    if len(theirs) <= 300 and width <= 100:
        apart = np.abs(ours[:, None] - theirs[None]).max(2)
        worst = min(worst, max(apart.min(0).max(), apart.min(1).max()))
    return float(worst)


@dataclass
class Contender:
    who: str
    process: "subprocess.Popen[str]"

    def ask(self, line: str = "") -> Any:
        """With no line, it waits for the costs of the start."""
        assert self.process.stdin and self.process.stdout
        if line:
            print(line, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise Failure(f"{self.who} ended with status {self.process.wait()}")
        return json.loads(answer)


@dataclass
class Track:
    folder: Path  # The model's.
    scratch: Path
    threads: int
    env: Mapping[str, str]

    @contextmanager
    def enter(self, who: str) -> Iterator[Contender]:
        script = Path(__file__).with_name("contender.py")
        folder = self.scratch / "artifact" if who == ARTIFACT else self.folder
        command = processes.python(script, who, folder, str(self.threads))
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self.env) as process:
            try:
                yield Contender(who, process)
            finally:
                process.kill()

    def start(self, who: str) -> Any:
        with self.enter(who) as contender:
            return contender.ask()

    def save_artifact(self) -> None:
        (folder := self.scratch / "artifact").mkdir()
        (folder / "inputs").symlink_to(self.folder.absolute() / "inputs")
        save = "import detfuse, sys; detfuse.compile(sys.argv[1], device='cpu').save(sys.argv[2])"
        files = [self.folder / "model.onnx", folder / "model.dfa"]
        subprocess.run([sys.executable, "-c", save, *files], env=self.env, check=True)

    def results(self, contender: Contender) -> list[Any]:
        contender.ask(str(path := self.scratch / "results.npz"))
        with np.load(path) as arrays:
            return list(arrays.values())

    def race(
        self, peers: Sequence[str], rivals: Sequence[str], seconds: float, starts: int
    ) -> Race:
        """The cache must be empty. A peer other than ONNX Runtime may fail, and is left out."""
        race = Race([], cold_ms=self.start(OURS)["start_ms"])
        self.save_artifact()
        for who in [OURS, ARTIFACT, ORT] * (starts - 1):
            race.starts.setdefault(who, []).append(self.start(who))
        with ExitStack() as stack:
            field = []
            for who in [OURS, ARTIFACT, *peers]:
                contender = stack.enter_context(self.enter(who))
                try:
                    race.starts.setdefault(who, []).append(contender.ask())
                    field.append(contender)
                except Failure as failure:
                    if who in (OURS, ARTIFACT, ORT):
                        raise
                    print(f"{self.folder.name}: {failure}, and is left out", file=sys.stderr)
            race.rivals = [it.who for it in field if it.who in rivals] or [ORT]
            wanted = self.results(next(it for it in field if it.who == ORT))
            for it in field:
                if it.who != ORT:
                    pairs = zip(self.results(it), wanted, strict=True)
                    race.errors[it.who] = max(error(*pair) for pair in pairs)
            end = time.monotonic() + seconds
            while time.monotonic() < end or len(race.rounds.get(OURS, [])) < LEAST_ROUNDS:
                for it in field:
                    race.rounds.setdefault(it.who, []).append(it.ask("time"))
                field.reverse()
        return race
