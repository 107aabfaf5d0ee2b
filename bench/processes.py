"""Runs a command that may hang or die, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

GRACE = 3  # Seconds between asking a command to end and killing it.
stopping = threading.Event()  # Once it is set, every command is ended and none starts.


@dataclass
class Ended:
    output: str
    failure: str = ""  # How it ended, unless that was with status 0.


def stop_on_signals() -> None:
    """The program then runs to its end at once, and so still reports what it has."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())


def time_until(deadline: float) -> float:
    return 0 if stopping.is_set() else max(deadline - time.monotonic(), 0)


def _end(process: subprocess.Popen[bytes]) -> None:
    """A process that is stuck in the driver may outlive even the kill."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(GRACE)


def run(
    command: Sequence[str | Path],
    seconds: float,
    env: Mapping[str, str] | None = None,
    watch: Callable[[str], str] = lambda output: "",
) -> Ended:
    """`watch` sees the output so far, several times a second, and may give a reason to end it."""
    if seconds <= 0:
        return Ended("", "no time was left")
    deadline, failure = time.monotonic() + seconds, ""
    with tempfile.TemporaryFile("a+b") as file:

        def output() -> str:
            size = os.fstat(file.fileno()).st_size
            return os.pread(file.fileno(), size, 0).decode(errors="replace")

        try:
            process = subprocess.Popen(
                command,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        except OSError as error:
            return Ended("", f"{command[0]} cannot be started: {error.strerror}")
        try:
            while not failure and process.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                    break
                late = (
                    "it was stopped" if stopping.is_set() else f"it did not end in {seconds:.0f} s"
                )
                failure = watch(output()) if time_until(deadline) else late
        finally:
            _end(process)
        if not failure and (status := process.returncode):
            killed = f"it was killed by signal {-status}"
            failure = killed if status < 0 else f"exit status {status}"
        return Ended(output(), failure)


def python(script: Path, *words: str | Path) -> list[str | Path]:
    return [sys.executable, "-u", script, *words]
