"""How the package speaks: exceptions, the log, and progress on a terminal."""

import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("detfuse")


class Error(RuntimeError):
    """Any failure of detfuse's."""


class InvalidError(Error, ValueError):
    """The model, a tensor or an option is at fault."""


class UnavailableError(Error):
    """There is no driver, compiler or memory, or the GPU failed."""


class DamagedError(Error):
    """An artifact is cut short or altered."""


def error_type(code: int) -> type[Error]:
    return {1: InvalidError, 2: UnavailableError, 3: DamagedError}.get(code, Error)


@contextmanager
def progress(task: str) -> Iterator[None]:
    """On a terminal, a task that takes over half a second shows a line until it ends."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def show() -> None:
        shown = False
        while not done.wait(0.5):
            line = f"detfuse: {time.monotonic() - start:.0f} s, {task}"
            width = shutil.get_terminal_size().columns - 1
            print(f"\r{line[:width]}\x1b[K", end="", file=sys.stderr, flush=True)
            shown = True
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
