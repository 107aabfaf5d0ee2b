"""A plugin that has pytest announce its tests as GoogleTest does, and run only those asked for."""

import os
from pathlib import Path
from typing import Any

OUTPUT = os.dup(1)  # Before pytest captures it.
_reports: list[Any] = []


def _say(text: str) -> None:
    os.write(OUTPUT, f"\n{text}\n".encode(errors="replace"))


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    if config.option.collectonly:
        for item in items:
            _say(f"[ LISTED   ] {item.nodeid}")
    else:
        wanted = set(Path(os.environ["DETFUSE_KIT_TESTS"]).read_text().splitlines())
        items[:] = [item for item in items if item.nodeid in wanted]


def pytest_runtest_logstart(nodeid: str) -> None:
    _reports.clear()
    _say(f"[ RUN      ] {nodeid}")


def pytest_runtest_logreport(report: Any) -> None:
    _reports.append(report)
    if report.failed:
        _say(f"{report.capstderr}\n{report.longreprtext}")


def pytest_runtest_logfinish(nodeid: str) -> None:
    failed, skipped = (any(getattr(it, key) for it in _reports) for key in ("failed", "skipped"))
    _say(f"[{'  FAILED  ' if failed else '  SKIPPED ' if skipped else '       OK '}] {nodeid}")
