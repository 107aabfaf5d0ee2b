"""Follows the hooks of a model that NNCF has quantised.

NNCF finds a quantiser by the name of an op: the path of the module that runs it, the function, and
how often that has run. A mode of its own keeps those names during a call. A trace gets another
such mode, whose hooks are shadows. A module that is compiled by itself carries on from the call's
mode, and hands its counts back.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from . import equivalents
from .gate import routed
from .nodes import Effect
from .sandbox import Sandbox
from .trees import Untraceable

QUANTISER = f"{__name__}.quantize_range"


def steps_of(low: Tensor, extent: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """How many levels there are to a unit, and which of them is 0."""
    density = torch.full_like(extent, levels - 1) / extent
    return density, (-low * density).round()


def quantize_range(x: Tensor, low: Tensor, extent: Tensor, levels: int) -> Tensor:
    """Rounds to one of `levels` even steps from `low` on, step by step as NNCF does."""
    if has_torch_function([x]):
        return handle_torch_function(quantize_range, [x], x, low, extent, levels)
    density, zero = steps_of(low, extent, levels)
    return ((x.clamp(low, low + extent) - low) * density - zero).round() / density


def _is_nncfs(item: Any, name: str) -> bool:
    return type(item).__name__ == name and type(item).__module__.startswith("nncf.")


def is_wrapper(item: Any) -> bool:
    """Whether it is what NNCF puts in the place of a model's `forward`."""
    return _is_nncfs(item, "ForwardWithHooks")


def current_mode() -> Any:
    """NNCF's, if that is the innermost and at work."""
    count = torch._C._len_torch_function_stack()
    mode: Any = torch._C._get_function_stack_at(count - 1) if count else None
    return mode if _is_nncfs(mode, "FunctionHookMode") and mode.enabled else None


def has_wrapped_call(module: nn.Module) -> bool:
    """Whether NNCF's mode has replaced its `_call_impl`."""
    home = getattr(vars(module).get("_call_impl"), "__globals__", {})
    return str(home.get("__name__")).startswith("nncf.")


def position(mode: Any) -> tuple[Any, ...]:
    """All that decides which hooks a module meets, once the mode has it on its stack."""
    name = mode.get_current_relative_name()
    counts = [it for it in mode.op_calls.items() if it[0].startswith(f"{name}/")]
    return mode.model, name, sorted(it for it in counts if "_hook__" not in it[0])


def _carry_on(counts: dict[str, int]) -> None:
    current_mode().op_calls.update(counts)


class _Log(set[int]):
    """The ids of the modules that real code calls."""

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.add(id(module))
        return module._call_impl(*args, **kwargs)

    def method(self, module: nn.Module, method: Any) -> Callable[..., Any]:
        return functools.partial(method.function, module)

    def function(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    suppress = function


class Hooks:
    """Those of one trace."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._called = sandbox, set[int]()
        self._compared: list[Any] = []
        self.mode: Any = None
        self.effect: Effect | None = None

    @contextlib.contextmanager
    def calling(self, module: Any) -> Iterator[None]:
        self._called.add(id(module))
        self.mode.push_module_call_stack(module)
        try:
            yield
        finally:
            self.mode.pop_module_call_stack()

    def has_own(self) -> bool:
        """Whether the current module has hooks on its own ops."""
        if not self.mode:
            return False
        name, storage = self.mode.get_current_relative_name(), self.mode.hook_storage
        owners = (it.rsplit("/", 2) for it in (*storage.pre_hooks, *storage.post_hooks))
        return any(len(it) == 3 and it[0] == name for it in owners)

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        with self.mode.disable() if self.mode else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def _following(self, kind: type, model: nn.Module, stack: list[nn.Module]) -> Iterator[Any]:
        sandbox = self._sandbox
        if self.mode:
            sandbox.refuse("one model that NNCF has quantised calls another")
        storage = getattr(sandbox.shadow(model), "__nncf_hooks")
        with torch._C.DisableTorchFunction():
            mode = kind(model, sandbox.original(storage))
        names = mode.const_name_map
        mode.const_name_map = SimpleNamespace(
            get=lambda it: names.get(id(sandbox.originals.get(it)))
        )
        mode.hook_storage, mode.counter_reusing_shared_weights = storage, {}
        # It then leaves the modules as they are.
        mode.nested_enter_count, mode.module_call_stack = 1, list(stack)
        self.mode, self._called = mode, set()
        try:
            with mode:
                yield mode
        finally:
            self.mode = None

    def _compare(self, function: Callable[..., Any], copies: Any, mode: Any = None) -> None:
        """Has the real code run, in which the very same hooks must fire."""
        called, log = self._called, _Log()

        def compare() -> None:
            with _rewound(mode) if mode else contextlib.nullcontext(), routed(log):
                function(*copies[0], **copies[1])
            if log != called:
                raise Untraceable("this version of NNCF runs other hooks than a trace does")

        if function not in self._compared:
            self._compared.append(function)
            self._sandbox.comparisons.append(compare)

    def run_model(self, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for the wrapper of a model's `forward`."""
        sandbox, read = self._sandbox, self._sandbox.guards.read
        model, forward = (read(getattr, wrapper, it) for it in ("model", "orig_forward"))
        kind = type(wrapper).__call__.__globals__["FunctionHookMode"]
        if getattr(sandbox.shadow(model), "__nncf_hooks").is_empty():
            return sandbox.shadow(forward)(*args, **kwargs)
        copies = equivalents.outside(sandbox, (args, kwargs))
        with self._following(kind, model, [model]) as mode:
            args, kwargs = mode.process_model_inputs(args, kwargs)
            result = mode.process_model_outputs(sandbox.shadow(forward)(*args, **kwargs))
        self._compare(wrapper, copies)
        return result

    def run_module(self, real: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for the `forward` of the module on top of the stack of a call's own mode."""
        copies = equivalents.outside(self._sandbox, (args, kwargs))
        with self._following(type(real), real.model, real.module_call_stack) as mode:
            mode.op_calls.update(real.op_calls)
            result = self._sandbox.shadow(function)(*args, **kwargs)
        counts = dict(mode.op_calls.items() - real.op_calls.items())
        self.effect = functools.partial(_carry_on, counts)
        self._compare(function, copies, real)
        return result


@contextlib.contextmanager
def _rewound(mode: Any) -> Iterator[None]:
    """Enters a call's own mode, and leaves it as it was."""
    state = dict(vars(mode))
    mode.op_calls, mode.module_call_stack = copy.copy(mode.op_calls), [*mode.module_call_stack]
    mode.cache_parameters, mode.counter_reusing_shared_weights = {}, {}
    try:
        with mode:
            yield
    finally:
        vars(mode).update(state)
