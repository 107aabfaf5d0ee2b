"""Imports within `detfuse.torch` run one way."""

import ast
import graphlib
from pathlib import Path

import detfuse.torch

ROOT = Path(detfuse.torch.__file__).parent
FOLDERS = [ROOT / "capture", ROOT / "rules", ROOT]  # Each may import those before it.


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            for name in [node.module] if node.module else [it.name for it in node.names]:
                yield file.parents[node.level - 1] / f"{name.replace('.', '/')}.py"


def test_imports_run_one_way():
    needs = {file: list(imported(file)) for file in ROOT.rglob("*.py")}
    assert ROOT / "capture/nodes.py" in needs[ROOT / "rules/lowering.py"]
    for file, others in needs.items():
        later = FOLDERS[FOLDERS.index(file.parent) + 1 :]
        assert not [it for it in others if it.parent in later], file
    graphlib.TopologicalSorter(needs).prepare()  # It raises for a cycle.


def test_no_framework_is_imported():
    frameworks = {"detectron2", "mmcv", "mmdet", "nncf", "torchvision", "ultralytics"}
    for file in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                names = [getattr(node, "module", None) or it.name for it in node.names]
                assert frameworks.isdisjoint(it.partition(".")[0] for it in names), file
