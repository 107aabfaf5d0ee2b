"""What the names mean in the Python that PyTorch prints for a TorchScript graph."""

import functools
import math
import operator
import typing
from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import torch

from . import purity
from .shadows import current
from .sizes import is_size, plain

Call = Callable[..., Any]

# TorchScript's numbers for the types that a trace takes.
_CODES = "uint8 0 int8 1 int16 2 int32 3 int64 4 float16 5 float32 6 float64 7 bool 11 bfloat16 15"
DTYPES = {getattr(torch, k): int(v) for k, v in zip(*[iter(_CODES.split())] * 2, strict=True)}
EXACT = 1 << 23  # Below it, a float holds each integer, and no quotient rounds to a whole number.


class Boxed(NamedTuple):
    """An integer in a tensor of rank 0, which is how a traced graph works out its sizes. A true
    division makes that a tensor of floats, whose `divisor` is None again once it is rounded."""

    number: Any
    floats: bool = False
    divisor: Any = None


def _named(names: str) -> dict[str, Call]:
    return {it: getattr(operator, it) for it in names.split()}


def _truncate(a: Any, b: Any) -> Any:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def _from_data(make: Call, data: Any, dtype: int | None = None, **options: Any) -> Any:
    """Only TorchScript itself can call these operators with a list."""
    named = next((it for it, code in DTYPES.items() if code == dtype), dtype)
    return make(unboxed(data), dtype=named, **options)


ON_BOXED = _named("add sub mul neg") | {
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "detach": operator.pos,
    "rsub": lambda a, b: b - a,
    "clamp": lambda a, least, most=None: max(a, least)
    if most is None
    else min(max(a, least), most),
}
ROUNDINGS = {"floor": operator.floordiv, "ceil": lambda a, b: -(-a // b), "trunc": _truncate}
# Of numbers, lists, dicts and strings.
ON_OTHERS = _named("add sub mul neg eq ne lt le gt ge floordiv __and__ __or__ __contains__") | {
    "div": operator.truediv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
    "len": len,
    "list": list,
    "copy": list,
    "dict": dict,
    "append": list.append,
    "extend": list.extend,
    "insert": list.insert,
    "pop": lambda items, *key: items.pop(*key),
    "reverse": list.reverse,
    "add_": operator.iadd,
    "_set_item": operator.setitem,
    "keys": list,
    "values": lambda items: [*items.values()],
    "items": lambda items: [*items.items()],
    "slice": lambda items, start=None, end=None, step=1: items[start:end:step],
    "list_with_default": lambda sizes, defaults: sizes,
    "format": lambda text, *args: text.format(*plain(args)),
    "sum": sum,
    "any": any,
    "all": all,
    "warn": lambda *args, **kwargs: None,  # TorchScript warns once, in its own first run.
    "__not__": operator.not_,
    "__range_length": lambda *ends: len(range(*ends)),
    "__derive_index": lambda index, start, step: start + index * step,
}
ON_NUMBERS: dict[str, Call] = {it: getattr(math, it) for it in "exp log log10 pow sqrt".split()} | {
    "round": lambda number: float(round(number))
}
ON_ANY: dict[str, Call] = {
    "__is__": operator.is_,
    "device": torch.device,
    "__isnot__": operator.is_not,
    "tensor": functools.partial(_from_data, torch.tensor),
    "as_tensor": functools.partial(_from_data, torch.as_tensor),
}
ON_TENSORS: dict[str, Call] = {
    "size": lambda x, *axis: x.size(*axis) if axis else [*x.shape],
    "len": lambda x: x.shape[0],
    **{it: getattr(torch.Tensor, it) for it in ("dim", "numel", "is_floating_point")},
}


def unboxed(item: Any) -> Any:
    if type(item) is Boxed:
        dtype = None if item.floats else torch.int64
        tensor = torch.scalar_tensor(item.number, dtype=dtype, device="cpu")
        return tensor if item.divisor is None else tensor / item.divisor
    if type(item) is dict:
        return {key: unboxed(it) for key, it in item.items()}
    return type(item)(map(unboxed, item)) if type(item) in (list, tuple) else item


def _integer(item: Any) -> Any:
    """The one that it is or holds, or else None."""
    if type(item) is Boxed:
        return item.number if item.divisor is None else None
    return item if type(item) is not bool and isinstance(item, int) else None


def _on_boxed(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Boxed | None:
    """None for an operator that is not known, and wherever floats would round or give -0."""
    if args[0].divisor is not None and name in ROUNDINGS:
        return Boxed(ROUNDINGS[name](args[0].number, args[0].divisor), floats=True)
    numbers, rounding = [*map(_integer, args)], kwargs.get("rounding_mode")
    if any(it is None for it in numbers) or kwargs.keys() - {"rounding_mode"}:
        return None
    if name == "div" and not rounding:
        exact = 0 <= numbers[0] < EXACT and 0 < numbers[1] < EXACT
        return Boxed(numbers[0], True, numbers[1]) if exact else None
    if not (function := ROUNDINGS[rounding] if rounding else ON_BOXED.get(name)):
        return None
    result = function(*numbers)
    if not any(type(it) is Boxed and it.floats for it in args):
        return Boxed(result)
    least = -EXACT if name in ("add", "sub", "rsub", "clamp") else 0
    exact = name != "neg" and all(least <= it < EXACT for it in (*numbers, result))
    return Boxed(result, floats=True) if exact else None


def _annotate(kind: Any, value: Any) -> Any:
    """It may stand for a conversion of a tensor to a number."""
    if kind is Number and type(value) is Boxed:
        return CASTS["float" if value.floats else "int"](value)
    if kind is Number and isinstance(value, torch.Tensor):
        return value.item()
    return kind(value) if kind in CASTS.values() else value


def _operator(space: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    first = args[0] if args else None
    if space == "aten":
        if name in ON_ANY:
            return ON_ANY[name](*args, **kwargs)
        if type(first) is Boxed and (boxed := _on_boxed(name, args, kwargs)):
            return boxed
        if name in ON_OTHERS and type(first) is not Boxed and not isinstance(first, torch.Tensor):
            return ON_OTHERS[name](*args, **kwargs)
    args, kwargs = unboxed((args, kwargs))
    if space == "aten" and name in ON_TENSORS:
        return ON_TENSORS[name](*args)
    op = getattr(getattr(torch.ops, space), name)
    if space != "aten":
        return current.sandbox.shadow(op)(*args, **kwargs)
    schemas = [it._schema for it in purity.overloads(name)]
    if not all(it.returns for it in schemas if not it.is_mutable) or name == "from_file":
        current.sandbox.refuse(f"it calls {op}, which is not known to be pure")
    if any(isinstance(it, torch.Tensor) for it in args) or not _has_scalar_form(op, args):
        return op(*args, **kwargs)
    if name not in ON_NUMBERS:  # Python's call of an operator may pick another overload.
        current.sandbox.refuse(f"its TorchScript uses {op} on numbers")
    return ON_NUMBERS[name](*plain(args))


def _has_scalar_form(op: Any, args: tuple[Any, ...]) -> bool:
    """As `sqrt` of a number has, and `zeros` of a list has not."""
    numbers = all(isinstance(it, int | float | str) for it in args)
    schemas = (it._schema for it in purity.overloads(op.__name__))
    return numbers and any("Tensor" not in str(it) for it in schemas)


def _raise(message: Any, kind: Any = None) -> None:
    current.sandbox.refuse("its TorchScript raises an exception")


def _number(kind: type) -> Call:
    def convert(item: Any) -> Any:
        if type(item) is Boxed:
            item = item.number if item.divisor is None else unboxed(item)
        if not is_size(item):
            return kind(item)
        if kind is int:
            return item if isinstance(item, int) else math.trunc(item)
        return item != 0 if kind is bool else item * 1.0

    return convert


CASTS = {it.__name__: _number(it) for it in (int, float, bool)}
ATTRIBUTES = """device index is_cpu is_cuda is_meta is_mkldnn is_mps is_nested is_quantized
is_sparse is_xpu requires_grad type""".split()
PRIMITIVES: dict[str, Call] = {
    "NumToTensor": lambda it: (
        torch.ops.prim.NumToTensor(it) if _integer(it) is None else Boxed(it)
    ),
    "RaiseException": _raise,
    "dtype": lambda x: DTYPES[unboxed(x).dtype],
    "layout": lambda x: 0,
    "max": max,
    "min": min,
    "abs": abs,
    "data": lambda x: x.detach(),
    **{it: operator.attrgetter(it) for it in ATTRIBUTES},
}


class _Space:
    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Any:
        return self._find(name)


def _operators(space: str) -> _Space:
    def find(name: str) -> Call:
        if space == "prim" and name not in PRIMITIVES:
            current.sandbox.refuse(f"its TorchScript uses prim::{name}")
        return PRIMITIVES[name] if space == "prim" else functools.partial(_operator, space, name)

    return _Space(find)


def classes(known: dict[str, type], path: str = "__torch__") -> Any:
    """The space in which a graph names its classes, of which it may only make these."""

    class Space(_Space):
        def __call__(self, *args: Any) -> None:
            current.sandbox.refuse(f"its TorchScript makes a {path.rpartition('.')[2]}")

    return known.get(path) or Space(lambda name: classes(known, f"{path}.{name}"))


SCOPE: dict[str, Any] = {
    "torch": _operators("aten"),
    "ops": _Space(_operators),
    "annotate": _annotate,
    "unchecked_cast": lambda kind, value: value,
    "uninitialized": lambda kind: None,
    "Tensor": torch.Tensor,
    **{it: getattr(typing, it) for it in "Any Dict List Optional Tuple Union".split()},
    **dict.fromkeys(["Device", "NoneType"], object),
    "number": Number,
    **CASTS,
    "inf": math.inf,
    "nan": math.nan,
    "__builtins__": {
        it.__name__: it for it in (dict, getattr, isinstance, list, range, str, tuple)
    },
}
