"""Writes through views, as ops that leave their operands alone."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from .nodes import Kind, Node, Value
from .trees import flatten_results

# These never copy, whatever the sizes and strides.
VIEWS = {
    *("__getitem__", "chunk", "detach", "narrow", "permute", "select", "slice", "split"),
    *("squeeze", "transpose", "unbind", "unsqueeze", "view"),
}
# These copy or not, as the sizes and strides have it.
MAY_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as", "unflatten"}


@dataclass(eq=False)
class Memory:
    """What a tensor and its views hold now, and their shared version when it was last written."""

    value: Value
    version: int
    # Those that are this same memory at other sizes, and whether one of them has been written.
    kin: list["Memory"] = dataclasses.field(default_factory=list)
    doubtful: bool = False

    def adopt(self, other: "Memory") -> None:
        self.kin += [other] if self.kin else [self, other]
        other.kin = self.kin


@dataclass
class Alias:
    memory: Memory
    path: tuple[tuple[Node, int], ...] = ()  # The ops that lead to the view, and which result.

    def through(self, node: Node, index: int) -> "Alias | None":
        """The alias of one result of an op on this tensor, if that is a view."""
        by_numbers = not any(value.is_tensor for value in node.operands[1:])
        if node.kind is not Kind.OP or node.verb not in VIEWS or not by_numbers:
            return None
        return Alias(self.memory, (*self.path, (node, index)))

    def write(self, update: Value, version: int, nodes: list[Node]) -> None:
        if path := self.path:

            def write_through_view(base: torch.Tensor, update: torch.Tensor, *sizes: Any) -> Any:
                view = base = base.clone()
                numbers = iter(sizes)
                for step, index in path:
                    own = itertools.islice(numbers, len(step.operands) - 1)
                    args, kwargs = step.arguments([view, *own])
                    results: list[torch.Tensor] = []
                    flatten_results(step.func(*args, **kwargs), results)
                    view = results[index]
                view.copy_(update)
                return base

            base = self.memory.value
            operands = base, update, *(it for step, _ in path for it in step.operands[1:])
            nodes.append(Node.call(Kind.OP, write_through_view, operands, base.example))
            update = nodes[-1].results[0]
            update.data_dependent = base.data_dependent
        self.memory.value, self.memory.version = update, version
        for other in self.memory.kin:
            other.doubtful |= other is not self.memory

    def read(self, nodes: list[Node]) -> Value:
        value = self.memory.value
        for step, index in self.path:
            again = dataclasses.replace(step, operands=[value, *step.operands[1:]])
            again.results = [dataclasses.replace(it, node=again) for it in step.results]
            nodes.append(again)
            value = again.results[index]
        return value
