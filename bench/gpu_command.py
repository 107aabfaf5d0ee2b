"""Calls the command or a benchmark on a GPU, and gets past the kernels that fault or hang there."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import processes
from processes import Ended, time_until

FAILED, UNENDED = "failed: ", ": it did not end"  # As a record of a check has them.
HANG = 10  # Seconds. The check and timing of a kernel take a fraction of one.
# Each kernel that kills a process costs a restart. This many rule out the others of their kind.
PATIENCE = {"chain": ("chain-", 3), "conv_wgmma": ("wgmma-", 6)}
CASUALTIES = "casualties.json"  # Beside the log, for a later program to start from.


@dataclass
class Command:
    program: Sequence[str | Path]
    flags: list[str]  # For the device and the precision.
    log: Path
    limit: float  # Seconds for which a process may go on without finishing a kernel's check.
    casualties: list[str] = field(default_factory=list)  # "candidate for shape: cause"

    @property
    def disabled(self) -> list[str]:
        return [
            rule
            for rule, (kind, most) in PATIENCE.items()
            if sum(it.startswith(kind) for it in self.casualties) >= most
        ]

    def call(self, words: list[str], deadline: float, disable: tuple[str, ...] = ()) -> Ended:
        """A kernel that fails its check is on record, so the next process goes on without it."""
        while True:
            rules = [f"--disable={rule}" for rule in dict.fromkeys([*disable, *self.disabled])]
            ended, culprits = self._once([*words, *self.flags, *rules], deadline)
            if not ended.failure or not culprits:
                return ended
            self.casualties += culprits
            self.log.with_name(CASUALTIES).write_text(json.dumps(self.casualties), encoding="utf-8")

    def _once(self, words: list[str], deadline: float) -> tuple[Ended, list[str]]:
        checks = Path(os.environ["DETFUSE_CACHE_DIR"], "checks")
        checks.mkdir(parents=True, exist_ok=True)
        checks.touch()
        start = checks.stat().st_mtime  # By the clock that stamps the records.

        def newest_failure() -> list[str]:
            fresh = [(at, it) for it in checks.glob("*.txt") if (at := it.stat().st_mtime) > start]
            text = max(fresh)[1].read_text(errors="replace").strip() if fresh else ""
            return [text.removeprefix(FAILED)] if text.startswith(FAILED) else []

        def hung(_: str) -> str:
            quiet = time.time() - checks.stat().st_mtime
            if quiet > HANG and any(it.endswith(UNENDED) for it in newest_failure()):
                return "a kernel hung"
            stalled = quiet > self.limit and words[0] != "compile"
            return f"it made no progress for {self.limit:.0f} s" * stalled

        ended = processes.run([*self.program, *words], time_until(deadline), watch=hung)
        with self.log.open("a", encoding="utf-8") as log:
            print("$", Path(self.program[-1]).name, *words, file=log)
            print(ended.output * bool(ended.failure or words[0] == "run"), ended.failure, file=log)
        # The deadline may fall in the middle of a sound kernel's check.
        return ended, newest_failure() if ended.failure and time_until(deadline) else []
