"""What is known of torchvision's own code, which is told from a patch by where it was written.

Its detectors select and paste in plain methods, of modules that no trace can stand for. So those
methods get gates, as does the loop of `batched_nms`. In a trace, a function whose loop or branch
follows the data is recorded as one op.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import handle_torch_function

from . import purity
from .gate import Caller, Method, gated, is_gated
from .sandbox import Sandbox

Call = Callable[..., Any]

DETECTION = "torchvision.models.detection"
BOXES = "torchvision.ops.boxes"
BATCHED_NMS, NMS_LOOP = f"{BOXES}.batched_nms", "_batched_nms_vanilla"
PASTE_MASKS = f"{DETECTION}.roi_heads.paste_masks_in_image"


def _own_name(item: Any) -> str:
    """The module and the name of a function that torchvision defines, or else nothing."""
    if type(item) is not FunctionType:
        return ""
    module, code = str(item.__globals__.get("__name__")), item.__code__
    own = module.startswith("torchvision.") and code.co_filename == item.__globals__.get("__file__")
    return f"{module}.{code.co_name}" if own else ""


def _unwrapped(item: Any) -> Any:
    """Gates and TorchScript's decorators only pass a call on."""
    plain = type(item) is FunctionType
    passes = is_gated(item) or plain and purity.is_library(item.__globals__.get("__name__"))
    return inspect.unwrap(item) if passes else item


# Gates


def _on_copies(function: Call, module: nn.Module, result: Any, /, *args: Any) -> Any:
    return function(module, [dict(it) for it in result], *args)


class _Postprocess(Method):
    """The method writes into the dicts that it is given, which a trace may not."""

    def __init__(self, function: FunctionType) -> None:
        super().__init__(function)
        self.traced = functools.partial(_on_copies, function)

    def enter(self, module: nn.Module, compiled: Call) -> Call:
        def postprocess(*args: Any, **kwargs: Any) -> Any:
            result = args[0] if args and not kwargs else None
            if type(result) is not list or any(type(it) is not dict for it in result):
                return self.function(module, *args, **kwargs)
            for given, made in zip(result, compiled(*args), strict=True):
                given.update(made)
            return result

        return postprocess


METHODS: dict[str, Callable[[FunctionType], Method]] = {
    f"{DETECTION}.roi_heads.postprocess_detections": functools.partial(Method, selects=True),
    f"{DETECTION}.transform.postprocess": _Postprocess,
}


def _suppress(loop: FunctionType, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
    return caller.suppress(loop, *args, **kwargs)


def gated_methods(kind: type) -> list[str]:
    """The names of those that `add_gates` looks for."""
    homes = {it.__module__ for it in kind.__mro__}
    named = (it.rpartition(".") for it in METHODS)
    return [name for home, _, name in named if home in homes and hasattr(kind, name)]


def add_gates(kind: type) -> None:
    """To those of a module's classes that are torchvision's, and to the loop of `batched_nms`."""
    for base in (it for it in kind.__mro__ if str(it.__module__).startswith(DETECTION)):
        for name, member in list(vars(base).items()):
            if method := METHODS.get(_own_name(member)):
                setattr(base, name, gated(member, method(member)))
    loop: Any = getattr(boxes := sys.modules.get(BOXES), NMS_LOOP, None)
    if not is_gated(loop) and _own_name(_unwrapped(loop)) == f"{BOXES}.{NMS_LOOP}":
        setattr(boxes, NMS_LOOP, gated(loop, functools.partial(_suppress, loop)))


# Functions


def _names(code: CodeType) -> set[str]:
    inner = (_names(it) for it in code.co_consts if type(it) is CodeType)
    return set(code.co_names).union(*inner)


def is_patched(item: FunctionType, sandbox: Sandbox) -> bool:
    """Whether other code stands for any of the helpers or ops that it reaches."""
    functions, read = [_unwrapped(item)], sandbox.guards.read
    for function in functions:
        for name in sorted(_names(read(getattr, function, "__code__"))):
            for op in (read(dict.get, vars(it), name) for it in (torch, nn.functional)):
                if purity.is_patch(op) or purity.is_pure(op) and sandbox.shadow(op) is not op:
                    return True
            helper = _unwrapped(read(dict.get, function.__globals__, name))
            if _own_name(helper).endswith(f".{name}"):
                functions += [helper] * (helper not in functions)
            elif not (helper is None or isinstance(helper, ModuleType) or purity.is_pure(helper)):
                return True
    return False


def _one_op(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """The tracer runs the function itself, and so does a call in which it has no rule."""
    arguments = inspect.signature(function).bind(*args, **kwargs)
    arguments.apply_defaults()
    return handle_torch_function(function, (), *arguments.args)


def stand_in(item: Any, sandbox: Sandbox, selects: bool) -> Call | None:
    """What traced code calls in place of a function, unless that is traced line by line."""
    name = _own_name(item)
    if not (name == PASTE_MASKS or (selects and name == BATCHED_NMS)) or is_patched(item, sandbox):
        return None
    sandbox.guards.read(getattr, item, "__defaults__")
    return functools.partial(_one_op, item)
