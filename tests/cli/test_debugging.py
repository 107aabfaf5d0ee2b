"""Dumps, pictures, profiles and the messages of a text with a mistake."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from cli_harness import (
    DEVICE,
    DEVICES,
    Case,
    assert_close,
    detfuse,
    exported,
    model,
    needs_llvm,
    node,
    noise,
    small_conv,
)

ODD = "</script><b>'x'\"&amp; $(touch odd) \\ é"


@pytest.fixture
def odd_case(tmp_path):
    inputs = {ODD: noise(1, 4, 5, 5)}
    nodes = [node("Conv", f"{ODD},w", "c", name=ODD), node("Relu", "c", name=ODD + "2")]
    return Case(tmp_path, model(nodes, inputs, {"w": noise(4, 4, 3, 3)}), inputs)


def replay(folder, *words):
    return subprocess.run(
        [folder / "replay.sh", *words], capture_output=True, text=True, check=True
    )


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_dump_holds_everything_and_replays_elsewhere(odd_case, device, tmp_path):
    flags = ["--exclude", "*2", "--precision=fp16", f"--strides={ODD}=100,1,20,4+1", "--check"]
    expected = odd_case.run(*flags, "--dump-dir", tmp_path / "dump", device=device)["y"]
    moved = (tmp_path / "dump").rename(tmp_path / "mo ved")
    odd_case.model.unlink()
    kinds = {it.suffix for it in moved.iterdir()}
    assert kinds >= ({".ll", ".s"} if device == "cpu" else {".cu", ".ptx", ".log"})
    assert "it is excluded" in (moved / "plan.txt").read_text()
    assert len((moved / "timings.txt").read_text().splitlines()) == len([*moved.glob("*.dfir")]) - 1
    assert "check passed" in replay(moved).stdout
    assert_close(np.load(moved / "replayed/y.npy"), expected, 0)
    assert "it is excluded" in replay(moved, "explain", "00-input.dfir").stdout
    assert not (moved / "odd").exists()


def test_the_environment_dumps_each_compilation_apart(tmp_path):
    case, env = Case(tmp_path, *small_conv()), {"DETFUSE_DUMP_DIR": str(tmp_path / "dumps")}
    detfuse("compile", case.model, "--arch=sm_75,sm_80", "-o", tmp_path / "kernels", env=env)
    assert sorted(it.name for it in (tmp_path / "dumps").iterdir()) == ["000", "001"]
    assert "for sm_80" in replay(tmp_path / "dumps/001").stdout
    assert "nothing was dumped" in case.call(env={"DETFUSE_DUMP_DIR": str(case.model)}).stderr


def test_a_failed_compilation_is_dumped_with_its_error(tmp_path):
    case = Case(tmp_path, *small_conv())
    case.refusal("--dump-dir", tmp_path / "dump", env={"DETFUSE_NVRTC": "none"})
    assert "needs NVRTC" in (tmp_path / "dump/error.txt").read_text()


def test_an_edited_dump_runs(tmp_path):
    proto, inputs = small_conv()
    before = Case(tmp_path, proto, inputs).run("--dump-dir", tmp_path / "dump")["y"]
    (last,) = (tmp_path / "dump").glob("*-lanes.dfir")
    last.write_text(last.read_text().replace("relu(", "abs("))
    after = Case(tmp_path, last, inputs).run("--check")["y"]
    assert after.min() > 0 and np.array_equal(after[before > 0], before[before > 0])


@pytest.mark.parametrize(
    ("body", "place", "words"),
    [
        ("%y = relu(%x\n  return %y", "3:3", 'expected ")"'),
        ('%"é" = tanh(%x)\t%y = relu(%z)\n  return %y', "2:29", "%z is not defined"),
        ("%y = reshape(%x) {shape=[m]}\n  return %y", "2:3", "no input has the extent m"),
        ("group pointwise lanes(3, 1) {\n %y = relu(%x) }\n  return %y", "3:2", "3 lanes"),
        (" " * 500 + "%y = nothing(%x) return %y", "2:508", "no op nothing"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_mistake_has_a_line_a_column_and_a_caret(body, place, words, newline, tmp_path):
    text = f"graph @g(%x: f32[4]) {{\n  {body}\n}}\n"
    (file := tmp_path / "m.dfir").write_text(text, newline=newline)
    first, shown, caret = detfuse("opt", file, status=1).stderr.splitlines()
    assert f"m.dfir:{place}: " in first and words in first and caret.strip() == "^"
    line, column = map(int, place.split(":"))
    assert shown[len(caret) - 1 :][:3] == text.split("\n")[line - 1][column - 1 :][:3]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.ids, self.links, self.text = set(), [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.ids += [value for name, value in attrs if name == "id"]
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_whole_and_stands_alone(tmp_path):
    path, inputs, _ = exported("mask_head.dynamo")
    case = Case(tmp_path, path, inputs)
    flags = [
        *case.inputs,
        "--arch=sm_80",
        "--precision=fp16",
        "--disable=lanes",
        "--exclude=*relu*",
    ]
    detfuse("explain", path, *flags, "--html", tmp_path / "page.html")
    page, facts = Page((tmp_path / "page.html").read_text()), case.explain(*flags[-3:])
    assert {"svg", "ins", "del"} <= page.tags and {f"#{it}" for it in page.ids} >= set(page.links)
    for kernel in facts["kernels"]:
        assert f"#{kernel['name']}" in page.links and all(it in page.text for it in kernel["guard"])
    assert facts["refusals"] and all(it["reason"] in page.text for it in facts["refusals"])
    assert all(it["name"] in page.text for it in facts["passes"]) and "__global__" in page.text


@pytest.mark.parametrize("target", ["--arch=sm_80", pytest.param("--isa=avx2", marks=needs_llvm)])
def test_the_page_opens_with_the_work_and_the_costliest_refusals(target, tmp_path):
    (file := tmp_path / "m.dfir").write_text("""graph @g(%x: f32[1,32,h,w]) {
      %few = random 1 0.1 : f32[8,32,1,1]  %many = random 2 0.1 : f32[64,32,5,5]
      %cheap = conv(%x, %few)  %dear = conv(%x, %many) {strides=[2,2]}
      %a = relu(%cheap)  %b = relu(%dear)  return %a, %b }""")
    np.save(x := tmp_path / "x.npy", noise(1, 32, 23, 23))
    words = [file, target, f"--input=x={x}", "--exclude=a", "--exclude=b", "--html"]
    summary = detfuse("explain", *words).stdout.split("<h2")[1]
    flops = 2 * 32 * (8 * 23 * 23 + 64 * 25 * 10 * 10)
    assert f"x[1,32,23,23] computes {flops / 1e6:.3g} MFLOP" in Page(summary).text
    kinds, kernels, refusals = (
        [Page(row).text for row in table.split("<tr>")[2:]]
        for table in summary.split("<table>")[1:]
    )
    shares = [float(re.search(r"B([\d.]+)%", row)[1]) for row in kinds]
    assert shares == sorted(shares, reverse=True) and abs(sum(shares) - 100) < 0.3
    assert "conv" in kernels[0] and "10.2 MFLOP" in kernels[0]
    assert [re.search(r'relu "(.)"1(.*?) kFLOP', it).groups() for it in refusals] == [
        ("b", "6.4"),
        ("a", "4.23"),
    ]


def test_names_stay_text_in_the_page(odd_case):
    page = Page(detfuse("explain", odd_case.model, "--arch=sm_80", "--html").stdout)
    assert "script" not in page.tags and "</script><b>" in page.text and "&amp;" in page.text


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_reads_the_dot_file(odd_case):
    text = detfuse("explain", odd_case.model, "--arch=sm_80", "--dot").stdout
    drawn = json.loads(subprocess.check_output(["dot", "-Tjson"], input=text, text=True))
    lines = [op["text"] for box in drawn["objects"] for op in box["_ldraw_"] if op["op"] == "T"]
    assert len(drawn["edges"]) == len(drawn["objects"]) - 1 == 3
    assert "conv, relu" in lines and any(it.endswith(ODD[-25:]) for it in lines)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_profile_has_each_kernels_work(device, tmp_path):
    case = Case(tmp_path, *small_conv())
    words = ["bench", case.model, *case.inputs, "--device", device, "--profile"]
    conv = json.loads(detfuse(*words, "--json").stdout)["kernels"][-1]
    elements = 8 * 6 * 7
    assert conv["flops"] == elements * (2 * 8 * 9 + 2)
    assert conv["bytes"] == 4 * (2 * elements + 8 * 8 * 9 + 8)
    assert conv["gflops"] == pytest.approx(conv["flops"] / conv["ms"] / 1e6)
    assert re.search(rf"GFLOP/s +GB/s.*{conv['name']} ", detfuse(*words).stdout, re.S)


def test_strides_reach_the_kernels(tmp_path):
    case = Case(tmp_path, *small_conv())
    odd = ["--strides=x=800,-100,14,2+1", "--strides=y=400,1,64,8"]
    assert_close(case.run(*odd, "--separate-buffers")["y"], case.run()["y"])
    assert "fallback" in {it["runs"] for it in case.explain(*odd, "--native-edges")["kernels"]}
    for flag, words in [
        ("z=1", 'no input or output "z"'),
        ("x=1,1", "4 axes"),
        ("x=1,1,1,1", "one place"),
        ("y=1,1,1,1", "overlap"),
    ]:
        assert words in case.call(f"--strides={flag}", status=1, device=DEVICE).stderr


def test_a_dump_keeps_fortran_order_and_takes_other_verbs_and_flags(tmp_path):
    proto, inputs = small_conv()
    case, dump = Case(tmp_path, proto, {"x": np.asfortranarray(inputs["x"])}), tmp_path / "dump"
    expected = case.run("--dump-dir", dump, "--separate-buffers")["y"]
    assert "--strides=x=1,1,8,48" in (dump / "replay.sh").read_text()
    assert "group" in replay(dump, "opt", "00-input.dfir").stdout
    replay(dump, "run", "05-cse.dfir", "--output-dir=again", "--device=ref")
    assert_close(np.load(dump / "again/y.npy"), expected)


def test_a_new_dump_replaces_the_old_but_never_its_own_model(tmp_path):
    proto, inputs = small_conv()
    case, dump = Case(tmp_path, proto, inputs), tmp_path / "dump"
    case.refusal("--dump-dir", dump, env={"DETFUSE_NVRTC": "none"})
    (dump / "notes.txt").write_text("mine")
    case.call("--dump-dir", dump)
    assert not (dump / "error.txt").exists() and (dump / "notes.txt").exists()
    assert "overwrite" in detfuse("opt", dump / "05-cse.dfir", "--dump-dir", dump, status=1).stderr
