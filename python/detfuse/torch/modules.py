"""Opens a model that was optimized and then saved in version 1 of that format.

Each module in such a file has a `Forward` and a `_replica` among its attributes. The file names
`Forward` first, and then `subject.Settings` and `target.Target`, which are here too.
"""

import glob
import sys
from types import SimpleNamespace
from typing import Any

from torch import nn

from .options import Options
from .session import Session
from .twin import become_twin

sys.modules["detfuse.torch.subject"] = sys.modules["detfuse.torch.target"] = sys.modules[__name__]
Settings = Target = SimpleNamespace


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
    become_twin(root, Session(model, Options(**vars(settings.target)), paths))
