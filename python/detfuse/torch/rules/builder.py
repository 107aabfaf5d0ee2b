"""Builds a graph of the IR, whose extents are expressions of its inputs' sizes."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ... import _native
from ..._arrays import DTYPES, Torch
from ..._model import parse_type
from .numerics import Numerics

IR_TYPES = {getattr(torch, name): ir for ir, name in DTYPES.items()}
TORCH_TYPES = {ir: dtype for dtype, ir in IR_TYPES.items()}
SYMBOL = re.compile(r"\bs\d+\b")


class Unsupported(Exception):
    """The op stays with PyTorch, for this reason."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _infix(sign: str, reflected: bool = False) -> Callable[["Extent", Any], "Extent"]:
    def method(self: "Extent", other: Any) -> "Extent":
        require(type(other) in (int, Extent), "a size is not a whole number")
        return Extent(f"({other}){sign}({self})" if reflected else f"({self}){sign}({other})")

    return method


@dataclass(frozen=True)
class Extent:
    """An expression of symbols, as the IR spells it."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise Unsupported("an argument depends on a size")

    __add__, __radd__ = _infix("+"), _infix("+", True)
    __sub__, __rsub__ = _infix("-"), _infix("-", True)
    __mul__, __rmul__ = _infix("*"), _infix("*", True)
    __floordiv__, __rfloordiv__ = _infix("/"), _infix("/", True)


Dim = int | Extent


def lesser(a: Dim, b: Dim) -> Dim:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else Extent(f"min({a},{b})")


def greater(a: Dim, b: Dim) -> Dim:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else Extent(f"max({a},{b})")


@functools.lru_cache(4096)
def _as_python(text: str) -> Any:
    """The IR divides before it negates. The text holds nothing of the user's."""
    return compile(re.sub(r"(^|[(,])-", r"\g<1>0-", text).replace("/", "//"), "<extent>", "eval")


_FUNCTIONS = {"broadcast": lambda a, b: b if a == 1 else a}


def evaluate(dim: Dim, symbols: Mapping[str, int]) -> int:
    return dim if isinstance(dim, int) else int(eval(_as_python(dim.text), _FUNCTIONS, symbols))


@dataclass(eq=False)
class Operand:
    id: int
    dtype: torch.dtype
    shape: list[Dim]
    constant: torch.Tensor | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)


def promoted(*operands: Operand | Dim | float) -> torch.dtype:
    """The type in which PyTorch combines them. The first is a tensor."""

    def stand_in(x: Operand | Dim | float) -> Any:
        if not isinstance(x, Operand):
            return 0 if isinstance(x, Extent) else x
        dtype = x.dtype if x.constant is None else x.constant.dtype
        return torch.empty([1] * x.rank, dtype=dtype, device="meta")

    first, *others = map(stand_in, operands)
    types = [torch.result_type(first, it) for it in others or [first]]
    return functools.reduce(torch.promote_types, types)


def _print(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_print, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


class Builder:
    """Ops may find that two extents must be equal, and the graph is then worth building again.

    `facts` gives the value of each symbol that turned out not to be free, and is added to. In a
    `trial`, constants are not copied and the graph only tells types. The graph stands for PyTorch's
    ops only in calls in which none of the `margins` is negative.
    """

    def __init__(self, facts: dict[str, Dim], numerics: Numerics, trial: bool = False) -> None:
        self.graph, self.facts, self._trial = _native.Graph(), facts, trial
        self.numerics = numerics
        self.margins: list[Extent] = []
        self.examples: dict[str, int] = {}  # Each symbol's value in the trace.
        self.result = torch.float32  # The type that the op at hand must give.
        self.on_cpu = True  # Whether PyTorch would run it on the CPU.
        self._inputs = 0

    def _operand(self, value: int, constant: torch.Tensor | None = None) -> Operand:
        dtype, shape, _ = parse_type(self.graph.type_of(value))
        dims = [Extent(it) if isinstance(it, str) else it for it in shape]
        return Operand(value, TORCH_TYPES[dtype], dims, constant)

    def resolve(self, dim: Dim) -> Dim:
        while isinstance(dim, Extent) and dim.text in self.facts:
            dim = self.facts[dim.text]
        return dim

    def symbol(self, name: str, example: int) -> Extent:
        self.examples[name] = example
        return Extent(name)

    def input(
        self, dtype: torch.dtype, shape: Sequence[Dim], channels_last: bool = False
    ) -> Operand:
        require(dtype in IR_TYPES, f"{dtype} is not supported")
        wanted = [self.resolve(dim) for dim in shape]
        # An input's extents are numbers and bare symbols.
        declared = [
            dim if isinstance(known, Extent) and not SYMBOL.fullmatch(known.text) else known
            for dim, known in zip(shape, wanted, strict=True)
        ]
        self._inputs += 1
        text = IR_TYPES[dtype] + _print(declared) + " channels_last" * channels_last
        x = self._operand(self.graph.input(f"input{self._inputs - 1}", text))
        return x if declared == wanted else self.reshape(x, wanted)

    def constant(self, tensor: torch.Tensor) -> Operand:
        kept = tensor.float() if tensor.dtype == torch.float64 and tensor.dim() == 0 else tensor
        require(kept.dtype in IR_TYPES, f"{kept.dtype} is not supported")
        if self._trial:
            return self._operand(self.input(kept.dtype, kept.shape).id, tensor)
        capsule = Torch(torch.device("cpu")).export(kept.detach().cpu())
        return self._operand(self.graph.constant(_native.Arrays([capsule], False)), tensor)

    def op(
        self, name: str, *operands: Operand, dtype: torch.dtype | None = None, **attributes: Any
    ) -> Operand:
        require(dtype is None or dtype in IR_TYPES, f"{dtype} is not supported")
        text = ",".join(f"{key}={_print(value)}" for key, value in attributes.items())
        ids = [operand.id for operand in operands]
        return self._operand(self.graph.op(name, ids, text, IR_TYPES.get(dtype)))

    def reshape(self, x: Operand, shape: Sequence[Dim]) -> Operand:
        return self.op("reshape", x, shape=shape)

    def slice(self, x: Operand, axis: int, start: Dim, count: Dim, step: int = 1) -> Operand:
        return self.op("slice", x, axis=axis, start=start, count=count, step=step)

    def cast(self, x: Operand, dtype: torch.dtype) -> Operand:
        return x if x.dtype == dtype else self.op("cast", x, dtype=dtype)

    def number(self, x: Operand | Dim | float, dtype: torch.dtype = torch.float32) -> Operand:
        """`x` as an operand of that type, rounded or wrapped as PyTorch would."""
        if isinstance(x, Extent):
            # PyTorch checks the range of some arguments, and a size may be any of them.
            require(dtype != torch.bool, "it takes a size for a bool")
            limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            if limits.max < 2**31:
                self.at_least(int(limits.min), x)
                self.at_least(x, int(limits.max))
            x = self.op("extents", values=[x], shape=[])
        if isinstance(x, Operand):
            return self.cast(x, dtype)
        require(isinstance(x, float) or isinstance(x, int) and abs(x) < 2**63, "it takes no number")
        require(dtype in IR_TYPES, f"{dtype} is not supported")
        exact = torch.float64 if isinstance(x, float) else torch.int64
        return self.constant(torch.tensor(x, dtype=exact, device="cpu").to(dtype))

    def at_least(self, least: Dim, *dims: Dim) -> None:
        """What PyTorch or a rule needs of the sizes, in the trace and in every later call."""
        for margin in (dim - least for dim in dims if dim != least):
            require(self.example(margin) >= 0, "its rule does not hold for these sizes")
            if isinstance(margin, Extent):
                self.margins.append(margin)

    def same(self, these: Sequence[Dim], those: Sequence[Dim]) -> None:
        """Unlike `equate`, it holds a later call to this whatever the expressions are."""
        for a, b in zip(these, those, strict=True):
            self.at_least(a, b)
            self.at_least(b, a)

    def example(self, dim: Dim) -> int:
        return evaluate(dim, self.examples)

    @staticmethod
    def is_quotient(dim: Dim) -> bool:
        return bool(re.search(r"/[^\d]", str(dim)))

    def fix(self, *dims: Dim) -> None:
        """Makes constants of their symbols. Those of a quotient may well vary and cancel."""
        require(not any(map(self.is_quotient, dims)), "an extent that must be fixed may vary")
        for name in SYMBOL.findall(_print(dims)):
            if isinstance(known := self.resolve(Extent(name)), Extent) and SYMBOL.fullmatch(
                known.text
            ):
                self.facts[known.text] = self.examples[known.text]

    def equate(self, a: Dim, b: Dim, in_list: bool = False) -> None:
        """Two extents that are equal here are taken to be equal always.

        A symbol gives way to those with lower numbers. Only the rows of a list may stand for an
        expression, since a map would have to be reshaped.
        """
        a, b = self.resolve(a), self.resolve(b)
        if self.example(a) != self.example(b):
            return
        for free, other in ((a, b), (b, a)):
            if not SYMBOL.fullmatch(str(free)):
                continue
            names = SYMBOL.findall(str(other))
            earlier = all(int(name[1:]) < int(str(free)[1:]) for name in names)
            if earlier and (in_list or isinstance(other, int) or names == [str(other)]):
                self.facts[str(free)] = other

    def broadcast(self, *operands: Operand) -> None:
        """Kernels are faster for knowing which extents are 1 and which agree."""
        for back in range(1, max(operand.rank for operand in operands) + 1):
            dims = [it.shape[-back] for it in operands if it.rank >= back and it.shape[-back] != 1]
            for a, b in zip(dims, dims[1:], strict=False):
                if self.example(a) == self.example(b):
                    self.equate(a, b)
                else:
                    self.equate(a if self.example(a) == 1 else b, 1)
