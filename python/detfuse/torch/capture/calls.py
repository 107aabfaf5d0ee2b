"""A function that is to be compiled, and a call of it, taken apart."""

from collections.abc import Callable
from typing import Any

import torch

from . import nncf
from .nodes import Effect
from .trees import Objects, Untraceable, flatten


class CompileUnit:
    # Whether its plans may hold selections. Memory is then taken for the most that can be selected,
    # which only code that is known to do little with them can afford.
    selects = False

    def __init__(self, function: Callable[..., Any], path: str) -> None:
        self.function, self.path = function, path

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

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], nncf_mode: Any = None
    ) -> None:
        self.args, self.kwargs = args, kwargs
        self.nncf_mode = nncf_mode  # It is given inside a model that NNCF has quantised.
        self.position = nncf_mode and nncf.position(nncf_mode)
        self.error = ""  # What a compiled specialisation raised for it.
        self.first_run: tuple[object, Any] | None = None  # A new one, and what its program gave.
        self.effects: list[Effect] = []  # Those of the specialisation that has served it.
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
