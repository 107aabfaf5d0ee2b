"""The user decides what is compiled."""

import json

import numpy as np
import pytest
from cli_harness import Case, assert_close, detfuse, model, node, noise

X = {"x": noise(1, 8, 6, 6)}
W = {"w": noise(8, 8, 1, 1)}
NODES = [
    node("Conv", "x,w", "a", name="/stem/Conv"),
    node("Relu", "a", "b", name="/stem/Relu"),
    node("Conv", "b,w", "c", name="/head/Conv"),
    node("Tanh", "c", name="/head/Tanh"),
]


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path, model(NODES, X, W), X)


@pytest.mark.parametrize(
    "flag, kernels",
    [
        ("--exclude=/stem/*", "conv; relu; conv tanh"),
        ("--exclude=/head/Tanh", "conv relu; conv; tanh"),
        ("--disable=fuse,prologue", "conv; relu; conv; tanh"),
    ],
)
def test_leaving_out(flag, kernels, case):
    assert "; ".join(" ".join(kernel["ops"]) for kernel in case.kernels(flag)) == kernels
    assert_close(case.run(flag)["y"], case.run(device="ref")["y"])


def test_a_disabled_family_gives_way_to_the_next(case):
    assert {kernel["kind"] for kernel in case.kernels("--disable=conv_tiled")} == {"conv_general"}


@pytest.mark.parametrize("device", ["ref", "sim"])
@pytest.mark.parametrize(
    "flag, near",
    [
        ("--exclude=/haed/*", '"/head/'),
        ("--disable=sibling_conv", '"sibling-convs"'),
        ("--from=bb", '"b"'),
        ("--to=yy", '"y"'),
    ],
)
def test_a_name_that_matches_nothing(flag, near, device, case):
    assert f"nearest are {near}" in case.refusal(flag, device=device)


@pytest.mark.parametrize("as_text", [False, True])
def test_two_halves_give_the_whole(as_text, case, tmp_path):
    whole = case.run()["y"]
    if as_text:
        detfuse("opt", case.model, "--passes=none", "-o", tmp_path / "model.dfir")
        case.model = tmp_path / "model.dfir"
    cut = "1" if as_text else "b"
    middle = {cut: case.run(f"--to={cut}")[cut]}
    assert_close(Case(tmp_path, case.model, middle).run(f"--from={cut}")["y"], whole)


@pytest.fixture
def detector(tmp_path):
    nodes = [
        node("Hardmax", "image", "x", name="first"),
        *NODES,
        node("Atan", "y", "e", name="second"),
        node("Relu", "e", "r"),
        node("Atan", "r", "out", name="third"),
    ]
    return Case(tmp_path, model(nodes, {"image": X["x"]}, W, outputs=["out"]), {"image": X["x"]})


def test_one_message_lists_every_unsupported_op(detector):
    said = detector.refusal()
    assert said.count("detfuse:") == 1 and all(
        word in said for word in ("Hardmax", "Atan", "second")
    )


def test_those_inside_a_branch_too(tmp_path):
    branch = model([node("Atan", "h", "inner")], {}, outputs=["inner"]).graph
    nodes = [node("Hardmax", "x", "h"), node("If", "h", then_branch=branch, else_branch=branch)]
    assert "Atan is not supported" in Case(tmp_path, model(nodes, X), X).refusal()


def test_explain_shows_parts_that_do_compile(detector, tmp_path):
    told = json.loads(detfuse("explain", detector.model, "--json", status=1).stdout)
    assert [(it["nodes"], it["from"], it["to"]) for it in told["parts"]] == [(4, ["x"], ["y"])]
    assert 'Atan node "second" (and 1 more): it is not supported' in told["left"]
    assert "--from=x --to=y" in detfuse("explain", detector.model, status=1).stdout
    y = Case(tmp_path, detector.model, X).run("--from=x", "--to=y")["y"]
    mix = W["w"][..., 0, 0]
    hidden = np.maximum(np.einsum("kc,nchw->nkhw", mix, X["x"]), 0)
    assert_close(y, np.tanh(np.einsum("kc,nchw->nkhw", mix, hidden)))
