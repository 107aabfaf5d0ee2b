"""`optimize`: a dispatcher in place of each module's `forward`."""

import difflib
import fnmatch
import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from .._compile import Precision
from .._reports import InvalidError
from .dispatch import GRADIENTS, Dispatcher, Obstacle, needs_gradients
from .maps import settle
from .subject import Settings
from .target import Target
from .tracer import active_tracer

M = TypeVar("M", bound=nn.Module)
Exclusion = str | type[nn.Module]

EVAL = "Call eval() on the optimized model."
HOOKS = "The modules beside and inside it are still compiled."

# The latest that was made of each model.
optimized: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = (
    weakref.WeakKeyDictionary()
)


class Forward(Dispatcher):
    """The outermost one that can be traced is compiled whole. The others run their own code."""

    def __init__(self, module: nn.Module, own: Any, path: str, settings: Settings) -> None:
        """`own` is a `forward` that was an attribute of the module itself, or None."""
        super().__init__(own or type(module).forward.__get__(module), path, settings)
        self.module, self.own = module, own
        self.marks_maps = bool(path)

    @property
    def name(self) -> str:
        return f'the module "{self.path}"' if self.path else "the model"

    @property
    def whole(self) -> bool:
        return not self.module._modules

    @property
    def excluded(self) -> bool:
        return any(self.module is it for it in self.settings.excluded)

    def __getattr__(self, name: str) -> Any:
        """Other tools look into a `forward`."""
        if name == "__wrapped__":
            return self.function
        if name in ("__code__", "__name__", "__qualname__"):
            return getattr(self.function, name)
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        """A copy compiles again."""
        return object.__new__, (Forward,), (self.module, self.own, self.path, self.settings)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Forward.__init__(self, *state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.function(*args, **kwargs)
        if tracer := active_tracer():
            return tracer.call_module(self.path, self.excluded, self.function, args, kwargs)
        if not self.excluded:
            return self.dispatch(args, kwargs)
        settle([args, *kwargs.values()])
        return self.function(*args, **kwargs)

    def state(self) -> list[Any]:
        hooks = all_modules._global_forward_hooks, all_modules._global_forward_pre_hooks
        return [self.module, self.function, *hooks]

    def hindrance(self) -> Obstacle | None:
        for path, module in self.module.named_modules(prefix=self.path):
            if module.training:
                return Obstacle(f"{path or 'the model'} is in training mode", EVAL)
            if module._forward_hooks or module._forward_pre_hooks:
                return Obstacle(f"{path or 'the model'} has forward hooks", HOOKS)
        if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
            return Obstacle("every module has forward hooks", "Remove them to compile it.")
        return GRADIENTS if needs_gradients(self.module.parameters()) else None


def _twins(model: nn.Module) -> dict[int, nn.Module]:
    """For each module, by its id, a copy that shares its parameters, buffers and hooks."""
    originals = [it for it in model.modules() if not isinstance(it, torch.jit.ScriptModule)]
    twins = {id(it): object.__new__(type(it)) for it in originals}

    def redirected(item: Any, depth: int = 4) -> Any:
        """Models also keep their submodules in plain lists, and their methods in attributes."""
        if isinstance(item, Forward):
            return redirected(item.own)
        if isinstance(item, MethodType) and id(item.__self__) in twins:
            return MethodType(item.__func__, twins[id(item.__self__)])
        if isinstance(item, functools.partial):
            func, args = redirected((item.func, item.args))
            return functools.partial(func, *args, **item.keywords)
        if depth > 0 and type(item) in (dict, OrderedDict, list, tuple):
            old = list(item.values() if isinstance(item, dict) else item)
            new = [redirected(it, depth - 1) for it in old]
            if any(map(operator.is_not, old, new)):
                return type(item)(zip(item, new, strict=True) if isinstance(item, dict) else new)
        return twins.get(id(item), item)

    for module in originals:
        state = {
            name: it if "_hooks" in name else redirected(it) for name, it in vars(module).items()
        }
        vars(twins[id(module)]).update(state, _modules=dict(state["_modules"]))
    return twins


def _replica(module: nn.Module) -> nn.Module:
    """`DataParallel` makes new ones in each call, so they run their own code."""
    replica = type(module)._replicate_for_data_parallel(module)
    del vars(replica)["forward"], vars(replica)["_replicate_for_data_parallel"]
    return replica


def _find(model: nn.Module, exclusion: Exclusion) -> list[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    if isinstance(exclusion, str):
        word, names = exclusion, [path for path, _ in named]
        found = [it for path, it in named if path == word or fnmatch.fnmatchcase(path, word)]
    elif isinstance(exclusion, type):
        word, names = exclusion.__name__, sorted({type(it).__name__ for _, it in named})
        found = [it for _, it in named if isinstance(it, exclusion)]
    else:
        raise TypeError(
            f"exclude takes paths, patterns and classes, not {type(exclusion).__name__}"
        )
    if not found:
        holding = sorted((it for it in names if word.strip("*") in it), key=len)
        near = dict.fromkeys(holding[:3] + difflib.get_close_matches(word, names, 5, 0))
        listed = ", ".join(repr(name) for name in near if name)
        raise InvalidError(f"no module to exclude matches {word!r}; near names are {listed}")
    return found


def optimize(
    model: M,
    exclude: Exclusion | Iterable[Exclusion] = (),
    precision: Precision | None = None,
    *,
    simulate: str | None = None,
    disable: str | Iterable[str] = (),
) -> M:
    """Returns a model that is called as `model` is and shares its weights. `model` stays eager.

    Each part is compiled when it is first called. `exclude` lists the modules that must run their
    own code, as paths, `fnmatch` patterns of paths, or classes. Without a `precision`, each call
    follows PyTorch's tf32 settings and autocast. `simulate="sm_80"` runs that GPU's kernels on the
    simulator, for CPU tensors. `disable` turns off rules of the compiler, such as "conv_wgmma".
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"optimize takes a Python nn.Module, not {type(model).__name__}")
    settings = Settings(Target(precision, simulate, disable))
    twins = _twins(model)
    twin: Any = twins[id(model)]
    for exclusion in [exclude] if isinstance(exclude, str | type) else exclude or ():
        settings.excluded += _find(twin, exclusion)
    hidden = {id(it) for top in settings.excluded for it in top.modules() if it is not top}
    settings.excluded = list(
        {id(it): it for it in settings.excluded if id(it) not in hidden}.values()
    )
    settings.unguarded = {key for key, it in twins.items() if it in settings.excluded}
    for path, module in twin.named_modules():
        if id(module) not in hidden and not isinstance(module, torch.jit.ScriptModule):
            vars(module)["forward"] = Forward(module, vars(module).get("forward"), path, settings)
            vars(module)["_replicate_for_data_parallel"] = functools.partial(_replica, module)
        elif not vars(module).get("forward"):
            vars(module).pop("forward", None)
    optimized[model] = weakref.ref(twin)
    return twin
