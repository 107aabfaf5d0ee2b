"""Where detfuse takes over the call of a module, or of one of a few methods.

`nn.Module.__call__` calls `_compiled_call_impl` unless that is None, as it is for the class. Here
it stays None, except on a thread that is inside a call of an optimized model. So no module is
changed, and the same modules serve the original and the optimized model.
"""

import functools
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import nn


class Caller(Protocol):
    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any: ...
    def method(self, module: nn.Module, gate: "MethodGate") -> Callable[..., Any]: ...


class _Inside(threading.local):
    caller: Caller | None = None


inside = _Inside()


class Gate:
    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        if module is None or torch.compiler.is_compiling() or inside.caller is None:
            return None
        return functools.partial(inside.caller.call, module)


class MethodGate:
    """Stands in a class for its method `function`, and gives just that outside such a call."""

    def __init__(self, function: FunctionType, selects: bool = False) -> None:
        self.function, self.selects = function, selects  # The second is as in `CompileUnit`.
        self.traced: Callable[..., Any] = function

    def enter(self, module: nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """The method, given what stands for `traced`."""
        return compiled

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        if module is None:
            return self.function
        if torch.compiler.is_compiling():  # Dynamo cannot bind a method.
            return functools.partial(self.function, module)
        if inside.caller is None:
            return self.function.__get__(module)
        return inside.caller.method(module, self)


nn.Module._compiled_call_impl = Gate()  # type: ignore[assignment]
