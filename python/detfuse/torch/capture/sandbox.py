"""Runs Python code where it can neither change the program nor read it unnoticed.

The code runs as it is, but all that it can reach is a shadow: its arguments, its globals, their
attributes and classes, and the functions that it calls. A shadow reads its original through the
guards. A write lands in the shadow. A call of native code that is not known to be pure ends the
trace, before it is made. A trace that ends early has therefore done nothing.
"""

import abc
import contextvars
import functools
import itertools
import operator
import sys
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from ..._native import digest
from ..._reports import log
from . import purity, shadows
from .guards import Guards
from .shadows import MISSING, WRITES, DataMember, Member, Namespace, Object, Type, View
from .sizes import holds_sizes, is_size
from .trees import Untraceable, same

# Beyond these, the guards would cost more than compiled code gains.
MAX_ITEMS = 200_000
MAX_ARRAY_BYTES = 64 << 20

CONTAINERS: tuple[Any, ...] = OrderedDict, defaultdict, dict, list, deque, set
VALUES: dict[Any, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
}
# The built-in classes that a shadow may derive from, since their instances can be copied.
BASES = (*CONTAINERS, *VALUES, tuple, frozenset, types.SimpleNamespace)
NATIVE_MEMBERS = (
    *(types.BuiltinFunctionType, types.ClassMethodDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
)
UNCOPIED_MEMBERS = {
    *("__del__", "__dict__", "__init_subclass__", "__qualname__", "__slots__", "__weakref__"),
    *("__module__", "__name__"),
}
CLASS_CACHES = {"__annotations__", "__annotations_cache__", "__slotnames__"}  # Python adds these.
CELL_CONTENTS = vars(types.CellType)["cell_contents"]


def _users_frame(frame: types.FrameType | None) -> types.FrameType | None:
    while frame and purity.is_library(dict.get(frame.f_globals, "__name__")):
        frame = frame.f_back
    return frame


def users_line(start: types.FrameType | None = None) -> str:
    """That of the traced code, in brackets after a space. TorchScript has none."""
    frame = _users_frame(start or sys._getframe())
    traced = frame and type(frame.f_globals) is Namespace
    return f" ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})" if frame and traced else ""


def users_site() -> Any:
    """The instruction of traced code that is running, unless it is a library's."""
    frame: Any = sys._getframe()
    while frame and type(frame.f_globals) is not Namespace:
        frame = frame.f_back
    return (frame.f_code, frame.f_lasti) if frame and frame is _users_frame(frame) else None


def _items(base: Any, container: Any) -> list[Any]:
    pairs = issubclass(base, dict)
    return [*itertools.chain(*base.items(container))] if pairs else [*base.__iter__(container)]


def _slot(member: Any, item: Any) -> Any:
    try:
        return member.__get__(item)
    except (AttributeError, ValueError):  # The second is for an empty cell.
        return MISSING


def _array(array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    dense = np.ascontiguousarray(array)
    return array.shape, array.dtype.str, digest(dense.ctypes.data, dense.nbytes)


class Sandbox:
    """Code may run inside `with`. `stand_in` gives what replaces a native function, or None."""

    def __init__(self, guards: Guards, stand_in: Callable[[Any], Any]) -> None:
        self.guards, self._stand_in = guards, stand_in
        self.refusal: Untraceable | None = None  # The first, which the code may have caught.
        self.tensors: list[torch.Tensor] = []  # The shadows of `guards.weights`.
        self.originals: dict[int, Any] = {id(Object): object, id(Type): type, id(shadows.Set): set}
        self.shadows: dict[int, Any] = {id(object): Object, id(type): Type}
        self._classes: dict[int, Any] = dict(self.shadows)
        self._namespaces: dict[int, Namespace] = {}
        self._members: dict[tuple[int, str], Any] = {}
        self._copies: list[tuple[Callable[[], Any], Any]] = []  # How to read each, and its first.
        self._tables: list[
            tuple[Any, ...]
        ] = []  # Dicts and lists, with their copies as they began.
        # Each runs real code. They wait until the trace has shown that this can do no harm.
        self.comparisons: list[Callable[[], None]] = []
        self._budget = MAX_ITEMS
        self._impure_methods = set(purity.IMPURE_METHODS)

    def __enter__(self) -> "Sandbox":
        self._outer, shadows.current.sandbox = getattr(shadows.current, "sandbox", self), self
        for kind in purity.TENSORS:  # They have no shadows, and other code may have added to them.
            members = self.guards.read_all(types.MappingProxyType, vars(kind))
            for name, it in zip(members[::2], members[1::2], strict=True):
                plain = type(it) is types.FunctionType
                home = it.__globals__["__name__"] if plain else type(it).__module__
                if not purity.is_library(home):
                    self._impure_methods.add(name)
        return self

    def __exit__(self, *error: Any) -> None:
        """The shadows refer to each other, and would keep their tensors until a collection."""
        for tensor in self.tensors:
            tensor.data = tensor.new_empty(0)
        shadows.current.sandbox = self._outer
        if self._outer is self:
            del shadows.current.sandbox

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or Untraceable(reason + users_line())
        raise Untraceable(*self.refusal.args)

    def check(self) -> None:
        """Raises `Untraceable` unless the code has changed nothing but what `writes` gives."""
        if self.refusal:
            raise Untraceable(*self.refusal.args)
        if not all(same(read(), first) for read, first in self._copies):
            raise Untraceable(WRITES)
        if any(it._version for it in self.tensors) or not self.guards.weights.unchanged(
            self.tensors
        ):
            raise Untraceable("it changes its own tensors")

    def writes(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each real dict or list whose shadow has changed, with the key and the new item. That is
        `MISSING` for any other change. An object's attributes are such a dict."""
        for namespace in list(self._namespaces.values()):
            yield from ((namespace.original, *it) for it in namespace.changes())
        for original, base, copy, first in list(self._tables):
            if base is OrderedDict and any(map(holds_sizes, dict.keys(copy))):
                intact = False  # Its order may matter, and reading it would compare the keys.
            elif base is not list:
                keys, items, past = [*base.keys(copy)], [*base.values(copy)], first[1::2]
                intact = len(keys) >= len(past) and all(map(same, keys, first[::2]))
            else:
                keys, items, past = [*range(len(first))], _items(list, copy), first
                intact = len(items) == len(past)
            if not intact:
                yield original, None, MISSING
            elif len(items) > len(past) or not all(map(operator.is_, items, past)):
                changes = itertools.zip_longest(keys, items, past, fillvalue=MISSING)
                yield from ((original, key, it) for key, it, old in changes if not same(it, old))

    def tables(self) -> list[Any]:
        """The real containers that were read."""
        return [it for it in self.guards.objects.values() if isinstance(it, CONTAINERS)]

    def original(self, item: Any) -> Any:
        """What stands for `item` outside the sandbox."""
        if id(item) in self.originals or purity.is_pure(item):
            return self.originals.get(id(item), item)
        if type(item) is tuple:
            return tuple(map(self.original, item))
        name = self.class_of(item).__name__
        self.refuse(f"it makes a {name}, which a trace cannot make again")

    def shadow(self, item: Any) -> Any:
        if id(item) in self.shadows:
            return self.shadows[id(item)]
        if purity.is_pure(item) and not self._meets_a_patch(item):
            return item
        try:
            shadow = self._stand_in(item)
            shadow = self._make(item) if shadow is None else shadow
        except Exception:  # The traced code must not take it for one of its own.
            log.debug("reading a %s failed", type(item), exc_info=True)
            self.refuse(f"it uses a {type(item).__name__}, which a trace cannot read")
        return self._keep(item, shadow)

    def _meets_a_patch(self, item: Any) -> bool:
        """Whether it calls something that other code has replaced, as `F.relu` calls `torch.relu`.
        Such a function is traced line by line, and not as one op."""
        functions = [item] if type(item) is types.FunctionType else []
        for function in functions:
            names = function.__code__.co_names
            scopes = function.__globals__, vars(torch), vars(torch._C._nn)
            found = [self.guards.read(dict.get, it, n) for it in scopes for n in names if n in it]
            if self._impure_methods.intersection(names) or any(map(purity.is_patch, found)):
                return True
            inner = [it for it in found if type(it) is types.FunctionType and purity.is_pure(it)]
            functions += [it for it in inner if it not in functions]
        return False

    def _keep(self, item: Any, shadow: Any) -> Any:
        """What may hold itself is kept before it is filled."""
        if shadow is not item and id(item) not in self.shadows:
            self.guards.objects[id(item)], self.shadows[id(item)] = item, shadow
            self.originals.setdefault(id(shadow), item)
        return self.shadows.get(id(item), item)

    def _make(self, item: Any) -> Any:
        kind, read, shadow = type(item), self.guards.read, self.shadow
        if issubclass(kind, type):
            return self._class(item)
        if kind is types.FunctionType:
            return self._function(item)
        if kind in purity.TENSORS:
            return self._tensor(item)
        if kind is types.MethodType:
            return kind(shadow(item.__func__), shadow(item.__self__))
        if kind in NATIVE_MEMBERS:
            return self._native(item)
        if issubclass(kind, types.ModuleType) or kind in (threading.local, contextvars.ContextVar):
            return View(item)
        if kind in (staticmethod, classmethod):
            return kind(shadow(item.__func__))
        if kind is property:
            return kind(*map(shadow, (item.fget, item.fset, item.fdel)))
        if kind is slice:
            return kind(*map(shadow, (item.start, item.stop, item.step)))
        if kind is functools.partial:
            copy = kind(shadow(item.func), *shadow(item.args), **shadow(item.keywords))
            return self._with_attributes(item, copy)
        if kind is types.CellType:
            copy = self._keep(item, kind())
            if (value := read(_slot, CELL_CONTENTS, item)) is not MISSING:
                copy.cell_contents = shadow(value)
            return self._check_at_end(copy, functools.partial(_slot, CELL_CONTENTS, copy))
        if kind is np.ndarray and not item.dtype.hasobject and item.nbytes <= MAX_ARRAY_BYTES:
            copy = item.copy("K")
            self.guards.expect(_array(copy), _array, item)
            return self.freeze(copy)
        return self._instance(item)

    def _native(self, item: Any) -> Any:
        """A built-in method is as pure as the object or class that it belongs to."""
        owner = getattr(item, "__self__", getattr(item, "__objclass__", None))
        known = owner is object or type(owner) in BASES or purity.is_pure(owner)
        if owner is None or not known or type(owner) is types.BuiltinFunctionType:
            return View(item)
        return getattr(self.shadow(owner), item.__name__)

    def freeze(self, array: np.ndarray[Any, Any]) -> Any:
        """A later write ends the trace. A tensor that shares its memory would show no sign."""
        return self._check_at_end(array, functools.partial(_array, array))

    def _check_at_end(self, copy: Any, read: Callable[[], Any]) -> Any:
        """A copy may be written with no sign, so it is read again at the end."""
        self._copies.append((read, read()))
        return copy

    # Containers

    def items_of(self, base: Any, container: Any) -> list[Any]:
        """A dict's keys and values take turns."""
        self._budget -= base.__len__(container)
        if self._budget < 0:
            self.refuse(f"it reads containers of more than {MAX_ITEMS} items")
        return self.guards.read_all(base, container)

    def _fill(self, base: Any, copy: Any, container: Any) -> None:
        items = [*map(self.shadow, self.items_of(base, container))]
        if issubclass(base, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(copy, key, value)
        elif base is set:
            set.update(copy, items)
            vars(copy)["order"] = items
        else:
            base.extend(copy, items)
        if base in (dict, defaultdict, list, OrderedDict):
            self._tables.append((container, base, copy, items))
        else:
            self._check_at_end(copy, lambda: tuple(_items(base, copy)))

    def _with_attributes(self, item: Any, copy: Any) -> Any:
        """For an object that would not ask a `Namespace` for them."""
        copy = self._keep(item, copy)
        if type(item).__dictoffset__:
            self._fill(dict, *(object.__getattribute__(it, "__dict__") for it in (copy, item)))
        return copy

    def _namespace(self, original: dict[str, Any]) -> Namespace:
        if id(original) not in self._namespaces:
            self._namespaces[id(original)] = Namespace(original)
        return self._namespaces[id(original)]

    # Objects

    def _instance(self, item: Any) -> Any:
        read = self.guards.read
        kind = type(item) if type(item) in BASES else read(type, item)
        base: Any = next((it for it in kind.__mro__ if it in BASES), object)
        twin = shadows.Set if kind is set else kind if kind is base else self._class(kind)
        if base in (tuple, frozenset):
            items = [*map(self.shadow, base.__iter__(item))]
            if kind is base and all(map(same, items, item)):
                return item
            copy = base.__new__(twin, items)
        elif base in VALUES:
            copy = base.__new__(twin, VALUES[base](item))
        else:
            copy = self._keep(item, base.__new__(twin))
        if base is object and kind.__dictoffset__:
            attributes = read(object.__getattribute__, item, "__dict__")
            shadows.set_namespace(copy, self._namespace(attributes))
        elif base is not object:
            copy = self._with_attributes(item, copy)
        if base is deque:
            deque.__init__(copy, (), _slot(vars(deque)["maxlen"], item))
        elif base is defaultdict:
            defaultdict.__init__(
                copy, self.shadow(read(_slot, vars(base)["default_factory"], item))
            )
        if base in CONTAINERS:
            self._fill(base, copy, item)
        self._copy_slots(item, copy)
        return copy

    def _copy_slots(self, item: Any, copy: Any) -> None:
        """They become attributes, which are guarded as the others are."""
        slots = {
            name: self.guards.read(_slot, member, item)
            for owner in type(item).__mro__
            if "__slots__" in vars(owner)
            for name, member in vars(owner).items()
            if type(member) is types.MemberDescriptorType
        }
        if slots:
            attributes = dict(shadows.namespace_of(copy))
            attributes |= {name: self.shadow(it) for name, it in slots.items() if it is not MISSING}
            shadows.set_namespace(copy, attributes)
            self._check_at_end(copy, lambda: tuple(_items(dict, attributes)))

    def _tensor(self, item: torch.Tensor) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            if item.layout != torch.strided or item.is_quantized or item.is_nested or item.is_meta:
                self.refuse("it uses a sparse, quantised or meta tensor")
            values = self.guards.weights.add(item)
            copy = torch.Tensor._make_subclass(type(item), values.data, item.requires_grad)
        self.tensors.append(copy)
        return self._with_attributes(item, copy)

    def _function(self, item: Any) -> Any:
        code, defaults, named = (
            self.guards.read(getattr, item, it)
            for it in ("__code__", "__defaults__", "__kwdefaults__")
        )
        codes = [code]
        for it in codes:
            codes += [inner for inner in it.co_consts if type(inner) is types.CodeType]
        if impure := self._impure_methods & {name for it in codes for name in it.co_names}:
            return lambda *args, **kwargs: self.refuse(f"it may call {min(impure)}")
        # Python takes these three from a function's globals without asking.
        scope, builtins = self._namespace(item.__globals__), self._namespace(item.__builtins__)
        scope.load("__name__"), builtins.load("__import__")
        scope.replace("__builtins__", builtins)
        closure = tuple(map(self.shadow, item.__closure__ or ()))
        copy = self._keep(item, types.FunctionType(code, scope, item.__name__, None, closure))
        copy.__defaults__, copy.__kwdefaults__ = self.shadow(defaults), self.shadow(named)
        return self._with_attributes(item, copy)

    def attribute(self, original: Any, name: str) -> Any:
        """Of a `View`. A module's `__getattr__` may do anything, unless it is PyTorch's."""
        if name == "__class__":
            return self.shadow(type(original))
        if issubclass(type(original), types.ModuleType) and not _is_pytorchs(original):
            scope = vars(original)
            value = self.guards.read(dict.get, scope, name, MISSING)
            computed = type(original) is not types.ModuleType or "__getattr__" in scope
            if value is MISSING and (computed or hasattr(types.ModuleType, name)):
                self.refuse(f"it reads {name}, which its module computes")
        else:
            value = self.guards.read(getattr, original, name, MISSING)
        if value is MISSING:
            raise AttributeError(name)
        return self.shadow(value)

    # Classes

    def _guard_names(self, kind: type) -> None:
        """A new name may hide one that was found in a base, or not at all."""
        self.guards.expect(
            True, frozenset.issuperset, frozenset({*vars(kind), *CLASS_CACHES}), vars(kind)
        )

    def _class(self, kind: Any) -> Any:
        """Even of a native class. Then each use of its members ends the trace."""
        if id(kind) in self._classes:
            return self._classes[id(kind)]
        self._guard_names(kind)
        bases = [
            it if it in BASES or it in purity.EXCEPTIONS else self._class(it)
            for it in self.guards.read(getattr, kind, "__bases__")
        ]
        if not any(id(it) in self.originals for it in bases):
            bases.append(Object)
        bases += [
            marker
            for flag, marker in shadows.PATTERNS.items()
            if kind.__flags__ & flag
            and not any(type.__getattribute__(it, "__flags__") & flag for it in bases)
        ]
        members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        for name, value in list(vars(kind).items()) if kind is not abc.ABCMeta else ():
            slot = type(value) is types.MemberDescriptorType and "__slots__" in vars(kind)
            if name not in UNCOPIED_MEMBERS and not slot:
                data = any(hasattr(type(value), it) for it in ("__set__", "__delete__"))
                members[name] = (DataMember if data else Member)(kind, name)
        if "__del__" in vars(kind):
            members["__new__"] = lambda *_, **__: self.refuse("it makes an object with a __del__")
        # No code of the metaclass's runs.
        shadow = type.__new__(self._class(type(kind)), kind.__name__, tuple(bases), members)
        self._classes[id(kind)], self.originals[id(shadow)] = shadow, kind
        return shadow

    def member(self, owner: type, name: str) -> Any:
        if (key := (id(owner), name)) not in self._members:
            value = self.guards.read(types.MappingProxyType.get, vars(owner), name, MISSING)
            self._members[key] = self.shadow(value)
        return self._members[key]

    def class_of(self, item: Any) -> Any:
        """As `type` would give it outside."""
        if is_size(item):
            return item.__class__
        kind = type(self.originals[id(item)]) if id(item) in self.originals else type(item)
        return self.shadow(dict if kind is Namespace else self.originals.get(id(kind), kind))

    def is_subclass(self, kind: Any, base: Any) -> bool:
        kind, base = (self.originals.get(id(it), it) for it in (kind, base))
        if isinstance(base, abc.ABCMeta):
            return self.guards.read(abc.ABCMeta.__subclasscheck__, base, kind)
        return type.__subclasscheck__(base, kind)


def _is_pytorchs(module: types.ModuleType) -> bool:
    return module.__name__.partition(".")[0] == "torch"
