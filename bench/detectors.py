"""Whole detectors whose activations and scores are not degenerate, and how to compare them."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn

# The pretrained weights of each backbone, on Hugging Face.
HUB = {
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenet_v3_large": "timm/mobilenetv3_large_100.ra_in1k",
    "inception_v3": "timm/inception_v3.tv_in1k",
}
# timm's MobileNetV3 has torchvision's layers under other names. This is their order.
LAYER_ORDER = "conv_stem conv_pw bn1 conv_dw bn2 conv_reduce conv_expand conv_pwl bn3 conv".split()
# The spread of the results of the layers whose paths match. Any other's is 1.
SPREADS = {
    r"bbox_pred|bbox_reg|regression_head\.module_list|offset|conv3|anchor_deltas|(rpn|fc)_reg": 0.3,
    r"cls_score|fc_cls": 2.0,
}

Detections = Mapping[str, torch.Tensor]


def calibrate(model: nn.Module, run: Callable[[], Any], keep: nn.Module | None = None) -> None:
    """Draws the weights of each layer outside `keep`, and scales them as `run` first reaches it."""
    kept = set(keep.modules() if keep else ())
    handles: dict[nn.Module, Any] = {}

    def scale(spread: float, layer: Any, args: Any, result: torch.Tensor) -> torch.Tensor:
        handles[layer].remove()
        own = getattr(layer, "bias", None)
        bias = 0 if own is None else own.view(-1, *[1] * (result.dim() - 2))
        factor = spread / (result - bias).square().mean().sqrt().clamp(min=1e-20)
        layer.weight.mul_(factor)
        return (result - bias) * factor + bias

    for path, layer in model.named_modules():
        weight = getattr(layer, "weight", None)
        if layer not in kept and weight is not None and weight.dim() > 1:
            spread = next((it for key, it in SPREADS.items() if re.search(key, path)), 1.0)
            # Uncentred filters lose the image, and wholly centred ones magnify every rounding.
            with torch.no_grad():
                weight.normal_().sub_(weight.mean([*range(1, weight.dim())], keepdim=True) * 0.6)
            handles[layer] = layer.register_forward_hook(functools.partial(scale, spread))
    with torch.no_grad():
        run()
    for handle in handles.values():
        handle.remove()


def load_pretrained(body: nn.Module, name: str) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download(HUB[name], "model.safetensors"))
    own = [key for key in body.state_dict() if "num_batches" not in key]
    if name == "mobilenet_v3_large":

        def place(key: str) -> tuple[Any, ...]:
            *path, layer, kind = key.split(".")
            kinds = ["weight", "bias", "running_mean", "running_var"]
            order = LAYER_ORDER
            if path[:2] == ["blocks", "0"]:
                order = ["conv_dw", "bn1", "conv_pw", "bn2"]
            elif path[:2] == ["blocks", "6"]:
                order = ["conv", "bn1"]
            return path[:3], order.index(layer), kinds.index(kind)

        keys = [it for it in weights if not re.search("num_batches|conv_head|classifier", it)]
        weights = dict(zip(own, (weights[key] for key in sorted(keys, key=place)), strict=True))
    body.load_state_dict({key: weights[key] for key in own if key in weights}, strict=False)


def freeze_norms(model: nn.Module) -> None:
    """As torchvision does to a backbone that has weights."""
    for name, child in model.named_children():
        if isinstance(child, nn.BatchNorm2d):
            frozen = torchvision.ops.FrozenBatchNorm2d(child.num_features, child.eps)
            frozen.load_state_dict(child.state_dict())
            setattr(model, name, frozen)
        freeze_norms(child)


def picture(height: int, width: int, photograph: bool = False) -> torch.Tensor:
    if photograph:
        from skimage import data

        layers = [torch.from_numpy(data.coffee()).permute(2, 0, 1) / 255]
    else:
        generator = torch.Generator().manual_seed(height * width)
        layers = [torch.rand(3, side, side, generator=generator) for side in (3, 9, 27, 81)]
    resize = functools.partial(nn.functional.interpolate, size=(height, width), mode="bilinear")
    return torch.cat([resize(layer[None]) for layer in layers]).mean(0).contiguous()


def detector(name: str, pretrained: bool = False, **options: Any) -> nn.Module:
    """One of torchvision's. With `pretrained`, a ResNet-50 or MobileNetV3 gets ImageNet weights."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, **options)
    body = getattr(model.backbone, "body", None)
    source = next((it for it in HUB if it in name), None) if pretrained and body else None
    if source:
        load_pretrained(body, source)
    if body and "v2" not in name:
        freeze_norms(body)
    calibrate(
        model.eval(), lambda: model([picture(400, 600, pretrained)]), body if source else None
    )
    return model


def export(model: nn.Module, path: Path, photograph: bool = False) -> Path:
    """As one ONNX file, for images of any size."""
    image = picture(400, 600, photograph)
    with torch.no_grad():
        names = list(model([image])[0])
        axes = {"image": {1: "height", 2: "width"}, **{name: {0: "found"} for name in names}}
        torch.onnx.export(
            model,
            ([image],),
            path,
            input_names=["image"],
            output_names=names,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return path


def detect(session: Any, image: torch.Tensor) -> Detections:
    """With one of ONNX Runtime's sessions."""
    results = session.run(None, {"image": image.numpy()})
    ports = session.get_outputs()
    return {port.name: torch.from_numpy(it) for port, it in zip(ports, results, strict=True)}


def unmatched(got: Detections, wanted: Detections, tolerance: float) -> int:
    """How many detections of either have none like them in the other. Near ties may swap."""
    if not len(got["boxes"]) or not len(wanted["boxes"]):
        return len(got["boxes"]) + len(wanted["boxes"])
    alike = got["labels"][:, None] == wanted["labels"]
    alike &= (got["scores"][:, None] - wanted["scores"]).abs() <= tolerance
    reach = tolerance * wanted["boxes"].max()
    alike &= (got["boxes"][:, None] - wanted["boxes"]).abs().amax(2) <= reach
    for i, j in alike.nonzero().tolist() if "masks" in got else ():
        # A box's edge may cross a pixel, which moves its whole mask.
        difference = (got["masks"][i] - wanted["masks"][j]).abs().sum()
        alike[i, j] = difference <= 100 * tolerance * wanted["masks"][j].sum()
    return int(max((~alike.any(0)).sum(), (~alike.any(1)).sum()))
