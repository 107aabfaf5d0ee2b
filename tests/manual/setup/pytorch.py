import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator

torch.manual_seed(0)
backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1))
backbone.out_channels = 16
anchors = AnchorGenerator(((32,),), ((1.0,),))
model = FasterRCNN(backbone, 3, 96, 128, rpn_anchor_generator=anchors, rpn_post_nms_top_n_test=10)
images = [torch.rand(3, 96, 128)]
