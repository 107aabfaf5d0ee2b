"""What a run leaves: `report.md`, one archive of its logs and data, and the end of its output."""

import io
import tarfile
import textwrap
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from markdown import table

# A remote machine returns no larger file, and no more of the output.
MAX_ARCHIVE_BYTES, MAX_PRINTED = 16 << 20, 11_500
TABLES = "tables.md"  # A step's own process may keep its summary in this file.


@dataclass
class Section:
    """A step's part of the report. The files in `folder` go into the archive."""

    folder: Path
    verdict: str = "not reached"
    summary: str = ""  # In Markdown.
    details: str = ""  # Plain text, which is not printed unless there is room.
    start: float | None = None
    end: float | None = None

    @property
    def failed(self) -> bool:
        return not self.verdict.startswith(("passed", "not run"))

    @property
    def seconds(self) -> float:
        return 0 if self.start is None else (self.end or time.monotonic()) - self.start

    def tables(self) -> str:
        file = self.folder / TABLES
        return file.read_text(encoding="utf-8").strip() if file.exists() else ""


def _clip(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    note = "\n[The report has the rest.]"
    return text[: max(most - len(note), 0)].rpartition("\n")[0] + note


@dataclass
class Report:
    path: Path
    archive: Path
    work: Path
    title: str = "detfuse"
    sections: dict[str, Section] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, step: str) -> None:
        (self.work / step).mkdir()
        self.sections[step] = Section(self.work / step)

    def _overview(self) -> str:
        rows = [[step, it.verdict, f"{it.seconds:.0f}"] for step, it in self.sections.items()]
        return f"# {self.title}\n\n" + table(["Step", "Result", "Seconds"], rows)

    def text(self) -> str:
        parts = [self._overview()]
        for step, it in self.sections.items():
            body = [it.summary, it.tables(), textwrap.indent(it.details.rstrip(), "    ")]
            parts += [f"## {step}", *filter(None, body)] if any(body) else []
        return "\n\n".join(parts) + "\n"

    def digest(self) -> str:
        """The tables come last. Before them, what failed takes the room that is left."""
        sections = self.sections.items()
        figures = [f"## {step}\n\n{text[-8000:]}" for step, it in sections if (text := it.tables())]
        text = "\n\n".join([self._overview(), *figures])
        summaries = [f"## {step}\n\n{it.summary}" for step, it in sections if it.summary]
        details = [
            f"## {step}\n\n{it.details}" for step, it in sections if it.failed and it.details
        ]
        for parts in (summaries, details):
            room = (MAX_PRINTED - len(text)) // max(len(parts), 1) - 2
            text = "\n\n".join([*(_clip(it, room) for it in parts if room > 100), text])
        return text[-MAX_PRINTED:]

    def save(self) -> None:
        """Each file is replaced whole, so a kill at any time leaves a sound one."""
        with self.lock:
            text = self.text()
            (self.work / "report.md").write_text(text, encoding="utf-8")
            (draft := self.path.with_name(f"{self.path.name}.part")).write_text(text, "utf-8")
            draft.replace(self.path)
            draft, most = self.archive.with_name(f"{self.archive.name}.part"), 4 * MAX_ARCHIVE_BYTES
            while self._pack(draft, most) > MAX_ARCHIVE_BYTES:
                most //= 4
            draft.replace(self.archive)

    def _pack(self, path: Path, most: int) -> int:
        """Keeps the first `most` bytes of each file. Returns the archive's size."""
        with tarfile.open(path, "w:gz", compresslevel=3) as archive:
            for file in sorted(self.work.glob("**/*")):
                if file.is_file() and file.suffix != ".part":
                    with file.open("rb") as content:
                        entry = archive.gettarinfo(None, str(file.relative_to(self.work)), content)
                        data = content.read(most)  # Another process may be writing it.
                    entry.size = len(data)
                    archive.addfile(entry, io.BytesIO(data))
        return path.stat().st_size
