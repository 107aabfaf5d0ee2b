"""Stands in for a function: runs a specialisation of it, makes one, or runs the function."""

import itertools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._reports import log, progress
from . import meter
from .capture.calls import Call, CompileUnit
from .capture.guards import Guards
from .capture.purity import TENSORS, is_library
from .capture.steps import Declined, Miss
from .capture.trees import Postponed, Untraceable
from .observers import Unobserved, is_observed
from .options import Options
from .rules.numerics import Numerics
from .specialisation import Failure, Specialisation

MAX_SPECIALISATIONS = 32
MAX_BRANCHES = 3  # Specialisations for the same kinds of tensors. Each holds a copy of the weights.
# Tracing stops after this many in a row that served one call each. One for the same kind of
# arguments as an earlier one counts as four.
MAX_WASTE = 32
MAX_CHANGES = 6  # Each makes the next call a counted one, which is slower.


@dataclass
class Settings:
    """Shared by all the modules of one model."""

    options: Options
    said: set[str] = field(default_factory=set)
    changes: int = 0  # How often a dispatcher has begun or ceased to run compiled code.

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            inner = itertools.takewhile(lambda it: is_library(it.f_globals.get("__name__")), frames)
            warnings.warn(f"detfuse: {message}", stacklevel=len(list(inner)) + 1)


class Obstacle(NamedTuple):
    """What rules out compiled code for now. One with advice is said aloud, once."""

    reason: str
    advice: str = ""


GRADIENTS = Obstacle("gradients are needed", "Call it under torch.no_grad() or inference_mode().")
_MISSED = Obstacle("no specialisation holds")


class _Unserved(NamedTuple):
    refusal: Untraceable | None  # That of a new trace.
    guards: Guards  # What that had read.


class Dispatcher(CompileUnit):
    def __init__(self, function: Callable[..., Any], path: str, settings: Settings) -> None:
        super().__init__(function, path)
        self.settings, self.excluded = settings, False
        self.specialisations: list[Specialisation] = []
        # Why it is not traced again: under each state of autocast, and the latest of those.
        self._verdicts: dict[Numerics, Untraceable] = {}
        self.verdict: Untraceable | None = None
        self.obstacle: Obstacle | None = None  # Why its last call ran the function.
        self._waste, self.fails_when_empty = 0, False
        self.served, self._changes = False, 0  # Whether compiled code has served its last call.
        self._compiling = threading.RLock()

    @property
    def name(self) -> str:
        """For a message."""
        return self.path

    def hindrance(self) -> Obstacle | None:
        """One that lies in its state."""
        return None

    def count_weights(self) -> int:
        """Those of its layers, from which their multiply-adds can be estimated."""
        return 0

    def prepare(self) -> None:
        """Comes before each trace."""

    def note(self, obstacle: Obstacle | None) -> None:
        self.obstacle = obstacle
        if obstacle and obstacle.advice:
            message = f"{obstacle.reason}, so its original code runs. {obstacle.advice}"
            self.settings.say_once(obstacle.advice, message)

    def run_original(self, args: tuple[Any, ...], kwargs: dict[str, Any], refused: bool) -> Any:
        """It is `refused` if no trace can stand for it, and not only for this call."""
        return self.function(*args, **kwargs)

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], nncf_mode: Any = None) -> Any:
        """`nncf_mode` is given if it has this function's module on top of its stack."""
        verdict = self.verdict and self._verdicts.get(Numerics.current(with_tf32=False))
        if verdict and not self.specialisations:
            return self.run_original(args, kwargs, True)
        with (unobserved := Unobserved(nncf_mode)):
            result = self._attempt(call := Call(args, kwargs, nncf_mode), learn=not verdict)
        self._set_served(served := type(result) is not _Unserved)
        if served:
            for effect in call.effects:
                effect()
            return result
        refusal, guards = result
        result = self.run_original(args, kwargs, bool(refusal or verdict))  # It may well raise.
        with unobserved:
            if (
                refusal and not nncf_mode and not guards.objects_hold()
            ):  # It may have filled a cache.
                refusal = self._compile(Call(args, kwargs), self.specialisations)[0]
                if not refusal:
                    self._set_served(True)
                    meter.count_as_compiled(self)
        self._warn_of(call, refusal)
        # Code often has a way of its own for empty tensors, which tells nothing about the others.
        if refusal and call.empty:
            self.fails_when_empty = True
        elif refusal:
            self.verdict = self._verdicts[Numerics.current(with_tf32=False)] = refusal
        return result

    def _set_served(self, served: bool) -> None:
        if served != self.served and self._changes < MAX_CHANGES:
            self._changes, self.settings.changes = self._changes + 1, self.settings.changes + 1
        self.served = served

    def _attempt(self, call: Call, learn: bool) -> Any:
        """The result of compiled code, or else `_Unserved`."""
        tried = self.specialisations
        self.obstacle = obstacle = unsuitable(call, self.settings.options)
        result = obstacle or self._serve(call, tried)
        if type(result) is not Obstacle:
            self._waste = 0
            return result
        self.note(obstacle := self.hindrance() if result is _MISSED else result)
        if obstacle or not learn or (call.empty and self.fails_when_empty):
            return _Unserved(None, Guards())
        refusal, guards = self._compile(call, tried)
        if type(refusal) is Postponed and not call.empty:
            self._waste += 4
            refusal, result = None, Obstacle(str(refusal))
        else:
            result = _MISSED if refusal else self._serve(call, self.specialisations)
        if type(result) is not Obstacle:
            return result
        self.note(None if result is _MISSED else result)
        return _Unserved(refusal, guards)

    def _serve(self, call: Call, specialisations: list[Specialisation]) -> Any:
        """The result, or an `Obstacle`. A specialisation has no effect unless it succeeds."""
        for specialisation in (it for it in specialisations if it.fits(call) and it.guards.hold()):
            if needs_gradients(specialisation.guards.weights.tensors):
                return GRADIENTS
            try:
                return specialisation.run(call)
            except Declined as reason:
                return Obstacle(str(reason))
            except Exception as error:
                log.debug("a specialisation of %s does not hold", self.path, exc_info=True)
                if not isinstance(error, Miss):
                    call.error = repr(error)
        return _MISSED

    def _warn_of(self, call: Call, refusal: Untraceable | None = None) -> None:
        """For a call that the original code has served, so that its arguments were not at fault."""
        if isinstance(refusal, Failure):
            cause = str(refusal)
        elif call.error:
            cause = f"its compiled form raised {call.error}"
        else:
            return
        self.settings.say_once(
            "failure",
            f"{self.name} runs its original code, since {cause.rstrip('.')}. Other parts may fail "
            "too, with no further warning: detfuse.torch.explain lists them.",
        )

    def _compile(
        self, call: Call, tried: list[Specialisation]
    ) -> tuple[Untraceable | None, Guards]:
        """Adds a specialisation, or tells why not. Also gives what the trace has read."""
        guards, options = Guards(), self.settings.options
        with self._compiling, progress(f"compiling {self.path or 'the model'}"):
            if any(it not in tried and it.fits(call) for it in self.specialisations):
                return None, guards  # Another thread was first.
            known = any(it.takes_tensors_of(call) for it in self.specialisations)
            # The guards of the others may ask for other settings than this call's.
            self.specialisations = [
                it
                for it in self.specialisations
                if (it.guards if it.takes_tensors_of(call) else it.guards.weights).hold()
            ]
            rivals = sum(it.takes_tensors_of(call) for it in self.specialisations)
            try:
                if self._waste >= MAX_WASTE:
                    raise Untraceable("its arguments or its state are of a new kind in each call")
                if rivals >= MAX_BRANCHES and not self.whole:
                    raise Untraceable("it needs a new trace for many sizes, strings or floats")
                self.prepare()
                specialisation = Specialisation(self, options, call, guards)
            except Untraceable as reason:
                return type(reason)(*reason.args), guards  # Without the frames, and their tensors.
            except Exception:
                log.debug("tracing %s failed", self.path, exc_info=True)
                return Failure('tracing it failed, as the logger "detfuse" tells at DEBUG'), guards
            self._waste += 4 if known else 1
            self.specialisations = [specialisation, *self.specialisations][:MAX_SPECIALISATIONS]
        if options.precision not in (None, "fp32") and not options.on_gpu(specialisation.device):
            self.settings.say_once(
                "precision", "the CPU computes in fp32, whatever `precision` says"
            )
        return None, guards


def needs_gradients(tensors: Iterable[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = type(tensor) in TENSORS and tensor.layout == torch.strided and not tensor.is_nested
    return dense and not any(name[:7] != "_dynamo" for name in vars(tensor))


def unsuitable(call: Call, options: Options) -> Obstacle | None:
    tensors = call.tensors
    if is_observed():
        return Obstacle("another tool is following its ops")
    if not tensors or not all(map(_is_plain, tensors)):
        return Obstacle("it takes no plain tensors")
    if not all(it.is_cpu or it.is_cuda for it in tensors):
        return Obstacle("it is on neither a CPU nor an NVIDIA GPU")
    if options.precision and torch.is_autocast_enabled(tensors[0].device.type):
        return Obstacle("autocast is on", "Leave out `precision`, and detfuse follows autocast.")
    return GRADIENTS if needs_gradients(tensors) else None
