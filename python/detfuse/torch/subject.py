"""What there is to compile: a function, its model's settings, and a call of it."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .target import Target
from .trees import Untraceable, flatten
from .watch import is_trusted


@dataclass
class Settings:
    """Shared by all the modules of one model."""

    target: Target
    excluded: list[nn.Module] = field(default_factory=list)
    unguarded: set[int] = field(default_factory=set)  # The ids of those modules' originals.
    said: set[str] = field(default_factory=set)
    has_foreign_code: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles again, and so warns again."""
        return vars(self) | {"said": set()}

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            inner = itertools.takewhile(lambda it: is_trusted(it.f_globals.get("__name__")), frames)
            warnings.warn(f"detfuse: {message}", stacklevel=len(list(inner)) + 1)


class Subject:
    marks_maps = False  # Whether its results may be `Map`s.

    def __init__(self, function: Callable[..., Any], path: str, settings: Settings) -> None:
        self.function, self.path, self.settings = function, path, settings

    @property
    def name(self) -> str:
        """For a message."""
        return self.path

    @property
    def whole(self) -> bool:
        """Whether there is nothing smaller to compile, so that a trace for one size will do."""
        return True


def _is_argument(item: Any) -> bool:
    return type(item) is int or isinstance(item, torch.Tensor)


class Call:
    """Its tensors and integers are a trace's `arguments`. The rest must be the same each time."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.error = ""  # What a compiled variant raised for it.
        self.arguments: list[Any] = []
        try:
            self.structure = flatten((args, kwargs), _is_argument, self.arguments)
        except Untraceable:
            self.structure, self.arguments = None, []
        self.tensors = [it for it in self.arguments if type(it) is not int]

    @property
    def empty(self) -> bool:
        return any(tensor.numel() == 0 for tensor in self.tensors)
