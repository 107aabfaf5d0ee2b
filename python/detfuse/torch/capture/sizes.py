"""The sizes that traced code sees: numbers that record what is done with them."""

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .nodes import Kind, Value
from .trees import flatten, unflatten


class Recorder(Protocol):
    def record_size(self, kind: Kind, func: Callable[..., Any], *operands: Any) -> Any: ...
    def hash_size(self, size: "Size") -> int: ...


class Size:
    def __init__(self, recorder: Recorder, value: Value) -> None:
        self.recorder, self.value = recorder, value

    def concrete(self) -> Any:
        return self.recorder.record_size(Kind.GUARD, operator.pos, self)

    @property
    def node(self) -> Any:
        """PyTorch asks for it where no mode is told, as in `torch.Tensor([size])`."""
        return _Plain(self.concrete())


class _Plain:
    """What PyTorch's native code needs of a symbolic number, to make it a plain one."""

    def __init__(self, number: float) -> None:
        self.is_int, self.is_float = (lambda: type(number) is int), (lambda: type(number) is float)
        self.guard_int = self.guard_float = lambda file, line: number
        self.is_nested_int = self.is_symbolic = lambda: False
        self.constant_int = self.maybe_as_int = self.int_ = lambda: number


# PyTorch's argument parser lets its own symbolic types through to a mode, unread. To the traced
# code they pass for plain numbers.
class IntSize(Size, torch.SymInt):
    __class__ = property(lambda self: int)


class FloatSize(Size, torch.SymFloat):
    __class__ = property(lambda self: float)


def is_size(item: Any) -> bool:
    return type(item) in (IntSize, FloatSize)


def holds_sizes(key: Any) -> bool:
    return is_size(key) or isinstance(key, tuple) and any(map(holds_sizes, key))


def plain(tree: Any) -> Any:
    """With numbers in place of its sizes, which fixes them."""
    sizes: list[Any] = []
    structure = flatten(tree, is_size, sizes)
    return unflatten(structure, (it.concrete() for it in sizes)) if sizes else tree


def make_size(recorder: Recorder, value: Value) -> Any:
    return (IntSize if type(value.example) is int else FloatSize)(recorder, value)


def _binary(kind: Kind, func: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return self.recorder.record_size(kind, func, *operands)

    return method


def _unary(func: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest: self.recorder.record_size(Kind.NUMBER, func, self, *rest)


def _of_number(name: str) -> property:
    return property(lambda self: getattr(self.concrete(), name))


def _define_methods() -> None:
    methods: dict[str, Callable[..., Any]] = {}
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
        func = getattr(operator, f"__{name}__")
        methods[name] = _binary(Kind.NUMBER, func)
        methods[f"r{name}"] = _binary(Kind.NUMBER, func, reflected=True)
    for name in "eq ne lt le gt ge".split():
        methods[name] = _binary(Kind.GUARD, getattr(operator, name))
    for func in (operator.neg, operator.pos, abs, round, math.ceil, math.floor, math.trunc):
        methods[func.__name__] = _unary(func)
    # Python insists on a plain result from these.
    for func in (int, float, operator.index, str, repr, format):
        methods[func.__name__] = lambda self, *rest, f=func: f(self.concrete(), *rest)
    methods["hash"] = lambda self: self.recorder.hash_size(self)
    methods["bool"] = lambda self: self != 0
    methods["divmod"] = lambda self, other: (self // other, self % other)
    methods["copy"] = methods["deepcopy"] = lambda self, *memo: self
    for name, method in methods.items():
        setattr(Size, f"__{name}__", method)
    for name in "as_integer_ratio bit_length is_integer real".split():
        setattr(Size, name, _of_number(name))


_define_methods()
