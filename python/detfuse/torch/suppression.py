"""One plan in place of the loop over classes that torchvision's `batched_nms` has for many boxes.

The loop reads two counts for each class. This reads the size of a table that has a row of boxes
for each class, and then how many of them the op `nms` has kept.
"""

from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._arrays import Torch
from .._model import Model
from .._reports import Error
from .capture.calls import Call
from .capture.guards import Guards
from .capture.sandbox import Sandbox
from .capture.trees import Untraceable
from .capture.vision import is_patched
from .dispatch import Settings, unsuitable
from .rules.builder import Builder
from .rules.numerics import Numerics

# Every row is as long as the longest. The loop runs if the table would be both large and sparse.
MAX_CELLS, MAX_CELLS_PER_BOX = 1 << 21, 8
MAX_CPU_WIDTH = 4096  # On the CPU a wider row costs more than a turn of the loop does.
NAME = "batched_nms"
LEAST_BOXES = 400  # For fewer, the way into a plan costs more than mmcv's `nms` does on the CPU.


def is_worth_a_plan(args: tuple[Any, ...]) -> bool:
    """Of the arguments of mmcv's `nms`."""
    boxes = args[0] if args else None
    return isinstance(boxes, Tensor) and boxes.is_cpu and boxes.numel() >= 4 * LEAST_BOXES


def _fits(boxes: Any, scores: Any, labels: Any, iou: Any) -> bool:
    """Whether these are boxes that torchvision's `nms` would compare in fp32."""
    tensors = boxes, scores, labels
    if not all(isinstance(it, Tensor) and it.device == boxes.device for it in tensors):
        return False
    widened = (torch.float16, torch.bfloat16) * torch.is_autocast_enabled(boxes.device.type)
    return (
        {boxes.dtype, scores.dtype} <= {torch.float32, *widened}
        and labels.dtype in (torch.int32, torch.int64)
        and boxes.shape == (len(boxes), 4)
        and scores.shape == labels.shape == (len(boxes),) != (0,)
        and isinstance(iou, int | float)
        and 0 <= iou <= 1
    )


def _threshold(iou: float, device: torch.device) -> Tensor:
    """The CPU compares with a double, which is as if it rounded down. A GPU takes the nearest."""
    single = np.float32(iou)
    if device.type == "cpu" and float(single) > iou:
        single = np.nextafter(single, np.float32(0))
    return torch.full((), float(single), dtype=torch.float32, device=device)


def _table(scores: Tensor, labels: Tensor) -> Tensor | None:
    """For each label, its boxes from the best on, and then -1."""
    ranked = scores.sort(descending=True, stable=True)[1]
    labels, order = labels[ranked].sort(stable=True)
    columns = torch.arange(len(labels), device=labels.device) - torch.searchsorted(labels, labels)
    rows = (columns == 0).cumsum(0) - 1
    height, width = (torch.stack([rows[-1], columns.max()]) + 1).tolist()
    large = height * width > MAX_CELLS or (scores.is_cpu and width > MAX_CPU_WIDTH)
    if large and height * width > MAX_CELLS_PER_BOX * len(labels):
        return None
    return order.new_full((height, width), -1).index_put_((rows, columns), ranked[order])


class Suppressor:
    def __init__(self, settings: Settings) -> None:
        self.plans: dict[torch.device, Model] = {}
        self._settings, self._failed = settings, False
        self._patched: tuple[Guards, bool] | None = None  # What was read, and the answer.

    def run(self, loop: FunctionType, args: tuple[Any, ...]) -> Tensor | None:
        """What `loop` gives for `args`, or None if only the loop itself can tell."""
        if self._failed or len(args) != 4 or unsuitable(Call(args, {}), self._settings.options):
            return None
        if not _fits(*args) or self._is_patched(loop):
            return None
        boxes, scores, labels, iou = args
        if (table := _table(scores, labels)) is None:
            return None
        # Each row is an image to the op, whose ties go to the first. So one score serves all.
        present = (table >= 0).float()[:, None]
        inputs = [boxes.float()[table], present, _threshold(iou, boxes.device)]
        try:
            (found,) = self._plan(boxes.device)._run(Torch(boxes.device), inputs)
        except Error as error:
            self._failed = True
            self._settings.say_once("failure", f"batched_nms runs its original code: {error}")
            return None
        # The last sort is not stable, so it must get just what torchvision gives it.
        kept = table[found[:, 0], found[:, 2]].sort()[0]
        return kept[scores[kept].sort(descending=True)[1]]

    def _is_patched(self, loop: FunctionType) -> bool:
        if not (self._patched and self._patched[0].hold()):
            guards = Guards()
            try:
                with Sandbox(guards, lambda item: None) as sandbox:
                    self._patched = guards, is_patched(loop, sandbox)
            except Untraceable:
                self._patched = guards, True
        return (
            self._patched[1] or type(torch.ops.torchvision.nms) is not torch._ops.OpOverloadPacket
        )

    def _plan(self, device: torch.device) -> Model:
        if device not in self.plans:
            b = Builder(_native.Graph(), Numerics())
            b.graph.set_source(NAME)
            rows, columns, count = (b.symbol(2) for _ in range(3))
            shapes: list[list[Any]] = [[rows, columns, 4], [rows, 1, columns], []]
            inputs = [b.input(torch.float32, it) for it in shapes]
            found = b.op("nms", *inputs, b.number(0.0), count=count, boxes="ordered")
            b.graph.output("found", found.id)
            self.plans[device] = self._settings.options.compile(b.graph, device, kept=())
        return self.plans[device]
