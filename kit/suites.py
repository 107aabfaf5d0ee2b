"""Runs tests in batches, so that a hang, a kill or a poisoned context costs only its own test.

A batch is one process. It ends at its first failure, and a fresh one takes the tests that are left.
"""

import itertools
import os
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import processes
from processes import Ended, time_until
from report import Section

WORKERS = min(len(os.sched_getaffinity(0)), 16)
_workers = threading.Semaphore(WORKERS)  # Suites that run at once share them.
MARKER = re.compile(r"^\[ +(RUN|OK|SKIPPED|FAILED) +\] .*\n", re.MULTILINE)
Watch = Callable[[str], str]


class Runner(Protocol):
    def tests(self, seconds: float) -> dict[str, str]:
        """Each with a label for the report, in the order in which they run."""

    def run(self, tests: list[str], seconds: float, watch: Watch) -> Ended: ...

    def group(self, test: str) -> str:
        """A batch holds tests of one group."""


def _listing(
    command: Sequence[str | Path], seconds: float, env: dict[str, str] | None = None
) -> str:
    ended = processes.run(command, seconds, env)
    if ended.failure:
        raise OSError(f"listing the tests: {ended.failure}\n{ended.output}")
    return ended.output


@dataclass
class GoogleTest:
    program: Path
    filter: str = "*"
    wrapper: Sequence[str] = ()

    def tests(self, seconds: float) -> dict[str, str]:
        command = [str(self.program), "--gtest_list_tests", f"--gtest_filter={self.filter}"]
        tests, suite = {}, ""
        for line in _listing(command, seconds).splitlines():
            name, _, value = line.partition("  # GetParam() = ")
            if not line.startswith(" "):
                suite = line.partition(" ")[0]
            else:  # Tests of one candidate have its name for their value.
                tests[suite + name.strip()] = value if suite.startswith("Candidate/") else ""
        return tests

    def run(self, tests: list[str], seconds: float, watch: Watch) -> Ended:
        flags = ["--gtest_fail_fast", "--gtest_color=no", f"--gtest_filter={':'.join(tests)}"]
        return processes.run([*self.wrapper, self.program, *flags], seconds, watch=watch)

    def group(self, test: str) -> str:
        return ""


@dataclass
class Pytest:
    root: Path
    paths: list[Path]
    env: dict[str, str] = field(default_factory=dict)

    def _command(self, *words: str | Path) -> list[str | Path]:
        plugins = ["-p", "no:cacheprovider", "-p", "markers", f"--rootdir={self.root}"]
        return [sys.executable, "-m", "pytest", "-qq", "--tb=short", *plugins, *words]

    def tests(self, seconds: float) -> dict[str, str]:
        said = _listing(self._command("--collect-only", *self.paths), seconds, self.env)
        return dict.fromkeys(re.findall(r"^\[ LISTED +\] (.*)", said, re.MULTILINE), "")

    def run(self, tests: list[str], seconds: float, watch: Watch) -> Ended:
        with tempfile.TemporaryDirectory() as folder:
            (wanted := Path(folder, "tests")).write_text("\n".join(tests))
            file = self.root / self.group(tests[0])
            command = self._command("-x", f"--basetemp={folder}/scratch", file)
            env = self.env | {"DETFUSE_KIT_TESTS": str(wanted), "OMP_NUM_THREADS": "2"}
            return processes.run(command, seconds, env, watch)

    def group(self, test: str) -> str:
        return test.partition("::")[0]


@dataclass
class Suite:
    runner: Runner
    section: Section
    limit: float  # Seconds for one test.
    deadline: float
    tests: dict[str, str] = field(default_factory=dict)
    results: dict[str, str] = field(default_factory=dict)  # "passed", "skipped" or a failure.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self, tests: dict[str, str], most: int) -> None:
        """With at most `most` tests in a batch."""
        self.tests = tests
        batches = []
        for _, group in itertools.groupby(tests, self.runner.group):
            names = list(group)
            batches += [names[i : i + most] for i in range(0, len(names), most)]
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(self._run_batch, batches))
        self._publish(done=True)

    def _run_batch(self, batch: list[str]) -> None:
        while left := [it for it in batch if it not in self.results]:
            with _workers:
                if not time_until(self.deadline):
                    return
                ended = self.runner.run(left, time_until(self.deadline), self._watch())
            with self.lock:
                with (self.section.folder / "tests.log").open("a", encoding="utf-8") as log:
                    print(ended.output, ended.failure, file=log)
                self._record(left, ended)
                self._publish(done=False)

    def _watch(self) -> Watch:
        markers, since = 0, time.monotonic()

        def watch(output: str) -> str:
            nonlocal markers, since
            if (count := len(MARKER.findall(output))) != markers:
                markers, since = count, time.monotonic()
            return f"it hung for {self.limit:.0f} s" * (time.monotonic() - since > self.limit)

        return watch

    def _record(self, tests: list[str], ended: Ended) -> None:
        """Settles at least one test, unless the time is up."""
        # Text before the first marker, and then for each test: RUN, its output, its outcome, text.
        parts, late = MARKER.split(ended.output)[1:], not time_until(self.deadline)
        started = [(it, parts[4 * i + 1 : 4 * i + 3]) for i, it in enumerate(tests)]
        started = [(it, rest) for it, rest in started if rest]
        for test, (output, *outcome) in started:
            if outcome in (["OK"], ["SKIPPED"]):
                self.results[test] = "passed" if outcome == ["OK"] else "skipped"
                continue
            if outcome or not late:
                self._fail(test, "it failed" if outcome else ended.failure or "it exited", output)
            return
        if late:
            return
        if not started:
            self._fail(tests[0], f"it did not start: {ended.failure}", ended.output)
        elif ended.failure:  # As a sanitizer's findings do.
            self._fail(started[-1][0], f"after it, {ended.failure}", ended.output)

    def _fail(self, test: str, cause: str, output: str) -> None:
        self.results[test] = f"FAILED: {cause}"
        self.section.details += f"{test}: {cause}\n{output.strip()[-2000:]}\n\n"

    def _publish(self, done: bool) -> None:
        kinds = Counter(passed=0, failed=0)  # These come first.
        kinds.update(it.partition(":")[0].lower() for it in self.results.values())
        kinds["not reached"] = len(self.tests) - len(self.results)
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
        verdict = "FAILED" if kinds["failed"] or kinds["not reached"] else "passed"
        self.section.verdict = f"{verdict if done else 'running'}: {counts or 'no tests'}"
        lines = {
            test: f"- `{test}`{label and f' ({label})'}: {self.results.get(test, 'not reached')}"
            for test, label in self.tests.items()
        }
        (self.section.folder / "results.md").write_text("\n".join(lines.values()) + "\n")
        failures = [test for test, it in self.results.items() if it.startswith("FAILED")]
        self.section.summary = "\n".join(
            lines[it] for it in (self.tests if len(lines) <= 3 else failures)
        )
