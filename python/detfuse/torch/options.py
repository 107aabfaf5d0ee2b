"""Where and how graphs are compiled."""

import fnmatch
import glob
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .. import _native
from .._compile import DEVICES, PRECISIONS, choose
from .._model import Model
from .rules.numerics import Numerics


@dataclass(frozen=True)
class Options:
    precision: str | None = None  # None follows PyTorch's own settings.
    simulate: str | None = None  # The architecture of a simulated GPU, which takes CPU tensors.
    disable: Iterable[str] = ()  # The compiler's rules to turn off. One may come as a string.
    keep_fp32: Iterable[str] = ()  # Patterns of the paths of modules. Likewise.

    def __post_init__(self) -> None:
        for field in ("disable", "keep_fp32"):
            words = getattr(self, field)
            object.__setattr__(self, field, (words,) if isinstance(words, str) else tuple(words))
        if self.precision is not None:
            choose("precision", self.precision, PRECISIONS)

    def on_gpu(self, device: torch.device) -> bool:
        return device.type == "cuda" or self.simulate is not None

    def keeps_fp32(self, path: str) -> bool:
        """Whether that module, or one around it, is to stay in fp32."""
        steps = path.split(".")
        paths = [".".join(steps[:count]) for count in range(len(steps) + 1)]
        return any(it in paths or fnmatch.filter(paths, it) for it in self.keep_fp32)

    def numerics(self, device: torch.device) -> Numerics:
        """Those of PyTorch's settings that matter here, as they are now."""
        return Numerics.current(with_tf32=self.precision is None and self.on_gpu(device))

    def compile(self, graph: _native.Graph, device: torch.device, kept: Iterable[str]) -> Model:
        """`kept` are the sources of the ops that stay in fp32."""
        on_gpu = self.on_gpu(device)
        simulate = self.simulate if device.type == "cpu" else None
        plan = graph.compile(
            DEVICES["cuda" if on_gpu else "cpu"],
            PRECISIONS[(on_gpu and self.precision) or "fp32"],
            archs=simulate,
            disable=list(self.disable),
            keep_fp32=sorted({glob.escape(it) for it in kept}),
        )
        return Model(plan, simulated=simulate is not None)
