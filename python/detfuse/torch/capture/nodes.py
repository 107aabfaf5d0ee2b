"""What a trace is made of."""

import enum
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .trees import flatten, unflatten


class Kind(enum.Enum):
    INPUT = enum.auto()
    CONSTANT = enum.auto()
    OP = enum.auto()  # A function of PyTorch's.
    SIZE = enum.auto()  # Of a tensor, along an axis.
    NUMBER = enum.auto()  # Arithmetic on sizes.
    GUARD = enum.auto()  # A comparison of sizes, which must give its result's example again.
    STATE = enum.auto()  # It gives a list of results and an `Effect`, or None. It always runs.


Effect = Callable[[], None]  # What a call does besides giving its results.


@dataclass(frozen=True)
class Meta:
    """A tensor as the trace saw it."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    order: tuple[int, ...]  # Its axes, from the outermost in memory.

    @staticmethod
    def of(tensor: torch.Tensor) -> "Meta":
        order = list(range(tensor.dim()))
        # A map of one pixel has both layouts, and only its strides tell which it was given.
        if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
            if not tensor.is_contiguous() or tensor.stride(1) < tensor.stride(3):
                order = list(CHANNELS_LAST)
        elif not tensor.is_contiguous() and all(tensor.stride()):
            order.sort(key=tensor.stride, reverse=True)
        return Meta(tensor.dtype, tensor.device, tuple(tensor.shape), tuple(order))


CHANNELS_LAST = (0, 2, 3, 1)


def usually_fixed(rank: int) -> set[int]:
    """A map's channels and a list's columns."""
    return {1} if rank in (2, 4) else set()


@dataclass(eq=False, repr=False)
class Value:
    node: "Node"
    example: Any  # A `Meta`, or a number.
    data_dependent: bool = False  # Whether it, or its size, follows from a tensor's values.

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.example, Meta)

    @property
    def base(self) -> "Value":
        """What it is a view of, or else itself."""
        return self.node.operands[0].base if self.node.views else self


@dataclass(eq=False, repr=False)
class Node:
    kind: Kind
    func: Any = None  # For a constant, its tensor.
    structure: Any = None  # Of `(args, kwargs)`.
    operands: list[Value] = field(default_factory=list)
    source: str = ""  # The path of the module that ran it. For a guard, the line.
    results: list[Value] = field(default_factory=list)
    mutated: Sequence[int] = ()  # Operands whose new values follow the results that it returns.
    views: bool = False  # Whether its results share its first operand's memory.
    excluded: bool = False  # Whether the module that ran it is to stay with PyTorch.
    returns: Any = None  # The structure of an op's results.
    site: Any = None  # For a guard, the instruction.

    @staticmethod
    def call(kind: Kind, func: Any, args: Sequence[Any], example: Any, source: str = "") -> "Node":
        """One with a single result."""
        node = Node(kind, func, source=source)
        node.structure = flatten((tuple(args), {}), lambda it: type(it) is Value, node.operands)
        node.results.append(Value(node, example))
        return node

    def arguments(
        self, operands: Iterable[Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With `operands` in the places of its own."""
        return unflatten(self.structure, iter(operands or self.operands))

    @property
    def name(self) -> str:
        """An op that works in place goes by the name of the one that does not."""
        return re.sub(r"(?<!_)_$", "", name_of(self.func))

    @property
    def verb(self) -> str:
        return self.name.rpartition(".")[2]


def name_of(func: Callable[..., Any]) -> str:
    """As `F.relu`, `Tensor.shape`, `torch.cat` or `torchvision.nms`."""
    if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(getattr(func, "overloadpacket", func))
    name = getattr(func, "__name__", "?")
    if name in ("__get__", "__set__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        name = getattr(descriptor, "fget", descriptor).__name__ + "=" * (name == "__set__")
        return f"Tensor.{name}"
    module = getattr(func, "__module__", None) or ""
    if getattr(func, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
        return f"Tensor.{name}"
    if module in ("torch.nn.functional", "torch._C._nn"):
        return f"F.{name}"
    return f"torch.{name}" if module.partition(".")[0] == "torch" else f"{module}.{name}"


def live_nodes(nodes: list[Node], wanted: Iterable[Value]) -> list[Node]:
    live = set(wanted)
    found = []
    for node in reversed(nodes):
        if node.kind in (Kind.INPUT, Kind.GUARD, Kind.STATE) or not live.isdisjoint(node.results):
            live.update(node.operands)
            found.append(node)
    return found[::-1]


@dataclass
class Trace:
    nodes: list[Node]  # Each after its operands.
    inputs: list[Value]
    outputs: list[Value]
    structure: Any  # Of the outputs.
    written: dict[int, Value]  # The last values of the inputs that were changed in place.
    warnings: Sequence[Effect] = ()  # Each issues one.

    def wanted(self) -> list[Value]:
        return [*self.outputs, *self.written.values()]
