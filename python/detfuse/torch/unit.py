"""What there is to compile: a function, its model's settings, and a call of it."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .capture.purity import is_library
from .capture.trees import Objects, Untraceable, flatten
from .options import Target


@dataclass
class Settings:
    """Shared by all the modules of one model."""

    target: Target
    said: set[str] = field(default_factory=set)

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            inner = itertools.takewhile(lambda it: is_library(it.f_globals.get("__name__")), frames)
            warnings.warn(f"detfuse: {message}", stacklevel=len(list(inner)) + 1)


class Subject:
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

    def locate(self, module: object) -> tuple[str, bool] | None:
        """The path of a module that it calls, and whether that is excluded."""
        return None


def _is_argument(item: Any) -> bool:
    return type(item) is int or issubclass(type(item), torch.Tensor)


class Call:
    """Its tensors and integers are a trace's `arguments`. The rest must be the same each time."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.error = ""  # What a compiled variant raised for it.
        self.first_run: tuple[object, list[Any]] | None = None  # A new variant, and its results.
        self.arguments: list[Any] = []
        objects = Objects()
        try:
            self.structure = flatten((args, kwargs), _is_argument, self.arguments, objects)
        except Untraceable:
            self.structure, self.arguments = None, []
        self.objects = objects.items
        self.tensors = [it for it in self.arguments if type(it) is not int]

    def identities(self) -> list[int]:
        return [*map(id, self.objects + self.tensors)]

    @property
    def empty(self) -> bool:
        return any(tensor.numel() == 0 for tensor in self.tensors)
