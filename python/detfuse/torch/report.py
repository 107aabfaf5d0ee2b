"""`explain`: what was compiled, what was left, and why."""

import textwrap
from collections import Counter

from torch import nn

from .._reports import InvalidError
from .capture.nodes import Kind, Node
from .rules.lowering import VIEWED
from .session import MethodDispatcher, ModuleDispatcher
from .specialisation import NothingToCompile, Specialisation
from .twin import original_of, sessions


class Explanation(str):
    """The text. `compiled` has the plans of each compiled module or method, and `left` the reason
    for each other that was called, both by path."""

    compiled: dict[str, list[str]]
    left: dict[str, str]


def _verb(node: Node) -> str:
    return node.verb.strip("_")


def describe(specialisation: Specialisation, kernels: bool) -> list[str]:
    lines = []
    for part in specialisation.program.parts:
        text, counts = part.model.explain(), Counter(map(_verb, part.nodes))
        target = text.partition(":")[0].removeprefix("Kernels ")
        size = sum(line.startswith("  k") for line in text.splitlines())
        ops = ", ".join(f"{count} {verb}" for verb, count in counts.most_common())
        lines.append(f"{size} kernel{'s' * (size != 1)} {target}, from {ops}")
        lines += textwrap.indent(text, "  ").splitlines() if kernels else []
    nodes = [step for step in specialisation.program.steps if isinstance(step, Node)]
    light = "it is too little work to compile by itself"
    kept = [it for it in nodes if it.kind is Kind.OP and not it.excluded]
    kept = [it for it in kept if specialisation.left.get(it) != VIEWED]  # They cost nothing.
    left = Counter((_verb(it), specialisation.left.get(it, light)) for it in kept)
    lines += [f"PyTorch runs {count} {verb}: {why}" for (verb, why), count in left.items()]
    excluded = dict.fromkeys(it.source for it in nodes if it.excluded)
    return lines + [f"PyTorch runs {path}: it is excluded" for path in excluded]


def _dispatchers(model: nn.Module) -> list[ModuleDispatcher]:
    """Those of a twin's own session or, for a plain module, of the latest that has it."""
    for session in [sessions[id(model)]] if id(model) in sessions else [*sessions.values()][::-1]:
        session.list_modules()
        known, module = session.dispatchers, original_of(model)
        if module is session.model:
            return list(known.values())
        if id(module) in known:
            return [known[id(it)] for it in module.modules()]
    raise InvalidError("explain takes a model that detfuse.torch.optimize returned")


def explain(model: nn.Module, *, kernels: bool = False) -> Explanation:
    """Tells what an optimized model, or a submodule of one, has compiled in its calls so far.

    With `kernels`, each plan's kernels, guards and refusals follow it.
    """
    dispatchers = _dispatchers(model)
    root = dispatchers[0]
    excluded = [it.module for it in dispatchers if it.excluded]
    hidden = {id(it) for top in excluded for it in top.modules() if it is not top}
    compiled: dict[str, list[str]] = {}
    left: dict[str, str] = {}
    above, below = ["Compiled:"], ["Left to PyTorch:"]
    units: list[ModuleDispatcher | MethodDispatcher] = []
    for owner in dispatchers:
        methods = () if owner.excluded else owner.methods.values()
        units += [owner, *(it for it in methods if it.specialisations or not _is_idle(it))]
    for dispatcher in units:
        if id(dispatcher.module) in hidden:
            continue
        name = f"  {dispatcher.path or '(the model)'} [{type(dispatcher.module).__name__}]"
        if made := dispatcher.specialisations:
            parts = [part for it in made for part in it.program.parts]
            compiled[dispatcher.path] = [part.model.explain() for part in parts]
            above += [name, *(f"    {line}" for it in made for line in describe(it, kernels))]
        if reason := _reason(dispatcher):
            left[dispatcher.path] = reason
            # Echoes of the model's own obstacle, and lone activations, would bury the rest.
            repeats = (
                dispatcher.obstacle
                and root.obstacle
                and dispatcher.obstacle.advice == root.obstacle.advice
            )
            trivial = _is_idle(dispatcher) and dispatcher.whole
            if dispatcher is root or not (repeats or trivial):
                below.append(f"{name}: {reason}")
    if id(model) in sessions and sessions[id(model)].suppressor.plans:
        above += ["  torchvision's batched_nms", "    1 plan in place of its loop over classes"]
    lines = [line for section in (above, below) if section[1:] for line in section]
    if not (compiled or _reason(root)):
        lines.insert(
            0, "Nothing is compiled yet: a call of the optimized model compiles its parts."
        )
    explanation = Explanation("\n".join(lines))
    explanation.compiled, explanation.left = compiled, left
    return explanation


def _is_idle(dispatcher: ModuleDispatcher | MethodDispatcher) -> bool:
    return isinstance(dispatcher.verdict, NothingToCompile)


def _reason(dispatcher: ModuleDispatcher | MethodDispatcher) -> str:
    if isinstance(dispatcher, ModuleDispatcher) and dispatcher.excluded:
        return "it is excluded"
    return str(dispatcher.verdict or (dispatcher.obstacle.reason if dispatcher.obstacle else ""))
