"""Python code that a trace follows in place of a function that it cannot follow.

The function itself runs too, on copies, and the trace ends unless the two agree.
"""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch._library.custom_ops import CustomOpDef

from .comparison import is_beyond_rounding, shared_memory
from .sandbox import Sandbox, users_line
from .sizes import is_size
from .trees import Branch, Postponed, Untraceable, flatten, flatten_results, translate, unflatten

Call = Callable[..., Any]
F = TypeVar("F", bound=Call)

OPERATORS = torch._ops.OpOverloadPacket, torch._ops.OpOverload, CustomOpDef
# Relative L2 errors. A GPU may multiply in tf32, and 16-bit floats round as coarsely.
FP32_TOLERANCE, COARSE_TOLERANCE = 1e-4, 1e-2

# Each with its tolerance and its original, by the name of that or by its id.
EQUIVALENTS: dict[Any, tuple[Call, float, Any]] = {}


def register_equivalent(
    original: Call | type | str, *, tolerance: float = FP32_TOLERANCE
) -> Callable[[F], F]:
    """Declares that the decorated function computes what `original` does, from the same arguments.

    `original` is a native function, an operator of `torch.ops`, a Python function or method, or a
    subclass of `torch.autograd.Function`, whose arguments are those of `apply`. Its dotted name
    will do, such as "package.module.Class.method" or "namespace::operator". It must have no effect
    other than on its arguments. Where the two would differ, return `NotImplemented`.

    Each trace runs both, and keeps the original if the relative L2 error of a result is above
    `tolerance`. Integers, infinities and NaNs must be equal, and the same results must be views.
    """
    owner = getattr(original, "__self__", original)  # That of an autograd function's `apply`.
    key: Any = original
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        key, original = (id(owner.forward), "apply"), owner.forward
    elif type(original) in OPERATORS:
        key = _name(original)
    elif callable(original) and not isinstance(original, type | MethodType | torch.nn.Module):
        key = id(original)
    elif type(original) is not str:
        raise TypeError(
            "register_equivalent takes a function, an operator, an autograd function or a name, "
            f"not {original!r}. For a module, give it the forward of the module's class."
        )

    def register(equivalent: F) -> F:
        EQUIVALENTS[key] = equivalent, tolerance, original
        return equivalent

    return register


def _name(item: Any) -> str:
    if type(item) is FunctionType:  # A wrapper may have taken another function's name.
        own = item.__qualname__.rpartition(".")[2] == item.__code__.co_name
        return f"{item.__globals__.get('__name__')}.{item.__qualname__}" if own else ""
    if type(item) is BuiltinFunctionType:
        return f"{item.__module__}.{item.__name__}"
    if type(item) not in OPERATORS:
        return ""
    op = item._opoverload if type(item) is CustomOpDef else item
    return str(getattr(op, "overloadpacket", op)).replace(".", "::")


def outside(sandbox: Sandbox, tree: Any, copied: bool = True) -> Any:
    """What stands for traced values in real code."""

    def is_leaf(item: Any) -> bool:
        return is_size(item) or isinstance(item, torch.Tensor) or id(item) in sandbox.originals

    def real(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.detach().clone() if copied else item
        return item.value.example if is_size(item) else sandbox.original(item)

    leaves: list[Any] = []
    structure = translate(flatten(tree, is_leaf, leaves), sandbox.original)
    with torch._C.DisableTorchFunction():
        return unflatten(structure, map(real, leaves))


class Equivalents:
    """Those of one trace."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._checked, self._seen = sandbox, list[Any](), list[Call]()

    def find(self, item: Any, applied: Any = None) -> Call | None:
        """What traced code calls in place of `item`, if that has an equivalent. For the `forward`
        of an autograd function, `applied` is its class."""
        sandbox, name = self._sandbox, _name(item).removesuffix(".forward" if applied else "")
        own = (id(item), "apply") if applied else id(item)
        if not (keys := [it for it in (own, name) if it in EQUIVALENTS]):
            return None
        sandbox.guards.read(getattr, item, "__code__", None)
        entry = sandbox.guards.expect(EQUIVALENTS[keys[0]], dict.get, EQUIVALENTS, keys[0])
        equivalent, tolerance = sandbox.shadow(entry[0]), entry[1]
        original = applied.apply if applied else item
        title = getattr(applied or item, "__name__", None) or name or type(item).__name__

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                result = self.run(title, original, equivalent, (args, kwargs), tolerance)
            except Exception as error:
                sandbox.refuse(f"the equivalent of {title} fails: {error}")
            if result is NotImplemented:
                sandbox.refuse(f"the equivalent of {title} does not take its arguments")
            return result

        return call

    def run(
        self, name: str, original: Call, traced: Call, given: Any, tolerance: float = FP32_TOLERANCE
    ) -> Any:
        """Calls `traced` with the positional and named arguments `given`. The first call with
        such types, ranks and other arguments is checked."""
        sandbox, tensors = self._sandbox, list[Any]()
        with torch._C.DisableTorchFunction():
            structure = flatten(outside(sandbox, given, False), torch.is_tensor, tensors)
            kind = original, structure, [(it.dtype, it.dim()) for it in tensors]
            empty = any(it.numel() == 0 for it in tensors)
        if empty and original not in self._seen:
            self._seen.append(original)
            sandbox.comparisons.append(functools.partial(self._require_checked, name, original))
        if empty or kind in self._checked:
            return traced(*given[0], **given[1])
        copies, line = outside(sandbox, given), users_line()
        if (result := traced(*given[0], **given[1])) is NotImplemented:
            return result
        ours = outside(sandbox, (result, given))
        views = _views(*outside(sandbox, (given, result), False))

        def compare() -> None:
            try:
                wanted = original(*copies[0], **copies[1])
            except Exception as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise Untraceable(f"{name} does not take its arguments: {cause}{line}") from None
            if _differ(ours, (wanted, copies), tolerance) or views != _views(copies, wanted):
                raise Untraceable(
                    f"{name} gives another result than the code that stands for it{line}"
                )

        self._checked.append(kind)
        sandbox.comparisons.append(compare)
        return result

    def _require_checked(self, name: str, original: Call) -> None:
        if not any(it[0] == original for it in self._checked):
            raise Postponed(f"{name} has had only empty tensors, on which nothing can be checked")


def _outline(structure: Any) -> Any:
    """TorchScript makes the class of a named tuple anew in each call."""
    if type(structure) is not Branch:
        return structure
    return structure.kind.__name__, structure.keys, [*map(_outline, structure.children)]


def _differ(ours: Any, theirs: Any, tolerance: float) -> bool:
    got, wanted = list[Any](), list[Any]()
    if _outline(flatten_results(ours, got)) != _outline(flatten_results(theirs, wanted)):
        return True
    floats = [it for it in wanted if isinstance(it, torch.Tensor) and it.is_floating_point()]
    exact = all(it.is_cpu and it.itemsize >= 4 for it in floats)
    tolerance = tolerance if exact else max(tolerance, COARSE_TOLERANCE)
    pairs = zip(got, wanted, strict=True)
    return any(a is not b and is_beyond_rounding(a, b, tolerance) for a, b in pairs)


def _views(given: Any, result: Any) -> list[int]:
    """For each tensor of a result, which other a write into it would change."""
    arguments, results = list[Any](), list[Any]()
    flatten(given, torch.is_tensor, arguments), flatten(result, torch.is_tensor, results)
    with torch._C.DisableTorchFunction():
        return shared_memory(arguments + results)[len(arguments) :]
