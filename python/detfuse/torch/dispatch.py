"""Stands in for a function: runs a compiled variant of it, makes one, or runs the function."""

import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from .._reports import log, progress
from .maps import Map
from .target import Target
from .tracer import PLAIN, is_argument, is_tensor
from .trees import Untraceable, flatten
from .variant import Variant
from .watch import Watch

MAX_VARIANTS = 8  # Also the most traces in a row that may serve only one call each.
_tracing = threading.RLock()


class Obstacle(NamedTuple):
    """What rules out compiled code for now. One with advice is said aloud, once."""

    reason: str
    advice: str = ""


GRADIENTS = Obstacle("gradients are needed", "Call it under torch.no_grad() or inference_mode().")


@dataclass
class Settings:
    """Shared by the dispatchers of one model."""

    target: Target
    excluded: list[nn.Module] = field(default_factory=list)
    said: set[str] = field(default_factory=set)

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            warnings.warn(f"detfuse: {message}", stacklevel=2)


class Dispatcher:
    marks_maps = False  # Whether its results may be `Map`s.

    def __init__(self, function: Callable[..., Any], path: str, settings: Settings) -> None:
        self.function, self.path, self.settings = function, path, settings
        self.variants: list[Variant] = []
        self.verdict: Untraceable | None = None  # Why it is left to PyTorch for good.
        self.obstacle: Obstacle | None = None  # Why its last call was.
        self._unused = 0

    @property
    def whole(self) -> bool:
        """Whether there is nothing smaller to compile."""
        return True

    def state(self) -> list[Any]:
        return [self.function]

    def hindrance(self) -> Obstacle | None:
        """One that lies in its state."""
        weights = Watch(self.state()).tensors if torch.is_grad_enabled() else []
        return GRADIENTS if needs_gradients(weights) else None

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments: list[Any] = []
        try:
            structure = self.verdict or flatten((args, kwargs), is_argument, arguments)
        except Untraceable as reason:
            self.verdict = reason.with_traceback(None)
        if self.verdict:
            return self.function(*args, **kwargs)
        self.obstacle = _unsuitable([*filter(is_tensor, arguments)])
        for variant in () if self.obstacle else self.variants:
            if variant.fits(structure, arguments) and variant.watch.holds():
                if needs_gradients(variant.watch.tensors):
                    self.obstacle = GRADIENTS
                    break
                try:
                    result = variant.run(arguments)
                except Exception:  # If the arguments are at fault, the function will say how.
                    continue
                self._unused = 0
                return result
        return self._miss(structure, arguments, args, kwargs)

    def _miss(
        self, structure: Any, arguments: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.obstacle = self.obstacle or self.hindrance()
        if self.obstacle:
            reason, advice = self.obstacle
            if advice:
                self.settings.say_once(advice, f"{reason}, so its original code runs. {advice}")
            return self.function(*args, **kwargs)
        variant, watch = self._compile(structure, arguments)
        if isinstance(variant, Variant) and not needs_gradients(watch.tensors):
            return variant.run(arguments)
        # The function's own errors are the caller's to see, and are no verdict on it.
        result = self.function(*args, **kwargs)
        # A first call may fill a cache that later ones only read.
        if not isinstance(variant, Variant) and not watch.holds():
            variant = self._compile(structure, arguments)[0]
        if not isinstance(variant, Variant):
            self.verdict = variant
        return result

    def _compile(self, structure: Any, arguments: list[Any]) -> tuple[Variant | Untraceable, Watch]:
        with _tracing, progress(f"compiling {self.path or 'the model'}"):
            watch = Watch([], self.settings.excluded)
            try:
                if self._unused >= MAX_VARIANTS:
                    raise Untraceable("its arguments or its state are of a new kind in each call")
                watch.add(self.state())
                variant = Variant(
                    self.function,
                    structure,
                    arguments,
                    watch=watch,
                    path=self.path,
                    excluded=self.settings.excluded,
                    target=self.settings.target,
                    marks_maps=self.marks_maps,
                    whole=self.whole,
                )
            except Untraceable as reason:
                return type(reason)(*reason.args), watch
            except Exception as error:
                log.debug("tracing %s failed", self.path, exc_info=True)
                return Untraceable(f"tracing it raised {error!r}"), watch
            self._unused += 1
            kept = [it for it in self.variants if it.watch.holds()]
            self.variants = [variant, *kept][:MAX_VARIANTS]
        target = self.settings.target
        if target.precision != "fp32" and not target.on_gpu(variant.device):
            self.settings.say_once(
                "precision", "the CPU computes in fp32, whatever `precision` says"
            )
        return variant, watch


def needs_gradients(tensors: Iterable[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _unsuitable(tensors: list[torch.Tensor]) -> Obstacle | None:
    if torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
        return Obstacle("another tool is tracing it")
    if not tensors or any(type(it) not in (*PLAIN, Map) for it in tensors):
        return Obstacle("it takes no plain tensors")
    with torch._C.DisableTorchFunctionSubclass():
        if not all(it.is_cpu or it.is_cuda for it in tensors):
            return Obstacle("it is on neither a CPU nor an NVIDIA GPU")
        if torch.is_autocast_enabled(tensors[0].device.type):
            return Obstacle("autocast is on", "Give `precision` to optimize instead.")
        return GRADIENTS if needs_gradients(tensors) else None
