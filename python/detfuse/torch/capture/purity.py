"""What traced code may use as it is. Whatever is neither here nor written in Python ends a trace.

Nothing here has a state of its own or an effect, other than on the objects that it is given.
"""

import _bisect
import builtins
import collections
import functools
import inspect
import itertools
import math
import operator
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

TENSORS = torch.Tensor, nn.Parameter
_IMMUTABLE: set[Any] = {
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Size),
    *(torch.finfo, torch.iinfo, re.Pattern, types.CodeType, operator.attrgetter),
    *(type(vars(collections.namedtuple("One", "a"))["a"]), type(torch.FloatTensor)),
    *(it for it in np.sctypeDict.values() if it not in (np.void, np.object_)),
}


def _named(space: Any, names: str) -> list[Any]:
    return [getattr(space, name) for name in names.split() if hasattr(space, name)]


def _public(*spaces: Any) -> list[Any]:
    return [it for space in spaces for name, it in vars(space).items() if name[0] != "_"]


EXCEPTIONS = [it for it in _public(builtins) if type(it) is type and issubclass(it, BaseException)]
_PURE = [
    *_IMMUTABLE,
    *EXCEPTIONS,
    *TENSORS,
    *_named(builtins, "abs all any ascii bin chr classmethod delattr dict divmod enumerate filter"),
    *_named(builtins, "format frozenset getattr hasattr hash hex isinstance issubclass iter list"),
    *_named(builtins, "locals map max min next ord pow property repr reversed round set setattr"),
    *_named(builtins, "slice sorted staticmethod sum super tuple vars zip"),
    *_named(collections, "OrderedDict defaultdict deque _count_elements"),
    *_named(functools, "partial reduce"),
    *_named(types, "FunctionType GeneratorType MappingProxyType MethodType SimpleNamespace"),
    *_named(np, "ndarray dtype generic number integer floating"),
    *filter(inspect.isbuiltin, _public(_bisect, math, operator)),
    *_named(operator, "itemgetter methodcaller"),
    *_public(itertools),
    *torch.return_types.all_return_types,
    sys.intern,
]
_PURE_IDS = {id(it) for it in _PURE}
# Their sizes must be plain numbers.
NUMPY_FUNCTIONS = {
    *(id(it) for it in vars(np).values() if type(it) is np.ufunc),
    *map(id, _named(np, "all any arange argsort array asarray clip concatenate cumsum eye full")),
    *map(id, _named(np, "linspace max mean meshgrid min ones prod repeat reshape round stack sum")),
    *map(id, _named(np, "tile where zeros")),
}
# Methods of what is pure otherwise.
IMPURE_METHODS = {"__subclasses__", "ctypes", "dump", "tofile"}

_SETTINGS = """are_deterministic_algorithms_enabled get_autocast_cpu_dtype get_autocast_dtype
get_autocast_gpu_dtype get_default_dtype is_autocast_cache_enabled is_autocast_cpu_enabled
is_autocast_enabled is_grad_enabled is_inference_mode_enabled _is_any_autocast_enabled
_is_autocast_available _is_tracing _len_torch_dispatch_stack _are_functorch_transforms_active
_cuda_getDeviceCount _cuda_isCurrentStreamCapturing _is_torch_function_mode_enabled
_get_cudnn_enabled _get_deterministic_algorithms _get_deterministic_algorithms_warn_only
_get_privateuse1_backend_name _get_tracing_state _get_dispatch_mode _get_mkldnn_enabled"""
# These read a hidden state, so a guard calls them again.
READERS = {*map(id, _named(torch._C, _SETTINGS))}
# These change a thread's settings, and each has a reader. The setting is the last argument.
WRITERS: dict[int, Callable[..., Any]] = {
    id(torch._C._set_grad_enabled): torch.is_grad_enabled,
    id(torch._C._set_tracing_state): torch._C._get_tracing_state,  # type: ignore[attr-defined]
    id(torch.set_autocast_enabled): torch.is_autocast_enabled,
    id(torch.set_autocast_dtype): torch.get_autocast_dtype,
    id(torch.set_autocast_cache_enabled): torch.is_autocast_cache_enabled,
}
# A trace has no use for these, which keep PyTorch's books or ask if someone overrides its ops.
IDLE = {
    *map(id, _named(torch._C, "_log_api_usage_once autocast_increment_nesting")),
    *map(id, _named(torch._C, "autocast_decrement_nesting clear_autocast_cache")),
    *map(id, _named(torch._C, "_has_torch_function _has_torch_function_unary")),
    id(torch._C._has_torch_function_variadic),
}

# The namespaces of `torch.ops` whose operators do nothing but compute.
OPERATOR_SPACES = {"aten", "detfuse", "prims", "torchvision"}
# `unique` and its kin use the second alone, in the function that picks their results.
_ANNOUNCING = {"handle_torch_function", "has_torch_function_unary"}
_OP_MODULES = {"torch._C._fft", "torch._C._linalg", "torch._C._nn", "torch._C._special"}


def is_immutable(item: Any) -> bool:
    return type(item) in _IMMUTABLE or issubclass(type(item), np.dtype)


def is_pure(item: Any) -> bool:
    kind = type(item)
    if is_immutable(item) or id(item) in _PURE_IDS:
        return True
    if kind is types.FunctionType:  # These hand themselves to the tracer before they do anything.
        space = item.__globals__.get("__name__")
        announces = not _ANNOUNCING.isdisjoint(item.__code__.co_names)
        announces &= item.__name__ != "multi_head_attention_forward"  # Its layers have rules.
        return announces and space in ("torch.nn.functional", "torch.functional")
    if kind is types.BuiltinFunctionType:
        name = item.__name__
        is_op = item is getattr(torch._C._VariableFunctions, name, None)
        is_op = is_op and name not in ("_print", "from_file") and bool(overloads(name))
        return is_op or item.__module__ in _OP_MODULES
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return id(item.__objclass__) in _PURE_IDS or item.__objclass__ is torch._C.TensorBase
    return False


def is_library(module: str | None) -> bool:
    """Whether a line of this module would tell users little of where their own code is."""
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in ("detfuse", "numpy", "torch")


def is_patch(item: Any) -> bool:
    """Whether this member of a module of PyTorch's is other code, put there for a function."""
    if type(item) is types.FunctionType:
        return not is_library(item.__globals__.get("__name__"))
    return callable(item) and not isinstance(item, type | types.BuiltinFunctionType)


@functools.cache
def overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, it) for it in packet.overloads()]


@functools.cache
def _is_seeded(name: str) -> bool:
    return any(torch.Tag.nondeterministic_seeded in it.tags for it in overloads(name))


def draws(func: Callable[..., Any], verb: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call of an op would draw random numbers."""
    if type(func) is types.FunctionType:
        if not any(map(_is_seeded, func.__code__.co_names)):
            return False
        bound = inspect.signature(func).bind(*args, **kwargs)
        bound.apply_defaults()
        calls = [dict(bound.arguments)]
    elif _is_seeded(verb):
        schemas = [it._schema.arguments for it in overloads(verb)]
        calls = [
            {it.name: it.default_value for it in schema}
            | dict(zip([it.name for it in schema], args, strict=False))
            | kwargs
            for schema in schemas
        ]
    else:
        return False
    return not any(
        call.get("training", call.get("train")) is False or call.get("dropout_p") == 0
        for call in calls
    )
