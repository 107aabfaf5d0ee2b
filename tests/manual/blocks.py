"""The fenced blocks of a page of the manual. `blocks.py PAGE` runs them, in order, in this folder.

The words after a block's language, which readers do not see, say how it is tested:

    sh, python     It runs. A page's Python blocks share their names, and follow `setup/PAGE.py`.
    status=N       That shell block must exit with N.
    file=NAME      It is saved under that name, for later blocks. One in `snippets/` must compile.
    output         Its lines were printed by the last block that ran. A number stands for any
                   number, and `...` for any text.
    from=PATH      Its lines are in that file of the project, in the same order.
    needs=gpu      A shell block runs with the simulator as its driver. Python is only parsed.
    needs=MODULE   It runs where that module is installed, as under `./dev frameworks`.
    needs=hands    It installs software or takes minutes, so it is only parsed.
    text           It is a diagram or a table, and is not tested.
"""

import contextlib
import importlib.util
import io
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
NUMBER = re.compile(r"-?\b\d+(?:\.\d+)?(?:e[-+]?\d+)?")


@dataclass
class Block:
    place: str
    language: str
    marks: dict
    text: str


def blocks_of(page):
    text = page.read_text()
    for found in FENCE.finditer(text):
        language, *words = found[2].split() or [""]
        line = text.count("\n", 0, found.start()) + 1
        marks = dict(word.partition("=")[::2] for word in words)
        yield Block(f"{page.name}:{line}", language, marks, textwrap.dedent(found[3]))


def assert_lines_in(block, text, plain):
    rest = iter(plain(line) for line in text.splitlines())
    for line in filter(str.strip, block.text.splitlines()):
        pattern = ".*".join(map(re.escape, plain(line).split("...")))
        if plain(line) != "...":
            assert any(re.fullmatch(pattern, it) for it in rest), f"no {line!r} in:\n{text}"


def single_spaced(line):
    return " ".join(line.split())


def run_shell(block, parse_only):
    env = dict(os.environ)
    if block.marks.get("needs") == "gpu":
        env["DETFUSE_CUDA_DRIVER"] = env["SIMULATOR"]
    words = ["bash", "-n" if parse_only else "-e", "-c", block.text]
    done = subprocess.run(
        words, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == (0 if parse_only else int(block.marks.get("status", 0))), done.stdout
    return done.stdout


def run_python(block, parse_only, names):
    code, printed = compile(block.text, block.place, "exec"), io.StringIO()
    if not parse_only:
        with contextlib.redirect_stdout(printed):
            exec(code, names)
    return printed.getvalue()


def can_run(block):
    need = block.marks.get("needs")
    if need == "gpu":
        return block.language == "sh"
    return need is None or (need != "hands" and importlib.util.find_spec(need) is not None)


def run(page):
    names, printed = vars(sys.modules["__main__"]).copy(), None
    setup = Path(__file__).parent / f"setup/{page.stem}.py"
    if setup.exists():
        exec(compile(setup.read_text(), setup, "exec"), names)
    for block in blocks_of(page):
        print(block.place, file=sys.stderr)
        if "file" in block.marks:
            Path(block.marks["file"]).parent.mkdir(parents=True, exist_ok=True)
            Path(block.marks["file"]).write_text(block.text)
            if block.marks["file"].startswith("snippets/"):
                flags = subprocess.getoutput("pkg-config --cflags detfuse").split()
                words = ["c++", "-std=c++17", "-Wall", "-Werror", "-fsyntax-only", *flags]
                subprocess.run([*words, block.marks["file"]], check=True)
        elif "from" in block.marks:
            assert_lines_in(block, (ROOT / block.marks["from"]).read_text(), single_spaced)
        elif "output" in block.marks:
            if printed is not None:
                assert_lines_in(block, printed, lambda it: single_spaced(NUMBER.sub("0", it)))
        elif block.language in ("sh", "python"):
            parse_only = not can_run(block)
            if block.language == "sh":
                printed = run_shell(block, parse_only)
            else:
                printed = run_python(block, parse_only, names)
            printed = None if parse_only else printed
        else:
            assert block.language == "text", "nothing says how this block is tested"


if __name__ == "__main__":
    run(Path(sys.argv[1]))
