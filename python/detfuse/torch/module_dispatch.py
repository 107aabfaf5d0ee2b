"""The dispatchers of a module and of its methods."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from . import script_calls
from .capture import script
from .capture.gate import Method
from .capture.vision import add_gates
from .dispatch import GRADIENTS, Dispatcher, Obstacle, Settings, needs_gradients
from .exclusions import joined

EVAL = "Call eval() on the optimized model."
HOOKS = "The modules beside and inside it are still compiled."


class Host(Protocol):
    """The session of the optimized model."""

    settings: Settings
    dispatchers: dict[int, "ModuleDispatcher"]

    def list_modules(self) -> None: ...
    def call_script(self, module: nn.Module, /, *args: Any) -> Any: ...


def is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # A frozen TorchScript module has no such mode.


class MethodDispatcher(Dispatcher):
    """For a method that has a gate, of a module that runs its own code."""

    def __init__(self, module: nn.Module, path: str, method: Method, settings: Settings) -> None:
        path = joined(path, method.function.__name__)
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


@dataclass
class Visit:
    """Shared by a module outside the model and those inside it."""

    last_call: int


class ModuleDispatcher(Dispatcher):
    """The outermost one that can be traced is compiled whole. The others run their own code."""

    def __init__(self, module: nn.Module, path: str, session: Host) -> None:
        # Only TorchScript may call a submodule of one that was traced. This is what it calls.
        called = vars(module).get("_actual_script_module", module)
        super().__init__(
            lambda *args, **kwargs: called.forward(*args, **kwargs), path, session.settings
        )
        self.module, self._session = module, weakref.proxy(session)
        self.methods: dict[Method, MethodDispatcher] = {}
        self.visit: Visit | None = None  # None for one of the model's own modules.
        self._opened: Callable[..., Any] | None = None
        add_gates(type(module))

    @property
    def name(self) -> str:
        return f'the module "{self.path}"' if self.path else "the model"

    @property
    def whole(self) -> bool:
        return not self.module._modules

    def run_original(self, args: tuple[Any, ...], kwargs: dict[str, Any], refused: bool) -> Any:
        if not (refused and script.is_module(self.module)) or self.whole:
            return self.function(*args, **kwargs)
        self._opened = self._opened or script_calls.opened(self.module, self._route)
        return self._opened(*args, **kwargs)

    def _route(self, module: nn.Module) -> Callable[..., Any] | None:
        place, session = self.locate(module), self._session
        return (
            (lambda *args: session.call_script(module, *args)) if place and not place[1] else None
        )

    def locate(self, module: object) -> tuple[str, bool] | None:
        dispatcher = self._session.dispatchers.get(id(module))
        return dispatcher and (dispatcher.path, dispatcher.excluded)

    def hindrance(self) -> Obstacle | None:
        if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
            return Obstacle("every module has forward hooks", "Remove them to compile it.")
        for path, module in self.module.named_modules(prefix=self.path):
            if is_training(module):
                return Obstacle(f"{path or 'the model'} is in training mode", EVAL)
            if module._forward_hooks or module._forward_pre_hooks:
                return Obstacle(f"{path or 'the model'} has forward hooks", HOOKS)
        return GRADIENTS if needs_gradients(self.module.parameters()) else None

    def prepare(self) -> None:
        self._session.list_modules()
