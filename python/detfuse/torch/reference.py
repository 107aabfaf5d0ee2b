"""Prints docs/pytorch-functions.md from the table of rules."""

import sys
from collections import defaultdict
from collections.abc import Iterable

from .capture.equivalents import EQUIVALENTS
from .rules import aten
from .rules.lowering import RULES
from .rules.table import HEAVY_OPS

HEAD = """# PyTorch functions that are compiled

`python -m detfuse.torch.reference` writes this page from the table of rules.

A name stands for the function in `torch`, the one in `torch.nn.functional` and the method of a
tensor, wherever PyTorch has them, and also for the form that works in place. A function in
**bold** is worth a plan by itself. The others are compiled where they lie beside such a function.

A rule may decline some arguments, such as a bicubic resize. PyTorch then runs that call, and
[`explain`](pytorch.md#explain) gives the reason."""
OWN_SPACES = "torch", "F", "Tensor"


def _listed(names: Iterable[tuple[str, bool]]) -> str:
    return ", ".join(f"**`{it}`**" if heavy else f"`{it}`" for it, heavy in sorted(set(names)))


def page() -> str:
    topics: dict[str, list[tuple[str, bool]]] = defaultdict(list)
    operators: dict[str, list[tuple[str, bool]]] = defaultdict(list)
    for name, rule in RULES.items():
        space, _, verb = name.rpartition(".")
        home = sys.modules[rule.func.__module__]  # type: ignore[attr-defined]
        if space in OWN_SPACES and home is not aten:  # That one repeats the names of some norms.
            topics[str(home.__doc__).rstrip(".")].append((verb, name in HEAVY_OPS))
        elif space not in OWN_SPACES and "." not in space:
            operators[f"`torch.ops.{space}`"].append((verb, name in HEAVY_OPS))
    known = sorted(it for it in EQUIVALENTS if isinstance(it, str))
    sections = [
        HEAD,
        "## Functions",
        "\n".join(f"- {topic}: {_listed(names)}" for topic, names in sorted(topics.items())),
        "## Operators",
        "TorchScript calls those of `aten`.",
        "\n".join(f"- {space}: {_listed(names)}" for space, names in sorted(operators.items())),
        "## Functions of other frameworks",
        "Each of these has a built-in [equivalent](frameworks.md#extension-ops).",
        "\n".join(f"- `{name}`" for name in known),
    ]
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(page())
