"""Where detfuse takes over the call of a module.

`nn.Module.__call__` calls `_compiled_call_impl` unless that is None, as it is for the class. Here
it stays None, except on a thread that is inside a call of an optimized model. So no module is
changed, and the same modules serve the original and the optimized model.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class _Inside(threading.local):
    call: Callable[..., Any] | None = None  # Takes a module, and then its arguments.


inside = _Inside()


class Gate:
    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        if module is None or torch.compiler.is_compiling() or inside.call is None:
            return None
        return functools.partial(inside.call, module)


nn.Module._compiled_call_impl = Gate()  # type: ignore[assignment]
