"""Where detfuse takes over the call of a module, or of one of a few functions.

`nn.Module.__call__` calls `_compiled_call_impl` unless that is None, as it is for the class. Here
it stays None, except on a thread that is inside a call of an optimized model. So no module is
changed, and the same modules serve the original and the optimized model.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any, Protocol

import torch
from torch import nn


class Caller(Protocol):
    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any: ...
    def method(self, module: nn.Module, method: "Method") -> Callable[..., Any]: ...
    def function(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
    def suppress(self, loop: FunctionType, /, *args: Any, **kwargs: Any) -> Any: ...


class _Inside(threading.local):
    caller: Caller | None = None


inside = _Inside()


@contextlib.contextmanager
def routed(caller: Caller | None) -> Iterator[None]:
    """The gates lead to `caller` on this thread, or to the original code."""
    outer, inside.caller = inside.caller, caller
    try:
        yield
    finally:
        inside.caller = outer


class Gate:
    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        if module is None or torch.compiler.is_compiling() or inside.caller is None:
            return None
        return functools.partial(inside.caller.call, module)


def gated(function: FunctionType, enter: Callable[..., Any]) -> Callable[..., Any]:
    """Stands for `function`. Inside such a call, `enter` gets the caller and then the arguments.

    Dynamo follows only a plain function through `super()`. TorchScript reads the wrapped one's
    source, but takes this one's globals, which must therefore be the same.
    """
    is_compiling, thread = torch.compiler.is_compiling, inside

    def gate(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or thread.caller is None or not args:
            return function(*args, **kwargs)
        return enter(thread.caller, *args, **kwargs)

    made = FunctionType(gate.__code__, function.__globals__, closure=gate.__closure__)
    vars(made)["__signature__"] = inspect.signature(function)
    return functools.update_wrapper(made, function)


def gate_native(name: str) -> None:
    """Gives a gate to the function of this dotted name, if its extension module is loaded."""
    home, _, verb = name.rpartition(".")
    if type(native := getattr(sys.modules.get(home), verb, None)) is not BuiltinFunctionType:
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        return native(*args, **kwargs)

    made = gated(call, lambda caller, *args, **kwargs: caller.function(native, *args, **kwargs))  # type: ignore[arg-type]
    setattr(sys.modules[home], verb, functools.update_wrapper(made, native))


def is_gated(item: Any) -> bool:
    return type(item) is FunctionType and item.__code__ in gated.__code__.co_consts


class Method:
    """One that is compiled by itself, if its module runs its own code."""

    def __init__(self, function: FunctionType, selects: bool = False) -> None:
        self.function, self.selects = function, selects  # The second is as in `CompileUnit`.
        self.traced: Callable[..., Any] = function

    def enter(self, module: nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """The method, given what stands for `traced`."""
        return compiled

    def __call__(self, caller: Caller, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return caller.method(module, self)(*args, **kwargs)


nn.Module._compiled_call_impl = Gate()  # type: ignore[assignment]
