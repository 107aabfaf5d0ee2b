"""Opens a model that was optimized and then saved in version 1 of that format.

Such a file names what is here, `subject.Settings` and `target.Target`. Each of its modules has a
`Forward` and a `_replica` among its attributes.
"""

import glob
from typing import Any

from torch import nn

from .session import Session
from .twin import become_twin


class Forward:
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Its module gets its own state later, which is when this one is taken out of it."""
        module, self.own, path, settings = state

        def restore(attributes: Any) -> None:
            del vars(module)["__setstate__"]
            module.__setstate__(attributes)
            del vars(module)["forward"], vars(module)["_replicate_for_data_parallel"]
            if self.own:
                vars(module)["forward"] = self.own
            if not path:
                _optimize_in_place(module, settings)

        vars(module)["__setstate__"] = restore


def _replica(module: nn.Module) -> None:
    """The file names it, and nothing calls it."""


def _optimize_in_place(root: nn.Module, settings: Any) -> None:
    excluded = {*map(id, settings.excluded)}
    paths = [glob.escape(path) for path, it in root.named_modules() if id(it) in excluded]
    model = object.__new__(type(root))
    object.__setattr__(model, "__dict__", vars(root))
    become_twin(root, Session(model, settings.target, paths))
