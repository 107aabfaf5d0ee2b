"""The compiled side of one optimized model: a dispatcher for each module that it calls."""

import functools
import weakref
from collections.abc import Callable, Container, Iterable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from . import costs, meter
from .capture import nncf
from .capture.gate import Method, gate_native, inside, routed
from .dispatch import Dispatcher, Obstacle, Settings
from .exclusions import Exclusion, joined, matches
from .frameworks import MMCV_NMS
from .module_dispatch import MethodDispatcher, ModuleDispatcher, Visit, is_training
from .observers import Unobserved, is_observed
from .options import Options
from .suppression import NAME as SUPPRESSION
from .suppression import Suppressor, is_worth_a_plan

MAX_IDLE_CALLS = 16  # A module outside the model is forgotten after this many that miss it.
MAX_COPIES = 4  # So many modules outside the model are compiled in their first call.
LITTLE = "the model gains little, since {} compiled. detfuse.torch.explain(model) tells why."


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def _has_own_call(module: nn.Module) -> bool:
    """Whether other code stands where PyTorch calls `forward`."""
    home = getattr(module._call_impl, "__globals__", None)
    return home is not vars(all_modules) or "_call_impl" in vars(module)


def _outline(module: nn.Module) -> tuple[type, list[str]]:
    return type(module), [name for name, _ in module.named_children()]


_Dispatchers = dict[int, ModuleDispatcher]  # By their modules' ids.


class Session:
    def __init__(self, model: nn.Module, options: Options, exclusions: Iterable[Exclusion]) -> None:
        self.model, self.settings, self.exclusions = model, Settings(options), tuple(exclusions)
        self.dispatchers: _Dispatchers = {}
        self.suppressor = Suppressor(self.settings)
        self._strangers = weakref.WeakValueDictionary[int, nn.Module]()
        self._functions: dict[Callable[..., Any], Dispatcher] = {}
        self._calls, self._copies = 1, 0
        self.copies: list[weakref.ref[Session]] = []  # Those of the model's copies.
        self.meter: meter.Meter | None = None  # That of the last call that was counted.
        self._counted: dict[Any, int] = {}  # The changes so far, for each kind of call.
        gate_native(MMCV_NMS)

    @property
    def functions(self) -> list[Dispatcher]:
        return [*self._functions.values()]

    def _list(self, root: nn.Module, prefix: str, skipped: Container[int] = ()) -> _Dispatchers:
        """A copy of one of the model's modules takes that one's exclusions."""
        members, hidden = dict[int, ModuleDispatcher](), set[int]()
        own = self.model.named_modules() if prefix else [("", root)]
        homes = [path for path, it in own if _outline(it) == _outline(root)]
        for path, module in root.named_modules(remove_duplicate=False):
            if id(module) not in members and id(module) not in skipped:
                full = joined(prefix, path)
                known = self.dispatchers.get(id(module)) or ModuleDispatcher(module, full, self)
                members[id(module)], known.path = known, full
            paths = [joined(it, path) for it in homes or [prefix]]
            if any(matches(it, path, module) for it in self.exclusions for path in paths):
                hidden.update(map(id, module.modules()))
        for key, dispatcher in members.items():
            dispatcher.excluded = key in hidden
        return members

    def list_modules(self) -> None:
        """Takes the model's modules as they are now."""
        members = self._list(self.model, "")
        for dispatcher in members.values():
            dispatcher.visit = None
        self.dispatchers = members | {
            key: it
            for key, it in list(self.dispatchers.items())
            if key not in members and it.visit and self._calls - it.visit.last_call < MAX_IDLE_CALLS
        }

    def _dispatcher(self, module: nn.Module) -> ModuleDispatcher | None:
        """Many modules outside the model are made for one call alone, and so get one only in their
        second call, if they hold anything. A framework's copy of the model gets one at once."""
        bare = not (module._modules or module._parameters or module._buffers)
        if id(module) not in self.dispatchers and not (bare and id(module) in self._strangers):
            self.list_modules()
        if not (dispatcher := self.dispatchers.get(id(module))):
            if bare or id(module) not in self._strangers:
                self._strangers[id(module)] = module
                borrows = any(id(it) in self.dispatchers for it in module.modules())
                if borrows or not module._modules or self._copies >= MAX_COPIES:
                    return None
                self._copies += 1
            found = self._list(module, f"<{type(module).__name__}>", self.dispatchers)
            visit = Visit(self._calls)
            for it in found.values():
                it.visit = visit
            self.dispatchers = self.dispatchers | found
            dispatcher = found[id(module)]
        if dispatcher.visit:
            dispatcher.visit.last_call = self._calls
        return dispatcher

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Each module that `function` calls on this thread goes through its dispatcher."""
        outer, inside.caller = inside.caller, self
        self._calls += outer is None
        try:
            name = getattr(function, "__name__", "")
            kind = name, torch.is_grad_enabled(), is_training(self.model)
            if outer is self or self._counted.get(kind) == self.settings.changes:
                return function(*args, **kwargs)
            with (made := meter.Meter(id(self))).counting():
                result = function(*args, **kwargs)
        finally:
            inside.caller = outer
        self._counted[kind] = self.settings.changes
        if made.owners:
            self.meter = made
            if meter.is_little(made) and not self.settings.said:  # Another warning has told why.
                share = costs.percent(made.compiled, made.total)
                what = f"{share} of its multiply-adds are" if made.compiled else "nothing is"
                self.settings.say_once("little", LITTLE.format(what))
        return result

    def _metered(self, dispatcher: Dispatcher, module: Any, call: Callable[[], Any]) -> Any:
        if found := meter.find(id(self)):
            with Unobserved():
                observed = torch._C._get_tracing_state() or found.owner is None and is_observed()
            if not observed:
                return found.run(dispatcher, module, call)
        return call()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's `forward`, which leaves out its own hooks."""
        if _has_hooks(self.model) or _has_own_call(self.model):
            return self.run(self.model.forward, *args, **kwargs)
        return self.run(self.call, self.model, *args, **kwargs)

    def method(self, module: nn.Module, method: Method) -> Callable[..., Any]:
        owner = self.dispatchers.get(id(module))
        if (
            not owner
            or owner.excluded
            or is_training(module)
            or joined(owner.path, method.function.__name__) in self.exclusions
        ):
            return functools.partial(method.function, module)
        if method not in owner.methods:
            owner.methods[method] = MethodDispatcher(module, owner.path, method, self.settings)
        return method.enter(module, owner.methods[method])

    def function(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For mmcv's `nms`, which models call where no module is traced."""
        if not is_worth_a_plan(args) or is_training(self.model) or SUPPRESSION in self.exclusions:
            return function(*args, **kwargs)
        if function not in self._functions:
            name = f"{function.__module__}.{function.__name__}"
            self._functions[function] = Dispatcher(function, name, self.settings)
        dispatcher = self._functions[function]
        return self._metered(dispatcher, None, lambda: dispatcher.dispatch(args, kwargs))

    def suppress(self, loop: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        spared = kwargs or is_training(self.model) or SUPPRESSION in self.exclusions
        with Unobserved():
            kept = None if spared else self.suppressor.run(loop, args)
        return loop(*args, **kwargs) if kept is None else kept

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (dispatcher := self._dispatcher(module)):
            return module._call_impl(*args, **kwargs)
        return self._metered(dispatcher, module, lambda: self._call(dispatcher, args, kwargs))

    def call_script(self, dispatcher: Dispatcher, /, *args: Any) -> Any:
        """For a call that TorchScript makes, which runs no hooks of Python's."""
        return self._metered(dispatcher, None, lambda: dispatcher.dispatch(args, {}))

    def _call(self, dispatcher: ModuleDispatcher, args: Any, kwargs: Any) -> Any:
        module = dispatcher.module
        if dispatcher.excluded:
            with routed(None):
                return module._call_impl(*args, **kwargs)
        if _has_hooks(module):
            dispatcher.note(dispatcher.hindrance() or Obstacle("it has backward hooks"))
        elif not _has_own_call(module):
            return dispatcher.dispatch(args, kwargs)
        elif nncf.has_wrapped_call(module) and (mode := nncf.current_mode()):
            mode.push_module_call_stack(vars(module)["_call_impl"].__self__)
            try:
                return dispatcher.dispatch(args, kwargs, mode)
            finally:
                mode.pop_module_call_stack()
        else:
            dispatcher.note(Obstacle("its _call_impl has been replaced"))
        return module._call_impl(*args, **kwargs)
