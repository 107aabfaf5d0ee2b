"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import blocks
import pytest
import samples
from cli_harness import BUILD, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("installed")
    subprocess.run(["cmake", "--install", BUILD, "--prefix", prefix], check=True)
    return prefix


@each_page
def test_its_examples_run(page, installed, tmp_path):
    samples.write(tmp_path)
    folders = [installed / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    env = os.environ | {
        "PATH": ":".join(map(str, folders)),
        "CMAKE_PREFIX_PATH": str(installed),
        "PKG_CONFIG_PATH": str(installed / "lib/pkgconfig"),
        "SIMULATOR": str(installed / "lib/libdetfuse_sim.so"),
    }
    words = [sys.executable, blocks.__file__, page]
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def prose_of(page):
    return blocks.FENCE.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@each_page
def test_its_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link
