"""Builds a graph of the IR, whose extents are expressions of its inputs' sizes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ... import _native
from ..._arrays import DTYPES, Torch
from ..._native import Extent as Extent
from ..._reports import Error
from .numerics import Numerics

IR_TYPES = {getattr(torch, name): ir for ir, name in DTYPES.items()}
TORCH_TYPES = {ir: dtype for dtype, ir in IR_TYPES.items()}

Dim = int | Extent


class Unsupported(Error):
    """The op stays with PyTorch for this reason, as it does for any that the compiler gives."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass(eq=False)
class Operand:
    id: int  # 0 for a tensor whose type the IR lacks.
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


def symbols_of(*dims: Dim) -> set[str]:
    return {name for dim in dims if isinstance(dim, Extent) for name in dim.symbols}


def is_quotient(dim: Dim) -> bool:
    return isinstance(dim, Extent) and dim.divides_by_symbol


def _print(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_print, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _ir_type(dtype: torch.dtype) -> str:
    require(dtype in IR_TYPES, f"{dtype} is not supported")
    return IR_TYPES[dtype]


class Builder:
    """Its graph stands for PyTorch's ops only in calls in which the `facts` hold, and none of the
    `margins` is negative. A fact gives a symbol as a number, or as an expression of earlier ones.
    """

    def __init__(self, graph: _native.Graph, numerics: Numerics) -> None:
        self.graph, self.numerics = graph, numerics
        self.facts: dict[str, Dim] = {}
        self.margins: list[Extent] = []
        self.examples: dict[str, int] = {}  # Each symbol's value in the trace.
        self.result = torch.float32  # The type that the op at hand must give.
        self.on_cpu = True  # Whether PyTorch would run it on the CPU.
        # Makes the symbol for how many rows it selects, which takes no fact.
        self.new_count: Callable[[], Extent]
        self.counts: set[str] = set()
        # Whether matrices are known to be lists, which keep their rows and have fixed columns.
        self.of_lists = False
        self._places: dict[str, tuple[int, int]] = {}
        self._inputs, self._given = 0, set[str]()  # Their count, and their symbols.

    def _operand(self, value: int, constant: torch.Tensor | None = None) -> Operand:
        dtype, shape, _ = _native.parse_type(self.graph.type_of(value))
        return Operand(value, TORCH_TYPES[dtype], [*map(self.resolve, shape)], constant)

    def resolve(self, dim: Dim) -> Dim:
        """In terms of the symbols that are still free."""
        if isinstance(dim, int) or self.facts.keys().isdisjoint(names := dim.symbols):
            return dim
        return dim.substitute({it: self.resolve(self.facts.get(it, Extent(it))) for it in names})

    def symbol(self, example: int, place: int = 0) -> Extent:
        """`place` is that of the node in the trace that gives it a value."""
        name = f"s{len(self.examples)}"
        self.examples[name], self._places[name] = example, (place, len(self.examples))
        return Extent(name)

    def input(
        self, dtype: torch.dtype, shape: Sequence[Dim], channels_last: bool = False
    ) -> Operand:
        self._inputs += 1
        self._given |= symbols_of(*shape)
        text = _ir_type(dtype) + _print(shape) + " channels_last" * channels_last
        return self._operand(self.graph.input(f"input{self._inputs - 1}", text))

    def opaque(self, dtype: torch.dtype, shape: Sequence[Dim], reads: list[int]) -> Operand:
        """A result of an op that PyTorch runs."""
        return self._operand(self.graph.opaque(reads, _ir_type(dtype) + _print(shape)))

    def constant(self, tensor: torch.Tensor) -> Operand:
        kept = tensor.float() if tensor.dtype == torch.float64 and tensor.dim() == 0 else tensor
        require(kept.dtype in IR_TYPES, f"{kept.dtype} is not supported")
        capsule = Torch(torch.device("cpu")).export(kept.detach().cpu())
        return self._operand(self.graph.constant(_native.Arrays([capsule], False)), tensor)

    def op(
        self, name: str, *operands: Operand, dtype: torch.dtype | None = None, **attributes: Any
    ) -> Operand:
        text = ",".join(f"{key}={_print(value)}" for key, value in attributes.items())
        ids = [operand.id for operand in operands]
        return self._operand(self.graph.op(name, ids, text, _ir_type(dtype) if dtype else None))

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
        return dim if isinstance(dim, int) else dim.evaluate(self.examples)

    def fix(self, *dims: Dim) -> None:
        """Makes constants of their symbols. Those of a quotient may well vary and cancel."""
        free = [*map(self.resolve, dims)]
        varies = any(map(is_quotient, free)) or self.counts & symbols_of(*free)
        require(not varies, "an extent that must be fixed may vary")
        self.facts |= {name: self.examples[name] for name in sorted(symbols_of(*free))}

    def equate(self, a: Dim, b: Dim, in_list: bool = False) -> None:
        """Two extents that are equal here are taken to be equal always.

        A symbol gives way to earlier ones. Of the inputs' extents, only a list's may stand for an
        expression, since a map would have to be reshaped.
        """
        a, b = self.resolve(a), self.resolve(b)
        if self.example(a) != self.example(b):
            return
        for free, other in ((a, b), (b, a)):
            if isinstance(free, Extent) and (name := free.name) and name not in self.counts:
                earlier = all(self._places[it] < self._places[name] for it in symbols_of(other))
                plain = isinstance(other, int) or other.name
                if earlier and (plain or in_list or name not in self._given):
                    self.facts[name] = other

    def broadcast(self, *operands: Operand) -> None:
        """Kernels are faster for knowing which extents are 1 and which agree."""
        for back in range(1, max(operand.rank for operand in operands) + 1):
            dims = [it.shape[-back] for it in operands if it.rank >= back and it.shape[-back] != 1]
            for a, b in zip(dims, dims[1:], strict=False):
                if self.example(a) == self.example(b):
                    self.equate(a, b)
                else:
                    self.equate(a if self.example(a) == 1 else b, 1)
