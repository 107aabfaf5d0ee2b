"""The objects that a sandbox is built of. Each reads its original when traced code first asks."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, NoReturn, Protocol

from .guards import Guards
from .trees import same

MISSING: Any = type("Missing", (), {})()
WRITES = "it changes its own state"


class Reader(Protocol):
    guards: Guards

    def shadow(self, item: Any) -> Any: ...
    def refuse(self, reason: str) -> NoReturn: ...
    def items_of(self, base: Any, container: Any) -> list[Any]: ...
    def class_of(self, item: Any) -> Any: ...
    def is_subclass(self, kind: Any, base: Any) -> bool: ...
    def member(self, owner: type, name: str) -> Any: ...
    def attribute(self, original: Any, name: str) -> Any: ...


class _Current(threading.local):
    sandbox: Reader


current = _Current()


class Namespace(dict[str, Any]):
    """An object's attributes, or a module's globals."""

    def __init__(self, original: dict[str, Any]) -> None:
        self.original, self._loaded = original, dict[str, Any]()
        self._whole = False

    def load(self, name: str) -> Any:
        """Returns the shadow of what the original has under this name."""
        if name not in self._loaded:
            value = current.sandbox.guards.read(dict.get, self.original, name, MISSING)
            if value is not MISSING:
                dict.setdefault(self, name, value := current.sandbox.shadow(value))
            self._loaded[name] = value
        return self._loaded[name]

    def replace(self, name: str, value: Any) -> None:
        """The code sees `value`, whatever the original has."""
        self._loaded[name] = value
        dict.__setitem__(self, name, value)

    def load_all(self) -> None:
        if not self._whole:
            self._whole = True
            for name in current.sandbox.items_of(dict, self.original)[::2]:
                if self.load(name) is not MISSING and dict.__contains__(self, name):
                    dict.__setitem__(self, name, dict.pop(self, name))  # In the original's order.

    def changes(self) -> Iterator[tuple[str, Any]]:
        for name in [*{**self._loaded, **dict.fromkeys(dict.keys(self))}]:
            if not same(self.load(name), value := dict.get(self, name, MISSING)):
                yield name, value


def _loading(name: str, one_key: bool) -> Callable[..., Any]:
    def method(self: Namespace, /, *args: Any, **kwargs: Any) -> Any:
        self.load(args[0]) if one_key else self.load_all()
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in "__contains__ __delitem__ __getitem__ __setitem__ get pop setdefault".split():
    setattr(Namespace, _name, _loading(_name, True))
_OF_ALL_KEYS = """__eq__ __ior__ __iter__ __len__ __ne__ __or__ __repr__ __reversed__ __ror__ clear
copy items keys popitem update values"""
for _name in _OF_ALL_KEYS.split():
    setattr(Namespace, _name, _loading(_name, False))


class _Meta(type):
    def __instancecheck__(cls, item: Any) -> bool:
        sandbox = current.sandbox
        return sandbox.is_subclass(sandbox.class_of(item), cls) or sandbox.is_subclass(
            item.__class__, cls
        )

    def __subclasscheck__(cls, kind: Any) -> bool:
        return current.sandbox.is_subclass(kind, cls)

    def __setattr__(cls, name: str, value: Any = None) -> None:
        current.sandbox.refuse(WRITES)

    __delattr__ = __setattr__


class Type(_Meta, metaclass=_Meta):
    """The shadow of `type`."""

    def __new__(cls, *args: Any) -> Any:
        if len(args) != 1:
            current.sandbox.refuse("it defines a class")
        return current.sandbox.class_of(args[0])


def _get(self: Any, name: str) -> Any:
    if type(attributes := namespace_of(self)) is Namespace:
        attributes.load(name)
    return object.__getattribute__(self, name)


def _set(self: Any, name: str, value: Any = MISSING) -> None:
    if type(attributes := namespace_of(self)) is Namespace:
        attributes.load(name)
    object.__delattr__(self, name) if value is MISSING else object.__setattr__(self, name, value)


_class = property(lambda self: current.sandbox.class_of(self))
# The shadow of `object`.
Object: Any = type.__new__(
    Type,
    "object",
    (),
    {"__getattribute__": _get, "__setattr__": _set, "__delattr__": _set, "__class__": _class},
)
namespace_of = vars(Object)["__dict__"].__get__
set_namespace = vars(Object)["__dict__"].__set__

# Bases that let `match` take a class for a sequence or a mapping, by the flag that they pass on.
PATTERNS: dict[int, type] = {
    flag: kind.register(type(kind.__name__, (), {"__slots__": ()}))
    for flag, kind in ((1 << 5, Sequence), (1 << 6, Mapping))
}


class Member:
    """An entry of a class, which is a method or a value."""

    def __init__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def _value(self) -> Any:
        return current.sandbox.member(self._owner, self._name)

    def __get__(self, item: Any, kind: Any = None) -> Any:
        value = self._value()
        get = getattr(type(value), "__get__", None)
        return get(value, item, kind) if get else value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Python calls a class's `__get__` as it finds it."""
        return self._value()(*args, **kwargs)


class DataMember(Member):
    """One that takes precedence over an instance's attribute, as a property does."""

    def __set__(self, item: Any, value: Any) -> None:
        type(member := self._value()).__set__(member, item, value)

    def __delete__(self, item: Any) -> None:
        type(member := self._value()).__delete__(member, item)


class View:
    """Stands for a native function, or an object whose attributes can simply be read, such as a
    Python module. `call` is what a call of it does."""

    def __init__(self, original: Any, call: Callable[..., Any] | None = None) -> None:
        object.__getattribute__(self, "__dict__").update(original=original, call=call)

    def __getattribute__(self, name: str) -> Any:
        return current.sandbox.attribute(object.__getattribute__(self, "original"), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if call := object.__getattribute__(self, "call"):
            return call(*args, **kwargs)
        original = object.__getattribute__(self, "original")
        module, name = getattr(original, "__module__", None), getattr(original, "__name__", "?")
        name = name if module in (None, "builtins") else f"{module}.{name}"
        current.sandbox.refuse(f"it calls {name}, which is not known to be pure")

    def __get__(self, item: Any, kind: Any = None) -> Any:
        original = object.__getattribute__(self, "original")
        if item is None or not hasattr(type(original), "__get__"):
            return self
        return MethodType(self, item) if callable(original) else self()

    def __setattr__(self, name: str, value: Any = None) -> None:
        current.sandbox.refuse(WRITES)

    def __repr__(self) -> str:
        current.sandbox.refuse("it makes text of a function or a module")

    __delattr__ = __setattr__


class Set(set[Any]):
    """A copy of a set, which would not otherwise keep the original's order."""

    order: list[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.order)
