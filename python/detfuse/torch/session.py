"""The compiled side of one optimized model: a dispatcher for each module that it calls."""

import difflib
import fnmatch
import functools
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from .._reports import InvalidError
from .capture.gate import Method, inside
from .capture.vision import add_gates, gated_methods
from .dispatch import GRADIENTS, Dispatcher, Obstacle, Settings, needs_gradients
from .options import Options
from .suppression import NAME as SUPPRESSION
from .suppression import Suppressor

Exclusion = str | type[nn.Module]

EVAL = "Call eval() on the optimized model."
HOOKS = "The modules beside and inside it are still compiled."
MAX_IDLE_CALLS = 16  # A module outside the model is forgotten after this many that miss it.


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
    """Whether other code stands where PyTorch calls `forward`, as NNCF's does."""
    home = getattr(module._call_impl, "__globals__", None)
    return home is not vars(all_modules) or "_call_impl" in vars(module)


def _matches(exclusion: Exclusion, path: str, module: nn.Module) -> bool:
    if isinstance(exclusion, str):
        return path == exclusion or fnmatch.fnmatchcase(path, exclusion)
    return isinstance(module, exclusion)


def _method_path(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")


def names_function(model: nn.Module, exclusion: Exclusion) -> bool:
    """Whether it is the name under which `explain` lists something that is no module."""
    modules = model.named_modules(remove_duplicate=False)
    methods = (_method_path(path, it) for path, of in modules for it in gated_methods(type(of)))
    return exclusion in (SUPPRESSION, *methods)


def require_match(model: nn.Module, exclusion: Exclusion, purpose: str) -> None:
    named = list(model.named_modules(remove_duplicate=False))
    if any(_matches(exclusion, *it) for it in named):
        return
    if isinstance(exclusion, str):
        word, names = exclusion, [path for path, _ in named]
    else:
        word, names = exclusion.__name__, sorted({type(it).__name__ for _, it in named})
    holding = sorted((it for it in names if word.strip("*") in it), key=len)
    near = dict.fromkeys(holding[:3] + difflib.get_close_matches(word, names, 5, 0))
    listed = ", ".join(repr(name) for name in near if name)
    raise InvalidError(f"no module to {purpose} matches {word!r}; near names are {listed}")


class MethodDispatcher(Dispatcher):
    """For a method that has a gate, of a module that runs its own code."""

    def __init__(self, module: nn.Module, path: str, method: Method, settings: Settings) -> None:
        path = _method_path(path, method.function.__name__)
        super().__init__(functools.partial(method.traced, module), path, settings)
        self.module, self.selects = module, method.selects

    @property
    def name(self) -> str:
        return f'the method "{self.path}"'

    @property
    def whole(self) -> bool:
        return False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        devices = (it.device for it in args if isinstance(it, torch.Tensor))
        if self.selects and not any(map(self.settings.options.on_gpu, devices)):
            return self.function(*args, **kwargs)  # The CPU has no waits for a plan to save.
        return self.dispatch(args, kwargs)


class ModuleDispatcher(Dispatcher):
    """The outermost one that can be traced is compiled whole. The others run their own code."""

    def __init__(self, module: nn.Module, path: str, session: "Session") -> None:
        super().__init__(
            lambda *args, **kwargs: module.forward(*args, **kwargs), path, session.settings
        )
        self.module, self._session = module, weakref.proxy(session)
        self.excluded = False
        self.methods: dict[Method, MethodDispatcher] = {}
        self.last_used: int | None = 0  # None for one of the model's own modules.
        add_gates(type(module))

    @property
    def name(self) -> str:
        return f'the module "{self.path}"' if self.path else "the model"

    @property
    def whole(self) -> bool:
        return not self.module._modules

    def locate(self, module: object) -> tuple[str, bool] | None:
        dispatcher = self._session.dispatchers.get(id(module))
        return dispatcher and (dispatcher.path, dispatcher.excluded)

    def hindrance(self) -> Obstacle | None:
        if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
            return Obstacle("every module has forward hooks", "Remove them to compile it.")
        for path, module in self.module.named_modules(prefix=self.path):
            if module.training:
                return Obstacle(f"{path or 'the model'} is in training mode", EVAL)
            if module._forward_hooks or module._forward_pre_hooks:
                return Obstacle(f"{path or 'the model'} has forward hooks", HOOKS)
        return GRADIENTS if needs_gradients(self.module.parameters()) else None

    def prepare(self) -> None:
        self._session.list_modules()


class Session:
    def __init__(self, model: nn.Module, options: Options, exclusions: Iterable[Exclusion]) -> None:
        self.model, self.settings, self.exclusions = model, Settings(options), tuple(exclusions)
        self.dispatchers: dict[int, ModuleDispatcher] = {}  # By their modules' ids.
        self.suppressor = Suppressor(self.settings)
        self._strangers = weakref.WeakValueDictionary[int, nn.Module]()
        self._calls = 1

    def list_modules(self) -> None:
        """Takes the model's modules as they are now."""
        known, members, hidden = self.dispatchers, {}, set[int]()
        for path, module in self.model.named_modules(remove_duplicate=False):
            if id(module) not in members:
                members[id(module)] = known.get(id(module)) or ModuleDispatcher(module, path, self)
                members[id(module)].path = path
            if any(_matches(it, path, module) for it in self.exclusions):
                hidden.update(map(id, module.modules()))
        for key, dispatcher in members.items():
            dispatcher.excluded, dispatcher.last_used = key in hidden, None
        self.dispatchers = members | {
            key: it
            for key, it in list(known.items())
            if key not in members and it.last_used and self._calls - it.last_used < MAX_IDLE_CALLS
        }

    def _dispatcher(self, module: nn.Module) -> ModuleDispatcher | None:
        """A module outside the model, such as a framework's copy of it, gets one in its second
        call. Many are made for one call alone."""
        if id(module) not in self.dispatchers:
            self.list_modules()
        if not (dispatcher := self.dispatchers.get(id(module))):
            if id(module) not in self._strangers:
                self._strangers[id(module)] = module
                return None
            dispatcher = ModuleDispatcher(module, f"<{type(module).__name__}>", self)
            self.dispatchers[id(module)] = dispatcher
        if dispatcher.last_used is not None:
            dispatcher.last_used = self._calls
        return dispatcher

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Each module that `function` calls on this thread goes through its dispatcher."""
        outer, inside.caller = inside.caller, self
        self._calls += outer is None
        try:
            return function(*args, **kwargs)
        finally:
            inside.caller = outer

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
            or module.training
            or _method_path(owner.path, method.function.__name__) in self.exclusions
        ):
            return functools.partial(method.function, module)
        if method not in owner.methods:
            owner.methods[method] = MethodDispatcher(module, owner.path, method, self.settings)
        return method.enter(module, owner.methods[method])

    def suppress(self, loop: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        spared = kwargs or self.model.training or SUPPRESSION in self.exclusions
        kept = None if spared else self.suppressor.run(loop, args)
        return loop(*args, **kwargs) if kept is None else kept

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = (
            None if isinstance(module, torch.jit.ScriptModule) else self._dispatcher(module)
        )
        if not dispatcher:
            return module._call_impl(*args, **kwargs)
        if dispatcher.excluded:
            outer, inside.caller = inside.caller, None
            try:
                return module._call_impl(*args, **kwargs)
            finally:
                inside.caller = outer
        if _has_hooks(module):
            dispatcher.note(dispatcher.hindrance() or Obstacle("it has backward hooks"))
            return module._call_impl(*args, **kwargs)
        if _has_own_call(module):
            dispatcher.note(Obstacle("its _call_impl has been replaced"))
            return module._call_impl(*args, **kwargs)
        return dispatcher.dispatch(args, kwargs)
