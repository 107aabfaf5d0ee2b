"""Dependencies run one way, and the middle of the compiler knows no back end."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# A folder includes itself and those on earlier lines. One that is not listed counts as its parent.
LAYERS = [
    "base",
    "runtime",
    "runtime/cuda runtime/cpu",
    "ir",
    "ops",
    "passes/analysis",
    "passes",
    "codegen",
    "codegen/cuda codegen/cpu",
    "frontend",
    "frontend/onnx",
    "compiler",
    "api",
    "tools python ort",
]
SUFFIXES = ".cc", ".h", ".hpp", ".cu", ".cuh"
RANKS = {folder: rank for rank, line in enumerate(LAYERS) for folder in line.split()}
BACK_END_WORDS = re.compile(
    r"\b(cpus?|gpus?|cuda|nvrtc|ptx|llvm|hopper|sm \d+|avx\d*"
    r"|(wg)?mma|winograd|hand ?written|conv (tiled|packed|depthwise|general))\b"
)


def sources(*folders: str) -> Iterator[Path]:
    for folder in folders:
        found = [it for it in (ROOT / folder).rglob("*") if it.suffix in SUFFIXES]
        assert found, folder
        yield from sorted(it.relative_to(ROOT) for it in found)


def layer(path: Path) -> str:
    return next((str(it) for it in path.parents if str(it) in RANKS), path.parts[0])


def may_include(file: Path, header: Path) -> bool:
    ours, theirs = layer(file), layer(header)
    if ours == theirs:
        return True
    if ours not in RANKS or theirs not in RANKS:  # The simulator stands apart, as do the tests.
        return False
    return RANKS[theirs] < RANKS[ours] and {Path(ours).name, Path(theirs).name} != {"cuda", "cpu"}


def back_end_words(text: str) -> set[str]:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", text).lower()
    return {it[0] for it in BACK_END_WORDS.finditer(words)}


def test_includes_run_one_way() -> None:
    wrong = [
        f"{file} includes {header}"
        for file in sources("sim", *(it for it in RANKS if "/" not in it))
        for header in re.findall(r'^#include ["<](.+?)[">]', (ROOT / file).read_text(), re.M)
        if (ROOT / header).is_file() and not may_include(file, Path(header))
    ]
    assert not wrong, "\n".join(wrong)


def test_the_ir_and_the_passes_name_no_back_end() -> None:
    found = {it: back_end_words((ROOT / it).read_text()) for it in sources("ir", "passes")}
    wrong = [f"{file} names {sorted(words)}" for file, words in found.items() if words]
    assert not wrong, "\n".join(wrong)


def imports(file: Path) -> Iterator[str]:
    package = file.relative_to(ROOT / "python").parent.parts
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (it.name for it in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = [*base, node.module] if node.module else base
            yield from (".".join([*module, it.name]) for it in node.names)


@pytest.mark.parametrize(
    ("package", "allowed"), [("capture", {"capture"}), ("rules", {"capture", "rules"})]
)
def test_pytorchs_packages_import_one_way(package: str, allowed: set[str]) -> None:
    files = sorted((ROOT / "python/detfuse/torch" / package).glob("*.py"))
    wrong = [
        f"{package}/{file.name} imports {name}"
        for file in files
        for name in imports(file)
        if name.startswith("detfuse.torch.") and name.split(".")[2] not in allowed
    ]
    assert files and not wrong, "\n".join(wrong)


def test_the_checks_can_fail() -> None:
    for file, header in [
        ("ir/graph.h", "ops/ops.h"),
        ("runtime/plan.h", "runtime/cuda/gpu.h"),
        ("codegen/cpu/code.h", "runtime/cuda/gpu.h"),
        ("passes/analysis/views.h", "passes/passes.h"),
        ("ort/kernel.h", "tools/job.h"),
        ("sim/error.h", "base/status.h"),
        ("tools/job.h", "sim/error.h"),
    ]:
        assert not may_include(Path(file), Path(header))
    assert back_end_words("kConvTiled, sm_90 and OnCpu, in summary") == {
        "conv tiled",
        "sm 90",
        "cpu",
    }
