"""Nested arguments and results, taken apart and put together again."""

import enum
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

MAX_DEPTH = 16


class Untraceable(BaseException):
    """Ends a trace, with the reason. The traced code's own handlers must not catch it."""


class Branch(NamedTuple):
    kind: Any
    keys: tuple[Any, ...]  # A dict's.
    names: tuple[str, ...]  # Of its attributes, which follow its items among the children.
    children: tuple[Any, ...]


class Fixed:
    """What is neither a leaf nor holds one."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        if type(other) is not Fixed or type(self.value) is not type(other.value):
            return False
        plain = isinstance(self.value, int | float | str | torch.device)
        return self.value is other.value or (plain and self.value == other.value)


def is_record(value: Any) -> bool:
    """Whether its attributes are all that there is to it."""
    kind = type(value)
    if not hasattr(value, "__dict__") or callable(value) or isinstance(value, enum.Enum):
        return False
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return True
    package = kind.__module__.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("torch", "numpy")


def flatten(tree: Any, is_leaf: Callable[[Any], bool], leaves: list[Any], depth: int = 0) -> Any:
    """Adds to `leaves`, and returns the rest: a structure that can be compared."""
    if is_leaf(tree):
        leaves.append(tree)
        return None
    keys = tuple(tree) if isinstance(tree, dict) else ()
    if isinstance(tree, dict | list | tuple):
        items = list(tree.values() if isinstance(tree, dict) else tree)
    elif isinstance(tree, slice):
        items = [tree.start, tree.stop, tree.step]
    elif is_record(tree):
        items = []
    else:
        return Fixed(tree)
    if depth > MAX_DEPTH:
        raise Untraceable("its arguments or results are nested too deeply")
    attributes = getattr(tree, "__dict__", {})
    children = [flatten(it, is_leaf, leaves, depth + 1) for it in (*items, *attributes.values())]
    return Branch(type(tree), keys, tuple(attributes), tuple(children))


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if type(structure) is Fixed:
        return structure.value
    kind, keys, names, children = structure
    values = [unflatten(child, leaves) for child in children]
    items = values[: len(values) - len(names)]
    if kind is slice or hasattr(kind, "_fields") and issubclass(kind, tuple):
        return kind(*items)
    if kind is torch.Size and not all(isinstance(item, int) for item in items):
        return tuple(items)
    if issubclass(kind, tuple | list):
        tree = kind(items)
    else:
        tree = kind.__new__(kind)
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(tree, key, item)
    if names:
        vars(tree).update(zip(names, values[len(items) :], strict=True))
    return tree


def flatten_results(result: Any, leaves: list[Any]) -> Any:
    """Its numbers are leaves too, since they may follow from a tensor's values."""

    def is_leaf(item: Any) -> bool:
        holds = isinstance(item, dict | list | tuple) or is_record(item)
        return isinstance(item, torch.Tensor) or not (holds or item is None)

    return flatten(result, is_leaf, leaves)
