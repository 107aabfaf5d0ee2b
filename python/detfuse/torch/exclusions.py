"""How users name the modules and methods that are to stay with PyTorch."""

import difflib
import fnmatch

from torch import nn

from .._reports import InvalidError
from .capture.vision import gated_methods
from .suppression import NAME as SUPPRESSION

Exclusion = str | type[nn.Module]


def matches(exclusion: Exclusion, path: str, module: nn.Module) -> bool:
    if isinstance(exclusion, str):
        return path == exclusion or fnmatch.fnmatchcase(path, exclusion)
    return isinstance(module, exclusion)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}".strip(".")


def names_function(model: nn.Module, exclusion: Exclusion) -> bool:
    """Whether it is the name under which `explain` lists something that is no module."""
    modules = model.named_modules(remove_duplicate=False)
    methods = (joined(path, it) for path, of in modules for it in gated_methods(type(of)))
    return exclusion in (SUPPRESSION, *methods)


def require_match(model: nn.Module, exclusion: Exclusion, purpose: str) -> None:
    named = list(model.named_modules(remove_duplicate=False))
    if any(matches(exclusion, *it) for it in named):
        return
    if isinstance(exclusion, str):
        word, names = exclusion, [path for path, _ in named]
    else:
        word, names = exclusion.__name__, sorted({type(it).__name__ for _, it in named})
    holding = sorted((it for it in names if word.strip("*") in it), key=len)
    near = dict.fromkeys(holding[:3] + difflib.get_close_matches(word, names, 5, 0))
    listed = ", ".join(repr(name) for name in near if name)
    raise InvalidError(f"no module to {purpose} matches {word!r}; near names are {listed}")
