"""`optimize`, and the twin that it returns: a second way to call the very same model."""

import abc
import copy
import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from .._compile import Precision
from .capture import script
from .exclusions import Exclusion, names_function, require_match
from .options import Options
from .session import Session

M = TypeVar("M", bound=nn.Module)

# By their twins' ids, since a twin has no attributes of its own.
sessions: dict[int, Session] = {}
# The methods of `nn.Module` that would keep a reference to the twin.
KEEP_SELF = {"_register_load_state_dict_pre_hook", "compile"}


def original_of(item: Any) -> Any:
    """Of a twin, or of its method."""
    if type(item) is MethodType and id(item.__self__) in sessions:
        function: Any = item.__func__
        if getattr(function, "__code__", None) is _METHOD:
            function = function.__wrapped__
        return MethodType(function, original_of(item.__self__))
    return sessions[id(item)].model if id(item) in sessions else item


class Twin:
    """Comes before the model's class among a twin's bases. A twin has the model's own `__dict__`,
    and its methods run on the model itself, inside the session."""

    def __init_subclass__(cls) -> None:
        """Keeps the twin's class out of the registries of the model's."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Whoever asks a twin's class for another instance gets a plain one."""
        return object.__new__(cls.__bases__[1])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(original_of(self))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A tracer must find the twin where its parent has it. That of `torch.fx` patches calls.
        if torch.compiler.is_compiling() or nn.Module.__call__ is not nn.Module._wrapped_call_impl:
            return self._call_eagerly(*args, **kwargs)
        session = sessions[id(self)]
        return session.run(session.model, *args, **kwargs)

    def _call_eagerly(self, /, *args: Any, **kwargs: Any) -> Any:
        """A model's own `__call__` takes the place of this."""
        return nn.Module.__call__(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(sessions[id(self)].model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # NNCF's replacement of the call must see the module that its parent has.
        mine = type(value) is MethodType and value.__self__ is self and name != "_call_impl"
        setattr(original_of(self), name, original_of(value) if mine else value)

    def __delattr__(self, name: str) -> None:
        delattr(original_of(self), name)

    def __del__(self) -> None:
        """The model's own would act on the state that they share."""

    def __eq__(self, other: object) -> bool:
        """A table that was made from the twin's modules must also find the model."""
        return original_of(self) == original_of(other)

    def __hash__(self) -> int:
        return hash(original_of(self))

    def __copy__(self) -> Any:
        return _like(self, object.__new__(self.__class__), copy.copy(original_of(self)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin: Any = object.__new__(self.__class__)
        memo[id(self)] = twin  # The model may lead back to it.
        return _like(self, twin, copy.deepcopy(original_of(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It loads as the model itself, also where the same file holds that."""
        return operator.getitem, ((original_of(self),), 0)


_set_class = vars(object)["__class__"].__set__


def _method(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or id(self) not in sessions:
            return function(self, *args, **kwargs)
        session = sessions[id(self)]
        model = session.model
        if name == "forward" and name not in vars(model):
            return session.forward(*args, **kwargs)
        result = session.run(getattr(type(model), name), model, *args, **kwargs)
        return self if result is model else result

    return method


_METHOD = _method("", len).__code__


class _ScriptForward:
    """It also has the method's `graph`, `code` and `schema`."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._session.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session.model.forward, name)


def _twin_class(kind: type) -> type:
    members = {name: it for base in reversed(kind.__mro__) for name, it in vars(base).items()}
    methods: dict[str, Any] = {
        name: _method(name, it)
        for name, it in members.items()
        if type(it) is FunctionType
        and (
            name in ("forward", *KEEP_SELF)
            or (it is not vars(nn.Module).get(name) and name[:2] != "__")
        )
    }
    methods |= {name: getattr(kind, name) for name in ("__doc__", "__module__", "__qualname__")}
    if script.is_module_class(kind):  # Its methods are not its class's.
        methods["forward"] = property(lambda self: _ScriptForward(sessions[id(self)]))
    if members["__call__"] is not nn.Module.__call__:
        methods["_call_eagerly"] = members["__call__"]
    construct = {"__call__": lambda _, /, *args, **kwargs: kind(*args, **kwargs)}
    meta: Any = type("TwinType", (type(kind),), construct)
    maker: Any = abc.ABCMeta if isinstance(kind, abc.ABCMeta) else type
    made = maker.__new__(meta, kind.__name__, (Twin, kind), methods)
    meta.__setattr__ = lambda _, name, value: setattr(kind, name, value)
    return made


def become_twin(twin: Any, session: Session) -> Any:
    """Of an object of the model's class."""
    object.__setattr__(twin, "__dict__", vars(session.model))
    _set_class(twin, _twin_class(type(twin)))
    sessions[id(twin)] = session
    weakref.finalize(twin, sessions.pop, id(twin))
    return twin


def _like(example: Any, twin: Any, model: nn.Module) -> Any:
    session = sessions[id(example)]
    made = Session(model, session.settings.options, session.exclusions)
    session.copies = [*(it for it in session.copies if it()), weakref.ref(made)]
    return become_twin(twin, made)


def optimize(
    model: M,
    exclude: Exclusion | Iterable[Exclusion] = (),
    precision: Precision | None = None,
    *,
    keep_fp32: str | Iterable[str] = (),
    simulate: str | None = None,
    disable: str | Iterable[str] = (),
) -> M:
    """Returns a model that is called as `model` is and shares all its state. `model` stays eager.

    Each part is compiled when it is first called. `exclude` lists the modules that must stay with
    PyTorch, as paths, `fnmatch` patterns of paths, or classes. Without a `precision`, each call
    follows PyTorch's tf32 settings and autocast. The modules whose paths match `keep_fp32` compute
    in fp32, whatever `precision` or the tf32 settings say. `simulate="sm_80"` runs that GPU's
    kernels on the simulator, for CPU tensors. `disable` turns off rules of the compiler, such as
    "conv_wgmma".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize takes an nn.Module, not {type(model).__name__}")
    if type(model) in (nn.ModuleDict, nn.ModuleList):
        warnings.warn(
            f"detfuse: a {type(model).__name__} is never called, so nothing will be compiled. "
            "Optimize each of its modules.",
            stacklevel=2,
        )
    model, options = original_of(model), Options(precision, simulate, disable, keep_fp32)
    exclusions = [exclude] if isinstance(exclude, str | type) else list(exclude or ())
    for exclusion in exclusions:
        if not isinstance(exclusion, str | type):
            kind = type(exclusion).__name__
            raise TypeError(f"exclude takes paths, patterns and classes, not {kind}")
        if not names_function(model, exclusion):
            require_match(model, exclusion, "exclude")
    for pattern in options.keep_fp32:
        if not isinstance(pattern, str):
            raise TypeError(f"keep_fp32 takes paths and patterns, not {type(pattern).__name__}")
        require_match(model, pattern, "keep in fp32")
    return become_twin(object.__new__(type(model)), Session(model, options, exclusions))
