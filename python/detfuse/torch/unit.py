"""What there is to compile: a function, and its model's settings."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .capture.purity import is_library
from .options import Options


@dataclass
class Settings:
    """Shared by all the modules of one model."""

    options: Options
    said: set[str] = field(default_factory=set)

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            inner = itertools.takewhile(lambda it: is_library(it.f_globals.get("__name__")), frames)
            warnings.warn(f"detfuse: {message}", stacklevel=len(list(inner)) + 1)


class CompileUnit:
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
