"""Which of PyTorch's functions can be lowered, and by what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from .builder import Operand, require

Lower = TypeVar("Lower", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]  # Takes a builder, and then the function's own arguments.
    heavy: bool  # Whether it is worth compiling by itself.


RULES: dict[str, Rule] = {}


def rule(names: str, heavy: bool = False) -> Callable[[Lower], Lower]:
    """A name without a dot stands for the function in `torch`, `F` and `Tensor`."""

    def register(lower: Lower) -> Lower:
        for name in names.split():
            spaces = [""] if "." in name else ["torch.", "F.", "Tensor."]
            RULES.update({space + name: Rule(lower, heavy) for space in spaces})
        return lower

    return register


def is_heavy(name: str) -> bool:
    return name in RULES and RULES[name].heavy


def pair(value: int | Sequence[int]) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    require(all(type(it) is int for it in values), "its window depends on a size")
    return values * 2 if len(values) == 1 else values


def axis_of(x: Operand, dim: int, extra: int = 0) -> int:
    require(type(dim) is int and x.rank + extra > 0, "it has no such axis")
    return dim % (x.rank + extra)
