"""What traced code gets in place of native functions that are safe to use only with care."""

import builtins
import contextvars
import functools
import importlib.util
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import BuiltinMethodType, MethodType, SimpleNamespace
from typing import Any, Protocol

import torch
from torch._library.custom_ops import CustomOpDef
from torch.overrides import handle_torch_function

from . import nncf, purity, script, vision
from .equivalents import Equivalents
from .finite import assume_finite
from .gate import Gate, is_gated
from .guards import Guards
from .sandbox import Sandbox
from .shadows import WRITES, Namespace, View, current
from .sizes import is_size, plain
from .trees import Fixed, Objects, flatten, flatten_results, translate, unflatten

Call = Callable[..., Any]
_MEMOIZED = type(functools.lru_cache(int))
_APPLY = vars(torch.autograd.Function)["apply"]
MODES = torch.is_grad_enabled, torch.is_inference_mode_enabled  # A trace turns these off.


def _length(item: Any) -> Any:
    """`len` would make a plain number of a size."""
    return type(item).__len__(item) if hasattr(type(item), "__len__") else len(item)


def _has_room(function: Any) -> bool:
    info = function.cache_info()
    return info.maxsize is None or info.currsize < info.maxsize


def _memoized(function: Call, structure: Any) -> Call:
    """An op that gives copies of what the function has for some sizes."""

    def recall(*sizes: Any) -> Any:
        args, kwargs = unflatten(structure, iter(sizes))
        returns = flatten_results(function(*args, **kwargs), tensors := list[Any]())
        return unflatten(returns, (it.clone() for it in tensors))

    recall.__name__ = function.__name__
    return recall


class _Context(SimpleNamespace):
    """An autograd function's, when there will be no backward pass."""

    save_for_backward = mark_dirty = staticmethod(lambda *args: None)
    mark_non_differentiable = set_materialize_grads = save_for_backward

    @property
    def needs_input_grad(self) -> None:
        current.sandbox.refuse("it asks which inputs need gradients")


class Modules(Protocol):
    excluded: bool  # Whether the module that is running is to stay with PyTorch.

    def call_module(self, shadow: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def inside(self, module: Any) -> AbstractContextManager[None]: ...


class StandIns:
    """Make it in the caller's modes. `selects` is the compile unit's."""

    def __init__(self, guards: Guards, modules: Modules, selects: bool) -> None:
        self.sandbox, self._guards = Sandbox(guards, self._find), guards
        self._modules, self._call_module, self._selects = modules, modules.call_module, selects
        self.hooks = nncf.Hooks(self.sandbox)
        self._equivalents = Equivalents(self.sandbox)
        self._scripts = script.Scripts(self.sandbox, self._equivalents, modules.inside)
        self._modes = {reader: reader() for reader in MODES}
        self._settings: dict[tuple[Any, ...], Any] = {}  # What the code has set, by reader.
        self.warnings: list[Callable[[], None]] = []  # Each issues one that the code has asked for.
        self._calls: dict[int, Call] = {
            id(len): _length,
            id(torch._C.DisableTorchFunction): self.hooks.disabled,
            id(torch.nn.Module.to): self._to,
            id(nncf.quantize_range): nncf.quantize_range,
            id(assume_finite): assume_finite,
            id(callable): lambda it: callable(self.sandbox.originals.get(id(it), it)),
            id(id): self._id,
            id(warnings.warn): self._warn,
            id(builtins.__import__): self._import,
            id(torch.from_numpy): lambda array: torch.as_tensor(array, device="cpu"),
        }

    def _find(self, item: Any) -> Any:
        kind = type(item)
        if kind is Gate:
            return property(lambda module: functools.partial(self._call_module, module))
        if is_gated(item):
            return self.sandbox.shadow(item.__wrapped__)
        if script.is_module(item):
            return self._scripts.module(item, self._call_module)
        if script.is_function(item):
            return View(item, functools.partial(self._scripts.call, item, None))
        if nncf.is_wrapper(item):
            return View(item, functools.partial(self.hooks.run_model, item))
        if equivalent := self._equivalents.find(item):
            return View(item, functools.partial(self._instead, equivalent))
        if item is _APPLY:
            return classmethod(self._apply)
        owner = item.__self__ if kind in (MethodType, BuiltinMethodType) else None
        if type(owner) is type(torch.autograd.Function) and item == _APPLY.__get__(None, owner):
            return View(item, functools.partial(self._apply, self.sandbox.shadow(owner)))
        if kind in (torch._ops.OpOverloadPacket, torch._ops.OpOverload, CustomOpDef):
            op = item._opoverload if kind is CustomOpDef else item
            return View(item, op if str(op).partition(".")[0] in purity.OPERATOR_SPACES else None)
        if call := self._call_for(item):
            return View(item, call)
        return None

    def _call_for(self, item: Any) -> Call | None:
        if id(item) in purity.IDLE:
            return lambda *args: False
        if id(item) in purity.NUMPY_FUNCTIONS:
            return lambda *args, **kwargs: item(*plain(args), **plain(kwargs))
        if id(item) in purity.WRITERS:
            return functools.partial(self._write, purity.WRITERS[id(item)])
        if type(item) is _MEMOIZED:
            return functools.partial(self._recall, item)
        variable = type(item) is BuiltinMethodType and type(item.__self__) is contextvars.ContextVar
        if id(item) in purity.READERS or (variable and item.__name__ == "get"):
            return functools.partial(self._read, item)
        if whole := vision.stand_in(item, self.sandbox, self._selects):
            return functools.partial(self._apart, whole)
        return self._calls.get(id(item))

    def _instead(self, equivalent: Call, /, *args: Any, **kwargs: Any) -> Any:
        """The equivalents of NNCF's quantisers are PyTorch's own ops."""
        if self._modules.excluded and not self.hooks.mode:
            self.sandbox.refuse("it calls an excluded module, whose extension op must run")
        return self._apart(equivalent, *args, **kwargs)

    def _apart(self, stand_in: Call, /, *args: Any, **kwargs: Any) -> Any:
        """For one that runs other ops than its original, which would upset NNCF's counts."""
        if self.hooks.has_own():
            self.sandbox.refuse("NNCF has quantised the ops around an extension op")
        with self.hooks.disabled():
            return stand_in(*args, **kwargs)

    # Hidden state

    def _outside(self, reader: Call, *args: Any) -> Any:
        if reader in self._modes:
            return self._guards.expect(self._modes[reader], reader)
        try:
            with torch._C.DisableTorchFunction():
                return self._guards.read(reader, *args)
        except Exception:
            self.sandbox.refuse(
                f"it calls {getattr(reader, '__name__', 'a function')}, which fails"
            )

    def _request(self, reader: Call, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The reader and its arguments, as they are outside."""
        named = {name: self.sandbox.original(it) for name, it in plain(kwargs).items()}
        reader = functools.partial(reader, **named) if named else reader
        return reader, *self.sandbox.original(plain(args))

    def _read(self, reader: Call, /, *args: Any, **kwargs: Any) -> Any:
        key = self._request(reader, args, kwargs)
        if reader in purity.WRITERS.values() and key in self._settings:
            return self._settings[key]
        return self.sandbox.shadow(self._outside(*key))

    def _recall(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Until its cache is full, a memoized function runs once for its arguments, whoever asks
        first. So it may run for real, if the settings are those that it would have had."""
        pure = purity.is_library(function.__module__)
        if not (pure or self._guards.expect(_has_room(function), _has_room, function)):
            self.sandbox.refuse(f"it calls {function.__name__}, whose cache is full")
        if self.changed_settings():
            self.sandbox.refuse(f"it calls {function.__name__} under settings of its own")
        sizes: list[Any] = []
        objects = Objects()
        objects.structures = {id(it): Fixed(it) for it in self.sandbox.shadows.values()}
        structure = translate(
            flatten((args, kwargs), is_size, sizes, objects), self.sandbox.original
        )
        args, kwargs = unflatten(structure, (it.value.example for it in sizes))
        gradients, inference = self._modes.values()
        with (
            torch._C.DisableTorchFunction(),
            torch.inference_mode(inference),
            torch.set_grad_enabled(gradients),
        ):
            result = self._outside(
                functools.partial(function, **kwargs) if kwargs else function, *args
            )
        flatten_results(result, leaves := list[Any]())
        if not (sizes and leaves and all(type(it) is torch.Tensor for it in leaves)):
            plain(sizes)
            return self.sandbox.shadow(result)
        return handle_torch_function(_memoized(function, structure), (), *sizes)

    def _write(self, reader: Call, *args: Any) -> None:
        """The setting stays as it is. Only the code's own reads see the new one."""
        self._settings[(reader, *args[:-1])] = args[-1]

    def changed_settings(self) -> dict[Call, Any]:
        """Those that the code has set otherwise than its caller, by their readers."""
        return {
            key[0]: value for key, value in self._settings.items() if value != self._outside(*key)
        }

    # Others

    def _to(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A module's, which may only ask for what it is already."""
        with torch._C.DisableTorchFunction():
            if any(
                it.to(*args, **kwargs) is not it for it in (*module.parameters(), *module.buffers())
            ):
                self.sandbox.refuse(WRITES)
        return module

    def _id(self, item: Any) -> int:
        if id(item) not in self.sandbox.originals:
            self.sandbox.refuse("it takes the id of an object that is new in each call")
        return id(self.sandbox.originals[id(item)])

    def _warn(self, message: Any, category: Any = None, stacklevel: int = 1) -> None:
        """Deprecated calls are common in detectors, so each run repeats this one effect."""
        traced = [
            it for it, _ in traceback.walk_stack(sys._getframe()) if type(it.f_globals) is Namespace
        ]
        frame = traced[min(max(stacklevel, 1), len(traced)) - 1]
        scope, place = frame.f_globals.original, (frame.f_code.co_filename, frame.f_lineno)  # type: ignore[attr-defined]
        message, category = map(self.sandbox.original, (message, category or UserWarning))

        def issue() -> None:
            registry = scope.setdefault("__warningregistry__", {})
            warnings.warn_explicit(message, category, *place, scope.get("__name__"), registry)

        self.warnings.append(issue)

    def _import(
        self, name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0
    ) -> Any:
        if type(names) is list:  # Native code asks, as an op of NumPy's or PyTorch's may.
            return builtins.__import__(name)
        whole = importlib.util.resolve_name(
            "." * level + name, scope["__package__"] if level else ""
        )
        for it in (whole, whole if names else name.partition(".")[0]):
            if (module := self._guards.read(dict.get, sys.modules, it)) is None:
                self.sandbox.refuse(f"it imports {whole}")
        return self.sandbox.shadow(module)

    def _apply(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An autograd function's, which with no gradients is its `forward`."""
        real, forward = (self.sandbox.originals.get(id(it)) for it in (kind, kind.forward))
        if equivalent := self._equivalents.find(forward, real):
            return self._instead(equivalent, *args, **kwargs)
        if kind.setup_context is self.sandbox.shadow(torch.autograd.Function).setup_context:
            args = _Context(), *args
        with self.sandbox.shadow(torch.no_grad)():
            return kind.forward(*args, **kwargs)
