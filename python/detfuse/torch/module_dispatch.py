"""The dispatchers of a module and of its methods."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from . import script_calls, script_spans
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
    def call_script(self, dispatcher: Dispatcher, /, *args: Any) -> Any: ...


def is_training(module: nn.Module) -> bool:
    """A frozen TorchScript module has no such mode. That of a scripted list of modules has no
    effect, and may be a constant that `eval` cannot change."""
    return getattr(module, "training", False) and not script.is_container(module)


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


class SpanDispatcher(Dispatcher):
    """For some layers of a TorchScript module that runs its own code."""

    def __init__(self, span: script_spans.Span, owner: Dispatcher) -> None:
        first, last = span.layers[0], span.layers[-1]
        title = f"layer {first}" if first == last else f"layers {first} to {last}"
        super().__init__(span.function, joined(owner.path, title), owner.settings)
        self.span, self._owner = span, owner

    @property
    def whole(self) -> bool:
        return len(self.span.layers) == 1

    def locate(self, module: object) -> tuple[str, bool] | None:
        return self._owner.locate(module)

    def count_weights(self) -> int:
        return self.span.weights

    def run_original(self, args: tuple[Any, ...], kwargs: dict[str, Any], refused: bool) -> Any:
        return (self.span.cut() if refused else self.function)(*args)


@dataclass
class Visit:
    """Shared by a module outside the model and those inside it."""

    last_call: int


class ModuleDispatcher(Dispatcher):
    """The outermost one that can be traced is compiled whole. The others run their own code."""

    def __init__(self, module: nn.Module, path: str, session: Host) -> None:
        called = script.called_for(module)
        super().__init__(
            lambda *args, **kwargs: called.forward(*args, **kwargs), path, session.settings
        )
        self.module, self._session = module, weakref.proxy(session)
        self.methods: dict[Method, MethodDispatcher] = {}
        self.spans: list[SpanDispatcher] = []
        self.visit: Visit | None = None  # None for one of the model's own modules.
        self._opened: Callable[..., Any] | None = None
        add_gates(type(module))

    @property
    def name(self) -> str:
        return f'the module "{self.path}"' if self.path else "the model"

    @property
    def whole(self) -> bool:
        return not self.module._modules

    def count_weights(self) -> int:
        # A parameter of another name, or one of an embedding, may be a table.
        layers = (
            it
            for it in self.module.modules()
            if "Embedding" not in getattr(it, "original_name", type(it).__name__)
        )
        named = (pair for it in layers for pair in it.named_parameters(recurse=False))
        return sum(it.numel() for name, it in named if name.endswith("weight") and it.dim() > 1)

    def run_original(self, args: tuple[Any, ...], kwargs: dict[str, Any], refused: bool) -> Any:
        if not (refused and script.has_scripted_forward(self.module)):
            return self.function(*args, **kwargs)
        if not self._opened:
            modules = (it.module for it in self._session.dispatchers.values())
            scripted = [*filter(script.is_module, modules)]
            self._opened = script_calls.opened(self.module, scripted, self._route, self._adopt)
        return self._opened(*args, **kwargs)

    def _route(self, module: nn.Module) -> Callable[..., Any] | None:
        session, key = self._session, id(module)
        if key not in session.dispatchers or session.dispatchers[key].excluded:
            return None
        return lambda *args: session.call_script(session.dispatchers[key], *args)

    def _adopt(self, span: script_spans.Span) -> Callable[..., Any]:
        """Its ops lack the path of an inlined submodule, which `keep_fp32` might name."""
        paths = (path for path, _ in self.module.named_modules(prefix=self.path))
        if len({*map(self.settings.options.keeps_fp32, paths)}) > 1:
            return span.function
        self.spans.append(dispatcher := SpanDispatcher(span, self))
        self.spans.sort(key=lambda it: it.span.layers.start)
        return lambda *args: self._session.call_script(dispatcher, *args)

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
