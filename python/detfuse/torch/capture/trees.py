"""Nested arguments and results, taken apart and put together again without running their code."""

import enum
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch

MAX_DEPTH = 16
# The size of an instance that holds nothing but its items and its attributes.
_SIZES: dict[Any, int] = {
    base: type("Plain", (base,), {}).__basicsize__
    for base in (OrderedDict, dict, list, tuple, SimpleNamespace, object)
}
_BY_VALUE = int, str, bytes, range, torch.device, MethodType, BuiltinMethodType


class Untraceable(BaseException):
    """Ends a trace, with the reason. The traced code's own handlers must not catch it."""


class Postponed(Untraceable):
    """This call's values have ended it, which says nothing about the next's."""


def same(a: Any, b: Any) -> bool:
    """Whether one can stand for the other. 1 cannot stand for 1.0, nor 0.0 for -0.0."""
    if a is b or (kind := type(a)) is not type(b):
        return a is b
    if kind is tuple or kind is torch.Size:
        return len(a) == len(b) and all(map(same, a, b))
    if kind is float or kind is complex:
        return repr(a) == repr(b)
    return kind in _BY_VALUE and a == b


class Branch(NamedTuple):
    kind: Any
    keys: tuple["Fixed", ...]  # A dict's.
    names: tuple[str, ...]  # Of its attributes, which follow its items among the children.
    children: tuple[Any, ...]


class Again(NamedTuple):
    """One of the `Objects`, met once more."""

    place: int


class Fixed:
    """What is neither a leaf nor holds one."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return type(other) is Fixed and same(self.value, other.value)


class Objects:
    """The mutable branches that have been met, since their identity matters."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.structures: dict[int, Again | Fixed] = {}  # By id.

    def add(self, item: Any) -> None:
        self.structures[id(item)] = Again(len(self.items))
        self.items.append(item)


def base_of(kind: Any) -> Any:
    """The built-in type that a branch of this class is made of. None if it is no branch."""
    if kind is slice or kind in _SIZES:
        return None if kind is object else kind
    if kind is torch.Size or kind.__module__ == "torch.return_types":
        return tuple
    base = next(it for it in _SIZES if it in kind.__mro__)
    if kind.__basicsize__ > _SIZES[base] or issubclass(kind, enum.Enum):
        return None
    if base is not object:
        return base
    package = str(kind.__module__).partition(".")[0]
    foreign = package in sys.stdlib_module_names or package in ("torch", "numpy")
    plain = kind.__dictoffset__ and not any("__call__" in vars(it) for it in kind.__mro__)
    return object if plain and (not foreign or kind.__name__ == "Namespace") else None


def _attributes(item: Any) -> dict[str, Any]:
    return object.__getattribute__(item, "__dict__") if type(item).__dictoffset__ else {}


def flatten(
    tree: Any,
    is_leaf: Callable[[Any], bool],
    leaves: list[Any],
    objects: Objects | None = None,
    depth: int = 0,
) -> Any:
    """Adds to `leaves` and `objects`, and returns the rest: a structure that can be compared."""
    if objects and id(tree) in objects.structures:
        return objects.structures[id(tree)]
    if is_leaf(tree):
        leaves.append(tree)
        return None
    if not (base := base_of(type(tree))):
        return Fixed(tree)
    if depth > MAX_DEPTH:
        raise Untraceable("its arguments or results are nested too deeply")
    keys: tuple[Fixed, ...] = ()
    items = []
    if issubclass(base, dict):
        keys, items = tuple(map(Fixed, base.keys(tree))), list(base.values(tree))
    elif base is slice:
        items = [tree.start, tree.stop, tree.step]
    elif base in (list, tuple):
        items = list(base.__iter__(tree))
    attributes = _attributes(tree)
    children = [
        flatten(it, is_leaf, leaves, objects, depth + 1) for it in (*items, *attributes.values())
    ]
    if objects and base not in (tuple, slice):
        objects.add(tree)
    return Branch(type(tree), keys, tuple(attributes), tuple(children))


def unflatten(structure: Any, leaves: Iterator[Any], objects: list[Any] | None = None) -> Any:
    """`objects` has those that `flatten` had met before it made this structure."""
    if structure is None:
        return next(leaves)
    if type(structure) is Fixed:
        return structure.value
    objects = [] if objects is None else objects
    if type(structure) is Again:
        return objects[structure.place]
    kind, keys, names, children = structure
    values = [unflatten(child, leaves, objects) for child in children]
    if kind is tuple:  # Each op that PyTorch runs takes this path.
        return tuple(values)
    items, base = values[: len(values) - len(names)], base_of(kind)
    if base is slice:
        return slice(*items)
    if kind is torch.Size:
        return kind(items) if all(isinstance(item, int) for item in items) else tuple(items)
    if base is tuple:
        tree = (
            kind(items) if kind.__module__ == "torch.return_types" else tuple.__new__(kind, items)
        )
    else:
        objects.append(tree := base.__new__(kind))
        if base is list:
            list.extend(tree, items)
        for key, item in zip(keys, items, strict=False):
            base.__setitem__(tree, key.value, item)
    if names:
        _attributes(tree).update(zip(names, values[len(items) :], strict=True))
    return tree


def translate(structure: Any, convert: Callable[[Any], Any]) -> Any:
    """The same structure with other classes, keys and fixed values."""
    if type(structure) is Fixed:
        return Fixed(convert(structure.value))
    if type(structure) is not Branch:
        return structure
    kind, keys, names, children = structure
    if not base_of(kind := convert(kind)):
        raise Untraceable(f"it makes a {kind.__name__}, which a trace cannot make again")
    keys, children = (tuple(translate(it, convert) for it in group) for group in (keys, children))
    return Branch(kind, keys, names, children)


def flatten_results(result: Any, leaves: list[Any]) -> Any:
    """An op's. Its numbers are leaves too, since they may follow from a tensor's values."""
    return flatten(result, lambda it: not (it is None or base_of(type(it))), leaves)
