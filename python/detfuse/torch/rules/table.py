"""Which of PyTorch's functions can be lowered, and by what."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .builder import Operand, require

Lower = TypeVar("Lower", bound=Callable[..., Any])

# Each takes a builder, and then the function's own arguments.
RULES: dict[str, Callable[..., Any]] = {}
HEAVY_OPS: set[str] = set()  # The functions that are worth compiling by themselves.


def rule(names: str, heavy: bool = False, **bound: Any) -> Callable[[Lower], Lower]:
    """A name without a dot stands for the function in `torch`, `F` and `Tensor`. A rule that serves
    several functions tells them apart by its `bound` arguments."""

    def register(lower: Lower) -> Lower:
        for name in names.split():
            for space in [""] if "." in name else ["torch.", "F.", "Tensor."]:
                RULES[space + name] = functools.partial(lower, **bound)
                if heavy:
                    HEAVY_OPS.add(space + name)
        return lower

    return register


def alias(name: str, verb: str) -> None:
    """Gives `name` the rule of PyTorch's function of that verb."""
    known = next(it + verb for it in ("torch.", "F.") if it + verb in RULES)
    rule(name, heavy=known in HEAVY_OPS)(RULES[known])


def pair(value: int | Sequence[int]) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    require(all(type(it) is int for it in values), "its window depends on a size")
    return values * 2 if len(values) == 1 else values


def axis_of(x: Operand, dim: int, extra: int = 0) -> int:
    require(type(dim) is int and x.rank + extra > 0, "it has no such axis")
    return dim % (x.rank + extra)
