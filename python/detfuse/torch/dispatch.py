"""Stands in for a function: runs a compiled variant of it, makes one, or runs the function."""

import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from .._reports import log, progress
from .maps import Map, settle
from .target import Target
from .tracer import PLAIN, CallsForeignCode, is_argument, is_tensor
from .trees import Untraceable, flatten
from .variant import Variant
from .watch import Watch

MAX_VARIANTS = 32
MAX_BRANCHES = 3  # Variants that differ only in their sizes. Each holds a copy of the weights.
# Tracing stops after this many in a row that served one call each. One for the same kind of
# arguments as an earlier one counts as four.
MAX_WASTE = 32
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
        self.verdict: Untraceable | None = None  # Why it is not traced again.
        self.obstacle: Obstacle | None = None  # Why its last call was.
        self._waste, self._fails_when_empty = 0, False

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
        if self.verdict and not self.variants:
            return self.run_original(args, kwargs)
        arguments: list[Any] = []
        try:
            structure = flatten((args, kwargs), is_argument, arguments)
        except Untraceable as reason:
            self.verdict = Untraceable(*reason.args)
            return self.run_original(args, kwargs)
        self.obstacle = _unsuitable([*filter(is_tensor, arguments)])
        for variant in () if self.obstacle else self.variants:
            if variant.fits(structure, arguments) and variant.watch.holds():
                if needs_gradients(variant.watch.tensors):
                    self.obstacle = GRADIENTS
                    break
                try:
                    result = variant.run(arguments)
                except Exception:  # If the arguments are at fault, the function will say how.
                    log.debug("a variant of %s does not hold", self.path, exc_info=True)
                    continue
                self._waste = 0
                return result
        return self._miss(structure, arguments, args, kwargs)

    def run_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(self.verdict, CallsForeignCode):  # It would not notice a `Map`.
            flatten((args, kwargs), lambda it: settle([it]), [])
        return self.function(*args, **kwargs)

    def _miss(
        self, structure: Any, arguments: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.obstacle = self.obstacle or self.hindrance()
        if self.obstacle and self.obstacle.advice:
            reason, advice = self.obstacle
            self.settings.say_once(advice, f"{reason}, so its original code runs. {advice}")
        # Code often has a way of its own for empty tensors, which tells nothing about the others.
        empty = any(is_tensor(it) and it.numel() == 0 for it in arguments)
        if self.obstacle or self.verdict or (empty and self._fails_when_empty):
            return self.run_original(args, kwargs)
        outcome, watch = self._compile(structure, arguments)
        if isinstance(outcome, Variant) and not needs_gradients(watch.tensors):
            return outcome.run(arguments)
        if isinstance(outcome, CallsForeignCode):
            settle(arguments)
        result = self.function(*args, **kwargs)  # If this raises, the arguments were at fault.
        if isinstance(outcome, Untraceable) and not watch.holds():
            outcome = self._compile(structure, arguments)[0]  # It may just have filled a cache.
        if isinstance(outcome, Untraceable):
            self._fails_when_empty |= empty
            self.verdict = None if empty else outcome
        return result

    def _compile(self, structure: Any, arguments: list[Any]) -> tuple[Variant | Untraceable, Watch]:
        with _tracing, progress(f"compiling {self.path or 'the model'}"):
            watch = Watch([], self.settings.excluded)
            known = any(it.fits(structure, arguments) for it in self.variants)
            self.variants = [it for it in self.variants if it.watch.holds()]
            rivals = [it for it in self.variants if it.fits(structure, arguments)]
            try:
                if self._waste >= MAX_WASTE:
                    raise Untraceable("its arguments or its state are of a new kind in each call")
                if len(rivals) >= MAX_BRANCHES and not self.whole:
                    raise Untraceable("its code takes many paths, according to the sizes")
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
            self._waste += 4 if known else 1
            self.variants = [variant, *self.variants][:MAX_VARIANTS]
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
