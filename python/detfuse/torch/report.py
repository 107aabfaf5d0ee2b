"""`explain`: what was compiled, what was left, and why."""

import textwrap
from collections import Counter

from torch import nn

from .._reports import InvalidError
from .modules import Forward, optimized
from .nodes import Kind, Node
from .variant import NothingToCompile, Variant


class Explanation(str):
    """The text. `compiled` has the plans of each compiled module, and `left` the reason for each
    other module that was called, both by path."""

    compiled: dict[str, list[str]]
    left: dict[str, str]


def _verb(node: Node) -> str:
    return node.verb.strip("_")


def describe(variant: Variant, kernels: bool) -> list[str]:
    lines = []
    for part in variant.program.parts:
        text, counts = part.model.explain(), Counter(map(_verb, part.nodes))
        target = text.partition(":")[0].removeprefix("Kernels ")
        size = sum(line.startswith("  k") for line in text.splitlines())
        ops = ", ".join(f"{count} {verb}" for verb, count in counts.most_common())
        lines.append(f"{size} kernel{'s' * (size != 1)} {target}, from {ops}")
        lines += textwrap.indent(text, "  ").splitlines() if kernels else []
    nodes = [step for step in variant.program.steps if isinstance(step, Node)]
    light = "it is too little work to compile by itself"
    left = Counter((_verb(it), variant.left.get(it, light)) for it in nodes if it.kind is Kind.OP)
    lines += [f"PyTorch runs {count} {verb}: {why}" for (verb, why), count in left.items()]
    excluded = dict.fromkeys(it.source for it in nodes if it.kind is Kind.EXCLUDED)
    return lines + [f"PyTorch runs {path}: it is excluded" for path in excluded]


def explain(model: nn.Module, *, kernels: bool = False) -> Explanation:
    """Tells what an optimized model, or a submodule of one, has compiled in its calls so far.

    With `kernels`, each plan's kernels, guards and refusals follow it.
    """
    if not isinstance(vars(model).get("forward"), Forward) and model in optimized:
        model = optimized[model]() or model
    root = vars(model).get("forward")
    if not isinstance(root, Forward):
        raise InvalidError("explain takes a model that detfuse.torch.optimize returned")
    compiled: dict[str, list[str]] = {}
    left: dict[str, str] = {}
    above, below = ["Compiled:"], ["Left to PyTorch:"]
    for forward in (vars(module).get("forward") for module in model.modules()):
        if not isinstance(forward, Forward):
            continue
        name = f"  {forward.path or '(the model)'} [{type(forward.module).__name__}]"
        if forward.variants:
            parts = [part for variant in forward.variants for part in variant.program.parts]
            compiled[forward.path] = [part.model.explain() for part in parts]
            above += [
                name,
                *(f"    {line}" for it in forward.variants for line in describe(it, kernels)),
            ]
        if reason := _reason(forward):
            left[forward.path] = reason
            # Echoes of the model's own obstacle, and lone activations, would bury the rest.
            repeats = (
                forward.obstacle
                and root.obstacle
                and forward.obstacle.advice == root.obstacle.advice
            )
            trivial = isinstance(forward.verdict, NothingToCompile) and forward.whole
            if forward is root or not (repeats or trivial):
                below.append(f"{name}: {reason}")
    lines = [line for section in (above, below) if section[1:] for line in section]
    if not (compiled or _reason(root)):
        lines.insert(0, "Nothing is compiled yet: each part is compiled when it is first called.")
    explanation = Explanation("\n".join(lines))
    explanation.compiled, explanation.left = compiled, left
    return explanation


def _reason(forward: Forward) -> str:
    if forward.excluded:
        return "it is excluded"
    return str(forward.verdict or (forward.obstacle.reason if forward.obstacle else ""))
