"""Small parts of detectors, written as their frameworks write them. Needs torch and torchvision."""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torchvision import ops
from torchvision.models.detection import _utils, faster_rcnn, mask_rcnn, rpn, transform

IMAGE = (512, 640)
STRIDES = (32, 64, 128, 256)  # Coarser than a real pyramid's, so that the files stay small.


class Function(nn.Module):
    """`call(*layers, *inputs)`."""

    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.call(*self.layers, *inputs)


def pyramid(images=1, levels=4):
    return {
        f"p{i}": torch.randn(images, 4, math.ceil(IMAGE[0] / s), math.ceil(IMAGE[1] / s))
        for i, s in enumerate(STRIDES[:levels])
    }


def boxes(count):
    """Tracing a level that gets exactly one box would fix that count in the export."""
    sides = torch.linspace(math.log(20), math.log(900), count)[torch.randperm(count), None].exp()
    sides = sides * torch.empty(count, 2).uniform_(0.8, 1.2)
    corners = torch.rand(count, 2) * 100
    return torch.cat([corners, corners + sides], 1)


def indexed_boxes(count, images):
    return torch.cat([torch.randint(images, (count, 1)).float(), boxes(count)], 1)


def torchvision_pooler(images, levels):
    def pool(pooler, *inputs):
        maps = {str(i): x for i, x in enumerate(inputs[:levels])}
        return pooler(maps, list(inputs[levels:]), [IMAGE] * images)

    names = [str(i) for i in range(levels)]
    pooler = ops.MultiScaleRoIAlign(names, 3, 2, canonical_level=7)
    lists = {f"boxes{i}": boxes(9 + i) for i in range(images)}
    return Function(pool, pooler), pyramid(images, levels) | lists


def pool_level(x, rois, level):
    return ops.roi_align(x, rois, 3, 1 / STRIDES[level], 0, aligned=True)


def detectron2_pooler():
    def pool(*inputs):
        maps, lists = inputs[:4], inputs[4:]
        sizes = torch.cat([((b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])).sqrt() for b in lists])
        levels = torch.floor(4 + torch.log2(sizes / 224 + 1e-8)).clamp(2, 5).long() - 2
        rois = torch.cat(
            [torch.cat([torch.full_like(b[:, :1], i), b], 1) for i, b in enumerate(lists)]
        )
        out = torch.zeros(rois.shape[0], maps[0].shape[1], 3, 3)
        for level, x in enumerate(maps):
            rows = (levels == level).nonzero().unbind(1)[0]
            out.index_put_((rows,), pool_level(x, rois[rows], level))
        return out

    return Function(pool), pyramid(2) | {"boxes0": boxes(9), "boxes1": boxes(8)}


def mmdet_pooler(by_mask):
    def pool(*inputs):
        *maps, rois = inputs
        sizes = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt()
        if by_mask:  # Another spelling of the area, too.
            sides = rois[:, 3:] - rois[:, 1:3]
            sizes = (sides[:, 0] * sides[:, 1]) ** 0.5
        levels = torch.floor(torch.log2(sizes / 56 + 1e-6)).clamp(min=0, max=3).long()
        out = maps[0].new_zeros(rois.size(0), 4, 3, 3)
        for level, x in enumerate(maps):
            rows = levels == level
            rows = rows if by_mask else rows.nonzero(as_tuple=False).squeeze(1)
            out[rows] = pool_level(x, rois[rows], level)
        return out

    return Function(pool), pyramid(2) | {"rois": indexed_boxes(16, 2)}


def roi_align():
    inputs = {"p0": pyramid(2)["p0"], "rois": indexed_boxes(5, 2)}
    return Function(lambda x, rois: pool_level(x, rois, 0)), inputs


class Operator(torch.autograd.Function):
    """Computes with `call`, and exports as one node."""

    @staticmethod
    def forward(_, call, name, attributes, *operands):
        return call(*operands)

    @staticmethod
    def symbolic(graph, call, name, attributes, *operands):
        return graph.op(name, *operands, **attributes)


def ps_roi_align(ratio):
    def pool(x, rois):
        sizes = {"output_height_i": 2, "output_width_i": 3, "sampling_ratio_i": ratio}
        return Operator.apply(
            lambda x, rois: ops.ps_roi_align(x, rois, (2, 3), 1 / 64, ratio),
            "detfuse::PsRoiAlign",
            sizes | {"spatial_scale_f": 1 / 64},
            x,
            rois,
        )

    return Function(pool), {"x": torch.randn(2, 18, 7, 8), "rois": indexed_boxes(8, 2)}


def deform_conv(images, masked):
    def convolve(conv, x, offsets, *mask):
        return Operator.apply(
            lambda x, w, offsets, b, *mask: ops.deform_conv2d(
                x, offsets, w, b, (2, 1), (1, 1), (1, 2), *mask
            ),
            "DeformConv",
            {"strides_i": [2, 1], "pads_i": [1] * 4, "dilations_i": [1, 2], "offset_group_i": 2},
            x,
            conv.weight,
            offsets,
            conv.bias,
            *mask,
        ).relu()

    inputs = {"x": torch.randn(images, 4, 3, 4), "offsets": torch.randn(images, 24, 2, 4)}
    mask = {"mask": torch.rand(images, 12, 2, 4)} if masked else {}
    return Function(convolve, nn.Conv2d(4, 5, (3, 2))), inputs | mask


def fpn():
    def run(net, *maps):
        return tuple(net(OrderedDict((str(i), x) for i, x in enumerate(maps))).values())

    net = ops.FeaturePyramidNetwork([4, 4], 8, ops.feature_pyramid_network.LastLevelMaxPool())
    return Function(run, net), {"p0": torch.randn(1, 4, 9, 11), "p1": torch.randn(1, 4, 5, 6)}


def rpn_head():
    def run(head, *maps):
        return rpn.concat_box_prediction_layers(*head(list(maps)))

    inputs = {"p0": torch.randn(2, 4, 6, 7), "p1": torch.randn(2, 4, 3, 4)}
    return Function(run, rpn.RPNHead(4, 3)), inputs


def box_decode():
    def decode(deltas, proposals):
        decoded = _utils.BoxCoder((10, 10, 5, 5)).decode(deltas, [proposals])
        return ops.clip_boxes_to_image(decoded, IMAGE)

    return Function(decode), {"deltas": 8 * torch.randn(9, 12), "boxes": boxes(9)}


def strided_box_decode():
    """detectron2's spelling."""

    def decode(deltas, b):
        sizes = b[:, 2] - b[:, 0], b[:, 3] - b[:, 1]
        centres, halves = [], []
        for i, size in enumerate(sizes):
            centres.append(deltas[:, i::4] / 10 * size[:, None] + (b[:, i] + 0.5 * size)[:, None])
            halves.append(0.5 * (deltas[:, 2 + i :: 4] / 5).clamp(max=4.1).exp() * size[:, None])
        corners = [c + sign * h for sign in (-1, 1) for c, h in zip(centres, halves, strict=True)]
        return torch.stack(corners, -1).reshape(deltas.shape)

    return Function(decode), {"deltas": 8 * torch.randn(9, 12), "boxes": boxes(9)}


def box_head():
    def run(head, predictor, x):
        logits, deltas = predictor(head(x))
        return logits.softmax(-1), deltas

    layers = faster_rcnn.TwoMLPHead(36, 16), faster_rcnn.FastRCNNPredictor(16, 5)
    return Function(run, *layers), {"crops": torch.randn(7, 4, 3, 3)}


def mask_head():
    layers = mask_rcnn.MaskRCNNHeads(4, (8,), 1), mask_rcnn.MaskRCNNPredictor(8, 8, 3)
    return nn.Sequential(*layers, nn.Sigmoid()), {"crops": torch.randn(5, 4, 3, 3)}


def semantic_head():
    """As in a panoptic FPN."""

    def run(fine, coarse, predictor, p0, p1):
        up = F.interpolate(coarse(p1), size=p0.shape[2:], mode="bilinear")
        return F.interpolate(predictor(fine(p0) + up), scale_factor=2, mode="bilinear")

    blocks = [
        nn.Sequential(nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.GroupNorm(2, 8), nn.ReLU())
        for _ in range(2)
    ]
    inputs = {"p0": torch.randn(2, 4, 6, 8), "p1": torch.randn(2, 4, 3, 4)}
    return Function(run, *blocks, nn.Conv2d(8, 3, 1)), inputs


def padded_stem():
    """The image is padded to a multiple of 32, as before a pyramid."""

    def run(conv, p0):
        return conv(transform.GeneralizedRCNNTransform(1, 1, [], []).batch_images([p0[0]]))

    return Function(run, nn.Conv2d(3, 4, 4, 4)), {"p0": torch.randn(1, 3, 9, 34)}


def inverted_residual():
    models = torchvision.models.mobilenetv3
    setting = models.InvertedResidualConfig(8, 3, 16, 8, True, "HS", 1, 1, 1)
    block = models.InvertedResidual(setting, ops.FrozenBatchNorm2d)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), block), {"p0": torch.randn(2, 3, 10, 13)}
