"""A model that is refused: the reasons come first, and each flag that is suggested works."""

import json
import shlex
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from cli_harness import BUILD, Case, detfuse, model, node, noise
from onnx import TensorProto, helper

X = {"x": noise(1, 16, 8, 8)}
WEIGHTS = {"w": noise(16, 16, 1, 1), "pads": np.int64([0, 0, 1, 1] * 2)}
ODD = "it's <script>$(a), b</script>"


def foreign(inputs, output):
    return helper.make_node("Paste", inputs, [output], name="paste", domain="lab")


def detector(masks="masks"):
    """Like Mask R-CNN, it pastes padded masks at places that follow from one of its outputs."""
    nodes = [
        node("Conv", "x,w", "boxes"),
        node("Conv", "boxes,w", masks),
        helper.make_node("Pad", [masks, "pads"], ["padded"]),
        node("Floor", "boxes", "places"),
        node("Shape", "x", "size"),
        foreign(["padded", "places", "size"], "pasted"),
        node("Relu", "pasted"),
    ]
    return model(nodes, X, WEIGHTS, outputs=["boxes", "y"])


def suggested(said):
    """The flags of each suggestion, as a shell would pass them on."""
    return [shlex.split(line) for line in said.splitlines() if line.startswith(("  --", "  '--"))]


@pytest.mark.parametrize("verb", ["run", "compile", "explain"])
def test_the_reasons_come_first_and_then_the_flags(tmp_path, verb):
    case = Case(tmp_path, detector(), X)
    rest = {"run": [*case.inputs, "--output-dir", case.out], "compile": ["-o", case.out]}
    words = [BUILD / "detfuse", verb, case.model, "--arch=sm_80", *rest.get(verb, [])]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    said = done.stdout
    assert done.returncode == 1 and said.startswith("detfuse: ") and said.count("detfuse: ") == 1
    assert said.index("Paste is not supported") < said.index("--to=") < said.index("provider")
    assert suggested(said) == [["--to=boxes", "--to=masks"]]


def test_a_suggested_cut_runs_whatever_its_names_hold(tmp_path):
    case = Case(tmp_path, detector(ODD), X)
    [flags] = suggested(case.refusal(device="ref"))
    assert flags == ["--to=boxes", f"--to={ODD}"] and len(case.run(*flags, device="ref")) == 2


def test_no_flag_is_suggested_that_a_terminal_would_obey(tmp_path):
    said = Case(tmp_path, detector("a\x1b[2J"), X).refusal(device="ref")
    assert "\x1b" not in said and "provider" in said


def test_what_follows_a_refused_node_is_suggested(tmp_path):
    proto = model([foreign(["x"], "t"), node("Conv", "t,w")], X, WEIGHTS)
    case = Case(tmp_path, proto, {})
    assert suggested(case.refusal(device="ref")) == []  # Nothing tells the type of "t".
    proto.graph.value_info.append(
        helper.make_tensor_value_info("t", TensorProto.FLOAT, [1, 16, 8, 8])
    )
    [flags] = suggested(Case(tmp_path, proto, {}).refusal(device="ref"))
    assert flags == ["--from=t"]
    assert Case(tmp_path, proto, {"t": X["x"]}).run(*flags, device="ref")["y"].shape == (
        1,
        16,
        8,
        8,
    )


def test_a_fixed_size_is_suggested_where_it_helps(tmp_path):
    """The axis that it sums is one of its extents."""
    nodes = [node("Shape", "x", "axes", start=2, end=3), node("ReduceSum", "x,axes")]
    inputs = {"x": noise(1, 4, 2, 5)}
    case = Case(tmp_path, model(nodes, inputs, shapes={"x": ["n", 4, "h", "w"]}), inputs)
    [flags] = suggested(case.refusal(device="ref"))
    assert flags == ["--shape=x=1,4,2,5"] and case.run(*flags, device="ref")["y"].shape == (
        1,
        4,
        1,
        5,
    )


def test_a_fault_of_the_flags_gets_no_advice(tmp_path):
    case = Case(tmp_path, detector(), {})
    done = detfuse("explain", case.model, "--to=boxes", "--exclude=none", status=1)
    assert done.stderr.count("\n") == 1 and done.stdout == ""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.ids, self.links, self.text = set(), set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.ids |= {f"#{value}" for name, value in attrs if name == "id"}
        self.links |= {value for name, value in attrs if name == "href"}

    def handle_data(self, data):
        self.text += data


def test_the_page_draws_the_parts_and_the_host(tmp_path):
    nodes = [node("Conv", "x,w", ODD), foreign([ODD], "t"), node("Conv", "t,w")]
    proto = model(nodes, X, WEIGHTS)
    proto.graph.value_info.append(
        helper.make_tensor_value_info("t", TensorProto.FLOAT, [1, 16, 8, 8])
    )
    path = Case(tmp_path, proto, {}).model
    detfuse("explain", path, "--html", tmp_path / "page.html", status=1)
    page = Page((tmp_path / "page.html").read_text())
    told = json.loads(detfuse("explain", path, "--json", status=1).stdout)
    assert "svg" in page.tags and "script" not in page.tags
    assert {"#part1", "#part2", "#host"} <= page.links <= page.ids
    assert page.text.index(told["reason"]) < page.text.index("must run Paste")
    assert all(line in page.text for line in told["left"])
    assert f"--from=x {shlex.quote(f'--to={ODD}')}".replace('"\'"', "\\'") in page.text
    arrows = [
        line.strip()
        for line in detfuse("explain", path, "--dot", status=1).stdout.splitlines()
        if "->" in line
    ]
    assert arrows == [f"n{i} -> n{i + 1};" for i in range(4)]


@pytest.mark.parametrize("cut", ["--to=zeros", "--from=found"])
def test_a_text_may_be_cut_before_or_after_a_count(tmp_path, cut):
    """Only the count of `found` leads to `zeros`."""
    nodes = [node("NonZero", "x", "where"), node("Transpose", "where", "found")]
    nodes += [node("Shape", "found", "size"), node("ConstantOfShape", "size", "zeros")]
    nodes += [node("Cast", "found", "real", to=TensorProto.FLOAT), node("Add", "real,zeros")]
    x = {"x": np.float32([0, 3, 0, 5])}
    source = Case(tmp_path, model(nodes, x, outputs=["y", "zeros", "found"]), {}).model
    detfuse("opt", source, "--passes=none", "-o", tmp_path / "g.dfir")
    inputs = x if cut == "--to=zeros" else {"found": np.int64([[1], [3]])}
    got = Case(tmp_path, tmp_path / "g.dfir", inputs).run(cut, device="ref")
    assert got["zeros"].tolist() == [[0], [0]] and ("y" not in got or got["y"].sum() == 4)
