"""Notices calls into extensions and TorchScript, which take tensors without telling PyTorch."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from .watch import is_trusted

Observer = Callable[[FrameType, str, Any], None]
SCRIPTED: tuple[Any, ...] = torch._C.ScriptFunction, torch._C.ScriptMethod
_plain_calls = {kind: kind.__call__ for kind in SCRIPTED}
_lock, _users = threading.Lock(), 0


def foreign_name(frame: FrameType, event: str, callee: Any) -> str:
    """What an observer's event calls, if that is foreign code."""
    if event != "c_call":
        return ""
    if isinstance(callee, SCRIPTED):
        return "TorchScript"
    module = getattr(callee, "__module__", None)
    if not module or is_trusted(module) or is_trusted(frame.f_globals.get("__name__")):
        return ""
    return f"{module}.{callee.__name__}"


def _call_scripted(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Python reports no call of an object that is not a function."""
    if getattr(observer := sys.getprofile(), "observes_scripts", False):
        observer(sys._getframe(), "c_call", self)  # type: ignore[misc]
    return _plain_calls[type(self)](self, *args, **kwargs)


@contextlib.contextmanager
def observed(observer: Observer | None) -> Iterator[None]:
    """This thread's calls go to `observer`, as for `sys.setprofile`."""
    global _users
    profiler = sys.getprofile()

    def profile(frame: FrameType, event: str, callee: Any) -> None:
        observer(frame, event, callee)  # type: ignore[misc]

    profile.observes_scripts = True  # type: ignore[attr-defined]
    with _lock:
        _users += 1
        for kind in SCRIPTED:
            kind.__call__ = _call_scripted
    try:
        sys.setprofile(profile if observer else None)
        yield
    finally:
        sys.setprofile(None)
        with _lock:
            _users -= 1
            for kind in () if _users else SCRIPTED:
                kind.__call__ = _plain_calls[kind]
        if hasattr(profiler, "enable"):  # cProfile's is no function.
            profiler.enable()  # type: ignore[union-attr]
        else:
            sys.setprofile(profiler)
