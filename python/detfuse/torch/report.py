"""`explain`: what was compiled, what was left, and why."""

import textwrap
from collections import Counter
from typing import Any

from torch import nn

from .._reports import InvalidError
from .capture.nodes import Kind, Node
from .capture.script import is_module
from .costs import percent
from .dispatch import Dispatcher
from .meter import Meter
from .module_dispatch import MethodDispatcher, ModuleDispatcher
from .rules.lowering import VIEWED
from .session import Session
from .specialisation import NothingToCompile, Specialisation
from .twin import original_of, sessions


class Explanation(str):
    """The text. `compiled` has the plans of each compiled module or method, and `left` the reason
    for each other that was called, both by path, the costliest first. `share` is the part of the
    multiply-adds that is compiled, from 0 to 1, or None before the first call."""

    compiled: dict[str, list[str]]
    left: dict[str, str]
    share: float | None


def _verb(node: Node) -> str:
    return node.verb.strip("_")


def describe(specialisation: Specialisation, kernels: bool) -> list[str]:
    lines = []
    for part in specialisation.program.parts:
        text, counts = part.model.explain(), Counter(map(_verb, part.nodes))
        target = text.partition(":")[0].removeprefix("Kernels ")
        target = target if target.startswith("for sm_") else "for the CPU"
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


def _called(session: Session) -> Session:
    """One that was never called may have a copy that was, as `YOLO.predict` makes one."""
    copies = (_called(copy) for it in session.copies[::-1] if (copy := it()))
    return session if session.meter else next((it for it in copies if it.meter), session)


def _find(model: nn.Module) -> tuple[Session, list[ModuleDispatcher]]:
    """A twin's own session or, for a plain module, the latest that has it, with its dispatchers."""
    for session in [sessions[id(model)]] if id(model) in sessions else [*sessions.values()][::-1]:
        if (module := original_of(model)) is session.model:
            (session := _called(session)).list_modules()
            return session, list(session.dispatchers.values())
        session.list_modules()
        if id(module) in (known := session.dispatchers):
            return session, [known[id(it)] for it in module.modules()]
    raise InvalidError("explain takes a model that detfuse.torch.optimize returned")


def _amount(count: int) -> str:
    units = (it for it in ((10**9, " billion"), (10**6, " million")) if count >= it[0])
    return next((f"{count / unit:.3g}{name}" for unit, name in units), f"{count:,}")


def _headline(meter: Meter | None, compiled: bool) -> str:
    if not meter:
        return (
            ""
            if compiled
            else "Nothing is compiled yet: a call of the optimized model compiles its parts."
        )
    if not meter.total:
        return "No conv, linear layer or matrix product ran whose multiply-adds can be counted."
    share = percent(meter.compiled, meter.total)
    return (
        f"{share} of the model's multiply-adds are compiled, of {_amount(meter.total)} in a call."
    )


def _between(meter: Meter | None, unit: Dispatcher) -> Counter[Node]:
    """The multiply-adds of the ops that PyTorch runs between its plans."""
    steps = (step for it in unit.specialisations for step in it.program.steps)
    return Counter(
        {
            it: meter.between[it]
            for it in steps
            if meter and it in meter.between and isinstance(it, Node)
        }
    )


def _costs(meter: Meter | None, shown: list[Any]) -> dict[Any, list[int]]:
    """The multiply-adds and the elements that PyTorch computes for each, with those of the modules
    inside it that are not shown."""
    costs, by_path = {it: [0, 0] for it in shown}, {it.path: it for it in shown}
    for owner in meter.owners if meter else ():
        steps = owner.path.split(".")
        paths = (".".join(steps[:count]) for count in range(len(steps), -1, -1))
        if meter and (nearest := next((by_path[it] for it in paths if it in by_path), None)):
            costs[nearest][0] += meter.left[owner] - _between(meter, owner).total()
            costs[nearest][1] += meter.elements[owner]
    for node, count in meter.between.items() if meter else ():
        if node.excluded and node.source in by_path:
            costs[by_path[node.source]][0] += count
    return costs


def explain(model: nn.Module, *, kernels: bool = False) -> Explanation:
    """Tells what an optimized model, or a submodule of one, has compiled in its calls so far.

    With `kernels`, each plan's kernels, guards and refusals follow it.
    """
    session, dispatchers = _find(model)
    root, meter, whole = dispatchers[0], session.meter, dispatchers[0].module is session.model
    excluded = [it.module for it in dispatchers if it.excluded]
    hidden = {id(it) for top in excluded for it in top.modules() if it is not top}
    units: list[Dispatcher] = []
    for owner in (it for it in dispatchers if id(it.module) not in hidden):
        methods = () if owner.excluded else owner.methods.values()
        units += [
            owner,
            *owner.spans,
            *(it for it in methods if it.specialisations or not _is_idle(it)),
        ]
    units += session.functions if whole else []
    compiled: dict[str, list[str]] = {}
    above = ["Compiled:"]
    for unit in (it for it in units if it.specialisations):
        made = unit.specialisations
        compiled[unit.path] = [part.model.explain() for it in made for part in it.program.parts]
        above += [_title(unit), *(f"    {line}" for it in made for line in describe(it, kernels))]
    if whole and session.suppressor.plans:
        above += ["  torchvision's batched_nms", "    1 plan in place of its loop over classes"]

    # A module inside a plan is no longer called, so its obstacle is that of an earlier call.
    serving = (it.module for it in dispatchers if it.served and not it.obstacle)
    taken = {id(it) for top in serving for it in top.modules()}
    stale = {it for it in dispatchers if id(it.module) in taken} - (
        meter.owners if meter else set()
    )
    reasons = {it: reason for it in units if (reason := _reason(it, it in stale))}
    # Echoes of the model's own obstacle, and lone activations, would bury the rest.
    shown = [
        it for it in reasons if it is root or not (_echoes(it, root) or _is_trivial(it, meter))
    ]
    costs = _costs(meter, shown + [it for it in units if it.specialisations and it not in shown])
    shown.sort(key=costs.__getitem__, reverse=True)
    rows = [(costs[it][0], _title(it), reasons[it]) for it in shown]
    rows += [row for it in units for row in _ops_left(meter, it)]
    below = ["Left to PyTorch, the costliest first:"]
    for cost, title, reason in sorted(rows, key=lambda row: -row[0]):
        share = f", {percent(cost, meter.total)}" if meter and cost else ""
        below.append(f"{title}{share}: {reason}")
    lines = [_headline(meter, bool(compiled or reasons))]
    if id(model) in sessions and session is not sessions[id(model)]:
        lines.append("The model itself was not called. This tells of its latest copy that was.")
    lines += [line for section in (above, below) if section[1:] for line in section]
    explanation = Explanation("\n".join(filter(None, lines)))
    explanation.compiled = compiled
    explanation.left = {it.path: reasons[it] for it in (*shown, *reasons)}
    explanation.share = None
    if meter:
        explanation.share = meter.compiled / meter.total if meter.total else float(bool(compiled))
    return explanation


def _ops_left(meter: Meter | None, unit: Dispatcher) -> list[tuple[int, str, str]]:
    """The cost, title and reason for each op with multiply-adds that its plans leave."""
    costs = Counter[tuple[str, str]]()
    for made in unit.specialisations:
        for node, count in _between(meter, unit).items():
            if node in made.left and not node.excluded:
                costs[_verb(node), made.left[node]] += count
    return [(it, f"  {verb} in {_title(unit).strip()}", why) for (verb, why), it in costs.items()]


def _title(unit: Dispatcher) -> str:
    if not isinstance(unit, ModuleDispatcher | MethodDispatcher):
        return f"  {unit.path}"
    kind = getattr(unit.module, "original_name", None) if is_module(unit.module) else None
    return f"  {unit.path or '(the model)'} [{kind or type(unit.module).__name__}]"


def _echoes(unit: Dispatcher, root: Dispatcher) -> bool:
    return bool(unit.obstacle and root.obstacle and unit.obstacle.advice == root.obstacle.advice)


def _is_trivial(unit: Dispatcher, meter: Meter | None) -> bool:
    return _is_idle(unit) and unit.whole and not (meter and meter.left[unit])


def _is_idle(dispatcher: Dispatcher) -> bool:
    return isinstance(dispatcher.verdict, NothingToCompile)


def _reason(unit: Dispatcher, stale: bool) -> str:
    if isinstance(unit, ModuleDispatcher) and unit.excluded:
        return "it is excluded"
    return str(unit.verdict or (unit.obstacle.reason if unit.obstacle and not stale else ""))
