import time

import framework_models as models
import nncf
import pytest
import torch
from detectors import picture
from torch import nn
from torch_harness import assert_close, conv, error, nothing_compiles

from detfuse.torch import explain, optimize

pytestmark = pytest.mark.filterwarnings("error:detfuse")
IMAGE = torch.randn(2, 32, 12, 12, generator=torch.Generator().manual_seed(1))


class Network(nn.Module):
    """Its head runs twice, with other quantisers each time."""

    def __init__(self, traceable=True):
        super().__init__()
        self.body = nn.Sequential(
            conv(32, 32), nn.BatchNorm2d(32), nn.ReLU(), conv(32, 32), nn.SiLU()
        )
        self.head, self.traceable = (
            nn.Sequential(conv(32, 32), nn.ReLU(), conv(32, 32, 1)),
            traceable,
        )
        self.eval()

    def forward(self, x):
        if not self.traceable:
            time.time()
        y = self.body(x) + x
        return self.head(y), self.head(y[:, :, ::2] * 5)


def assert_alike(got, wanted):
    """A sum that rounds the other way moves a few values by a step."""
    for a, b in zip(got, wanted, strict=True):
        assert error(a, b) < 2e-2 and (a - b).abs().median() < 1e-5 * b.abs().max()


def integer_convs(model):
    return sum(
        it.count("integer_conv") for plans in explain(model).compiled.values() for it in plans
    )


@pytest.mark.parametrize("simulate", [None, "sm_80"])
@pytest.mark.parametrize("preset", list(nncf.QuantizationPreset))
def test_each_conv_of_a_calibrated_model_is_an_integer_conv(preset, simulate):
    model = models.quantised(Network(), [IMAGE], preset=preset)
    fast = optimize(model, simulate=simulate)
    fast(IMAGE)
    with nothing_compiles():
        for x in (IMAGE, torch.randn(1, 32, 9, 14)):
            assert_alike(fast(x), model(x))
    assert not explain(fast).left and integer_convs(fast) == 6


def test_modules_are_compiled_under_a_model_that_is_not():
    fast = optimize(model := models.quantised(Network(traceable=False), [IMAGE]))
    fast(IMAGE)
    with nothing_compiles():
        assert_alike(fast(IMAGE), model(IMAGE))
    assert list(explain(fast).compiled) == ["body", "head"] and explain(fast).share == 1
    assert integer_convs(fast) == 6


def test_an_input_that_has_left_its_quantisers_levels_is_not_rounded():
    fast = optimize(model := models.quantised(Network(traceable=False), [IMAGE]))
    fast(IMAGE)
    getattr(model, "__nncf_hooks").post_hooks["x__0"]["0"].disable_quantization()
    assert_alike(fast(IMAGE), model(IMAGE))


def test_an_optimized_child_keeps_its_quantisers():
    model = models.quantised(Network(), [IMAGE])
    wanted, plain = model(IMAGE), model.body(IMAGE)
    model.body = optimize(model.body)
    for _ in range(2):
        assert_alike(model(IMAGE), wanted)
        assert_close(model.body(IMAGE), plain)


def test_training_and_switching_off_a_quantiser_take_effect():
    fast = optimize(model := models.quantised(Network(), [IMAGE]))
    before = fast(IMAGE)
    with torch.enable_grad():
        sum(it.square().mean() for it in model.train()(IMAGE)).backward()
    torch.optim.Adam([it for it in model.parameters() if it.requires_grad], 0.01).step()
    model.eval()
    assert error(fast(IMAGE), before) > 0.05 and integer_convs(fast) == 6
    assert_alike(fast(IMAGE), model(IMAGE))
    for quantiser in (it for it in model.modules() if hasattr(it, "disable_quantization")):
        quantiser.disable_quantization()
    assert_close(fast(IMAGE), model(IMAGE))
    assert integer_convs(fast) == 0


def test_nan_comes_out_as_it_does_in_nncf():
    fast, x = optimize(model := models.quantised(Network(), [IMAGE])), IMAGE.clone()
    fast(x)
    x[0, 0, 0, 0] = torch.nan
    assert model(x)[0].isnan().any() and torch.equal(fast(x)[0].isnan(), model(x)[0].isnan())


def test_mask_rcnn_is_compiled_with_and_without_detections():
    small = {"min_size": 128, "max_size": 160, "rpn_post_nms_top_n_test": 30}
    model = models.nncf_mask_rcnn((128, 160), False, box_detections_per_img=5, **small)
    fast, image = optimize(model), picture(128, 160)[None]
    noisy = (model(image * (1 + 1e-6 * torch.randn_like(image))) for _ in range(3))
    got, wanted, *others = (it[0]["scores"] for it in (fast(image), model(image), *noisy))
    assert_close(got, wanted, 3 * max(error(it, wanted) for it in others))
    assert explain(fast).share == 1
    model.roi_heads.score_thresh = 1.0
    assert_close(fast(image), model(image))


def test_an_effect_happens_once_in_each_call():
    class Counting(Network):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    fast = optimize(model := models.quantised(Counting(), [IMAGE]))
    model.calls = 0
    fast(IMAGE), fast(IMAGE)
    assert model.calls == 2
