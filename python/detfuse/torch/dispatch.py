"""Stands in for a function: runs a compiled variant of it, makes one, or runs the function."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

from .._reports import log, progress
from .foreign import foreign_name, observed
from .maps import Map, settle_all
from .numerics import Numerics
from .program import Miss
from .subject import Call, Settings, Subject
from .target import Target
from .tracer import PLAIN
from .trees import Untraceable
from .variant import Failure, Variant
from .watch import Watch

MAX_VARIANTS = 32
MAX_BRANCHES = 3  # Variants for the same kinds of tensors. Each holds a copy of the weights.
# Tracing stops after this many in a row that served one call each. One for the same kind of
# arguments as an earlier one counts as four.
MAX_WASTE = 32
_tracing = threading.RLock()
_MISSED = object()


class Obstacle(NamedTuple):
    """What rules out compiled code for now. One with advice is said aloud, once."""

    reason: str
    advice: str = ""


GRADIENTS = Obstacle("gradients are needed", "Call it under torch.no_grad() or inference_mode().")


class Dispatcher(Subject):
    def __init__(self, function: Callable[..., Any], path: str, settings: Settings) -> None:
        super().__init__(function, path, settings)
        self.variants: list[Variant] = []
        # Why it is not traced again: under each state of autocast, and the latest of those.
        self._verdicts: dict[Numerics, Untraceable] = {}
        self.verdict: Untraceable | None = None
        self.obstacle: Obstacle | None = None  # Why its last call ran the function.
        self._waste, self._fails_when_empty, self._has_run = 0, False, False

    def state(self) -> list[Any]:
        return [self.function]

    def hindrance(self) -> Obstacle | None:
        """One that lies in its state."""
        weights = Watch(self.state()).weights.tensors if torch.is_grad_enabled() else []
        return GRADIENTS if needs_gradients(weights) else None

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        variants = self.variants
        verdict = self.verdict and self._verdicts.get(Numerics.current(with_tf32=False))
        if verdict and not variants:
            return self.function(*args, **kwargs)
        call = Call(args, kwargs)
        self.obstacle = obstacle = _unsuitable(call, self.settings.target)
        if not obstacle and (result := self._run(variants, call)) is not _MISSED:
            self._waste = 0
            return result
        self.obstacle = obstacle = obstacle or self.hindrance()
        if obstacle and obstacle.advice:
            message = f"{obstacle.reason}, so its original code runs. {obstacle.advice}"
            self.settings.say_once(obstacle.advice, message)
        if obstacle or verdict or (call.empty and self._fails_when_empty):
            result = self._run_original(call, first=not self._has_run)
            self._warn_of(call)
            return result
        return self._learn(call, variants)

    def _run(self, variants: list[Variant], call: Call) -> Any:
        for variant in variants:
            if variant.fits(call) and variant.watch.holds():
                if needs_gradients(variant.watch.weights.tensors):
                    break
                try:
                    result = variant.run(call)
                except Exception as error:
                    log.debug("a variant of %s does not hold", self.path, exc_info=True)
                    if not isinstance(error, Miss):
                        call.error = repr(error)
                    continue
                if self.settings.has_foreign_code:
                    settle_all()
                return result
        return _MISSED

    def _run_original(self, call: Call, first: bool) -> Any:
        """Foreign code would not notice a `Map`, so a first run is watched for it."""

        def observe(frame: FrameType, event: str, callee: Any) -> None:
            if foreign_name(frame, event, callee):
                self.settings.has_foreign_code = True
                settle_all()

        self._has_run = True
        try:
            with observed(observe) if first else contextlib.nullcontext():
                return self.function(*call.args, **call.kwargs)
        except RuntimeError as error:
            # `torch.Tensor(x)` and its like give no sign at all.
            if self.settings.has_foreign_code or "view size is not compatible" not in str(error):
                raise
        self.settings.has_foreign_code = True
        settle_all()
        return self.function(*call.args, **call.kwargs)

    def _learn(self, call: Call, tried: list[Variant]) -> Any:
        refusal, watch = self._compile(call, tried)
        if not refusal and (result := self._run(self.variants, call)) is not _MISSED:
            return result
        result = self._run_original(call, True)  # If this raises, the arguments were at fault.
        if refusal and not watch.holds():  # It may just have filled a cache.
            refusal = self._compile(call, self.variants)[0]
        self._warn_of(call, refusal)
        # Code often has a way of its own for empty tensors, which tells nothing about the others.
        if refusal and call.empty:
            self._fails_when_empty = True
        elif refusal:
            self.verdict = self._verdicts[Numerics.current(with_tf32=False)] = refusal
        return result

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

    def _compile(self, call: Call, tried: list[Variant]) -> tuple[Untraceable | None, Watch]:
        """Adds a variant, or tells why not. Also gives the state as it was."""
        watch = Watch([], self.settings.excluded)
        with _tracing, observed(None), progress(f"compiling {self.path or 'the model'}"):
            if any(it not in tried and it.fits(call) for it in self.variants):
                return None, watch  # Another thread was first.
            known = any(it.takes_tensors_of(call) for it in self.variants)
            self.variants = [it for it in self.variants if it.watch.holds()]
            rivals = sum(it.takes_tensors_of(call) for it in self.variants)
            try:
                if self._waste >= MAX_WASTE:
                    raise Untraceable("its arguments or its state are of a new kind in each call")
                if rivals >= MAX_BRANCHES and not self.whole:
                    raise Untraceable("it needs a new trace for many sizes, strings or floats")
                watch.add(self.state())
                variant = Variant(self, call, watch)
            except Untraceable as reason:
                return type(reason)(*reason.args), watch  # Without the frames, and their tensors.
            except Exception as error:
                log.debug("tracing %s failed", self.path, exc_info=True)
                return Failure(f"tracing it raised {error!r}"), watch
            self._waste += 4 if known else 1
            self.variants = [variant, *self.variants][:MAX_VARIANTS]
        target = self.settings.target
        if target.precision not in (None, "fp32") and not target.on_gpu(variant.device):
            self.settings.say_once(
                "precision", "the CPU computes in fp32, whatever `precision` says"
            )
        return None, watch


def needs_gradients(tensors: Iterable[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _unsuitable(call: Call, target: Target) -> Obstacle | None:
    tensors = call.tensors
    if torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
        return Obstacle("another tool is tracing it")
    if not tensors or any(type(it) not in (*PLAIN, Map) for it in tensors):
        return Obstacle("it takes no plain tensors")
    with torch._C.DisableTorchFunctionSubclass():
        if not all(it.is_cpu or it.is_cuda for it in tensors):
            return Obstacle("it is on neither a CPU nor an NVIDIA GPU")
        if target.precision and torch.is_autocast_enabled(tensors[0].device.type):
            return Obstacle(
                "autocast is on", "Leave out `precision`, and detfuse follows autocast."
            )
        return GRADIENTS if needs_gradients(tensors) else None
