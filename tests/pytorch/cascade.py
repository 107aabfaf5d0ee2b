"""A panoptic cascade detector with deformable convs and group norm.

It has the structure and the habits of detectron2's `panoptic_fpn_R_101_dconv_cascade_gn_3x`:
wrapped convs, boxes as objects, and a pooler that scatters each level's rows.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import ops


class Boxes:
    def __init__(self, tensor):
        self.tensor = tensor

    def __len__(self):
        return self.tensor.shape[0]

    def area(self):
        box = self.tensor
        return (box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1])


class Conv(nn.Conv2d):
    def __init__(self, channels, filters, size, stride=1, norm=True, activation=None):
        super().__init__(channels, filters, size, stride, size // 2, bias=not norm)
        self.norm = nn.GroupNorm(min(32, filters // 4), filters) if norm else None
        self.activation = activation

    def forward(self, x):
        if x.numel() == 0 and self.training:
            raise ValueError("an empty batch cannot be trained on")
        x = F.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        x = self.norm(x) if self.norm else x
        return self.activation(x) if self.activation else x


class Block(nn.Module):
    """`deform` is None, "plain" or "modulated"."""

    def __init__(self, channels, width, stride, deform):
        super().__init__()
        filters, self.deform = width * 4, deform
        self.shortcut = Conv(channels, filters, 1, stride) if channels != filters else None
        self.conv1, self.conv3 = Conv(channels, width, 1), Conv(width, filters, 1)
        self.conv2 = Conv(width, width, 3, stride)
        nn.init.constant_(self.conv3.norm.weight, 0.2)  # A trained block adds little, too.
        if deform:
            self.offset = Conv(width, 27 if deform == "modulated" else 18, 3, stride, norm=False)
            self.conv2, self.norm2 = ops.DeformConv2d(width, width, 3, stride, 1), self.conv2.norm

    def forward(self, x):
        out = F.relu_(self.conv1(x))
        if self.deform == "modulated":
            rows, columns, mask = torch.chunk(self.offset(out), 3, dim=1)
            out = self.conv2(out, torch.cat((rows, columns), dim=1), mask.sigmoid())
        else:
            out = self.conv2(out, self.offset(out)) if self.deform else self.conv2(out)
        out = self.conv3(F.relu_(self.norm2(out) if self.deform else out))
        out += self.shortcut(x) if self.shortcut else x
        return F.relu_(out)


class Backbone(nn.Module):
    def __init__(self, depths, width, features):
        super().__init__()
        self.stem, self.stages, channels = Conv(3, width, 7, 2, activation=F.relu_), [], width
        for i, (depth, deform) in enumerate(
            zip(depths, (None, "plain", "plain", "modulated"), strict=True)
        ):
            blocks = []
            for j in range(depth):
                blocks.append(Block(channels, width << i, 2 if i and not j else 1, deform))
                channels = width << i + 2
            self.stages.append(nn.Sequential(*blocks))
            self.add_module(f"res{i + 2}", self.stages[-1])
        self.lateral = nn.ModuleList(Conv(width << i + 2, features, 1) for i in range(4))
        self.output = nn.ModuleList(Conv(features, features, 3) for _ in range(4))

    def forward(self, x):
        x, bottom_up = F.max_pool2d(self.stem(x), kernel_size=3, stride=2, padding=1), []
        for stage in self.stages:
            bottom_up.append(x := stage(x))
        maps, above = {}, None
        for i in reversed(range(4)):
            x = self.lateral[i](bottom_up[i])
            above = (
                x if above is None else x + F.interpolate(above, scale_factor=2.0, mode="nearest")
            )
            maps[f"p{i + 2}"] = self.output[i](above)
        return dict(sorted(maps.items()))


class Pooler(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size
        self.levels = nn.ModuleList(ops.RoIAlign(size, 0.25 / 2**i, 0, True) for i in range(4))

    def forward(self, maps, box_lists):
        assert len(box_lists) == maps[0].size(0)
        counts = torch.as_tensor([len(boxes) for boxes in box_lists], device=maps[0].device)
        boxes = torch.cat([boxes.tensor for boxes in box_lists], dim=0)
        images = torch.arange(len(counts), dtype=boxes.dtype, device=boxes.device)
        rois = torch.cat([torch.repeat_interleave(images, counts)[:, None], boxes], dim=1)
        sides = torch.sqrt(torch.cat([boxes.area() for boxes in box_lists]))
        levels = torch.clamp(torch.floor(4 + torch.log2(sides / 224 + 1e-8)), min=2, max=5)
        levels = levels.to(torch.int64) - 2
        shape = rois.size(0), maps[0].shape[1], self.size, self.size
        output = torch.zeros(shape, dtype=maps[0].dtype, device=maps[0].device)
        for level, pool in enumerate(self.levels):
            rows = torch.nonzero(levels == level, as_tuple=True)[0]
            output.index_put_((rows,), pool(maps[level], rois[rows].to(dtype=maps[0].dtype)))
        return output


class BoxHead(nn.Module):
    def __init__(self, features, hidden, classes):
        super().__init__()
        self.convs = nn.Sequential(
            *(Conv(features, features, 3, activation=F.relu) for _ in range(4))
        )
        self.fc = nn.Linear(features * 49, hidden)
        self.cls_score, self.bbox_pred = nn.Linear(hidden, classes + 1), nn.Linear(hidden, 4)

    def forward(self, x):
        x = F.relu(self.fc(torch.flatten(self.convs(x), start_dim=1)))
        return self.cls_score(x), self.bbox_pred(x)


class SemanticHead(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.scales = nn.ModuleList()
        for level in range(4):
            layers = []
            for step in range(max(level, 1)):
                layers.append(
                    Conv(features // 2 if step else features, features // 2, 3, activation=F.relu)
                )
                layers += [nn.Upsample(scale_factor=2, mode="bilinear")] * (level > 0)
            self.scales.append(nn.Sequential(*layers))
        self.predictor = Conv(features // 2, classes, 1, norm=False)

    def forward(self, maps):
        x = sum(head(maps[f"p{i + 2}"]) for i, head in enumerate(self.scales))
        return F.interpolate(self.predictor(x).float(), scale_factor=4, mode="bilinear")


def move(boxes, deltas):
    sides, centres = boxes[:, 2:] - boxes[:, :2], (boxes[:, 2:] + boxes[:, :2]) / 2
    centres = centres + deltas[:, :2] / 10 * sides
    sides = sides * (deltas[:, 2:] / 5).clamp(max=math.log(1000 / 16)).exp()
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


class Panoptic(nn.Module):
    """It takes its proposals from the caller."""

    def __init__(self, depths=(3, 4, 23, 3), width=64, features=256, hidden=1024, classes=80):
        super().__init__()
        self.backbone, self.pooler = Backbone(depths, width, features), Pooler(7)
        self.box_heads = nn.ModuleList(BoxHead(features, hidden, classes) for _ in range(3))
        self.semantic_head = SemanticHead(features, 54)

    def forward(self, images, proposals):
        maps, stages = self.backbone(images), []
        counts = [len(boxes) for boxes in proposals]
        for head in self.box_heads:
            stages.append(head(self.pooler(list(maps.values()), [Boxes(it) for it in proposals])))
            proposals = move(torch.cat(proposals), stages[-1][1]).split(counts)
        scores = sum(logits.softmax(1) for logits, _ in stages) / 3
        detections = []
        for boxes, table in zip(proposals, scores.split(counts), strict=True):
            rows, labels = (table[:, :-1] > 0.05).nonzero().unbind(1)
            keep = ops.batched_nms(boxes[rows], table[rows, labels], labels, 0.5)[:100]
            rows, labels = rows[keep], labels[keep]
            detections.append(
                {"boxes": boxes[rows], "labels": labels, "scores": table[rows, labels]}
            )
        return detections, (maps, stages, self.semantic_head(maps))
