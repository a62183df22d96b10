"""The networks that networks.py times, with random weights. Needs torchvision."""

import copy
import itertools
import math

import torch
import torchvision
from torch import nn
from torch.nn import functional


class Unit(nn.Sequential):
    def __init__(self, ci: int, co: int, kernel: int = 1, stride: int = 1) -> None:
        conv = nn.Conv2d(ci, co, kernel, stride, (kernel - 1) // 2, bias=False)
        super().__init__(conv, nn.BatchNorm2d(co), nn.SiLU(inplace=True))


class CrossStage(nn.Module):
    """YOLOv5's C3: half of the channels go through bottlenecks, and half around them."""

    def __init__(self, ci: int, co: int, depth: int, has_shortcuts: bool = True) -> None:
        super().__init__()
        half, self.has_shortcuts = co // 2, has_shortcuts
        self.into, self.around, self.out = Unit(ci, half), Unit(ci, half), Unit(co, co)
        self.blocks = nn.ModuleList(nn.Sequential(Unit(half, half), Unit(half, half, 3)) for _ in range(depth))

    def forward(self, x):
        y = self.into(x)
        for block in self.blocks:
            y = y + block(y) if self.has_shortcuts else block(y)
        return self.out(torch.cat((y, self.around(x)), 1))


class Yolo(nn.Module):
    """The shape of YOLOv5l, with boxes decoded as its export does."""

    def __init__(self, side: int) -> None:
        super().__init__()
        stem = (Unit(3, 64, 6, 2), Unit(64, 128, 3, 2), CrossStage(128, 128, 3))
        self.fine = nn.Sequential(*stem, Unit(128, 256, 3, 2), CrossStage(256, 256, 6))
        self.middle = nn.Sequential(Unit(256, 512, 3, 2), CrossStage(512, 512, 9))
        self.coarse = nn.Sequential(Unit(512, 1024, 3, 2), CrossStage(1024, 1024, 3), Unit(1024, 512))
        self.pooled = nn.Sequential(Unit(2048, 1024), Unit(1024, 512))
        self.up = nn.ModuleList([nn.Sequential(CrossStage(1024, 512, 3, False), Unit(512, 256))])
        self.up.append(CrossStage(512, 256, 3, False))
        self.down = nn.ModuleList(Unit(c, c, 3, 2) for c in (256, 512))
        self.merge = nn.ModuleList(CrossStage(c, c, 3, False) for c in (512, 1024))
        self.heads = nn.ModuleList(nn.Conv2d(c, 3 * 85, 1) for c in (256, 512, 1024))
        for level in range(3):
            cells = torch.arange(side // (8 << level)) - 0.5
            grid = torch.stack(torch.meshgrid(cells, cells, indexing="xy"), -1)
            self.register_buffer(f"grid{level}", grid.expand(1, 3, -1, -1, -1).clone())
        self.register_buffer("anchors", 10 + 50 * torch.rand(3, 1, 3, 1, 1, 2))

    def _boxes(self, level: int, x):
        y = self.heads[level](x)
        y = y.view(y.shape[0], 3, 85, *y.shape[2:]).permute(0, 1, 3, 4, 2).contiguous().sigmoid()
        centre, size, scores = y.split((2, 2, 81), 4)
        centre = (centre * 2 + getattr(self, f"grid{level}")) * (8 << level)
        return torch.cat((centre, (size * 2) ** 2 * self.anchors[level], scores), 4).view(y.shape[0], -1, 85)

    def forward(self, x):
        fine = self.fine(x)
        middle = self.middle(fine)
        pyramid = [self.coarse(middle)]
        for _ in range(3):
            pyramid.append(functional.max_pool2d(pyramid[-1], 5, 1, 2))
        rising = [self.pooled(torch.cat(pyramid, 1))]
        for stage, skip in zip(self.up, (middle, fine), strict=True):
            rising.append(stage(torch.cat((functional.interpolate(rising[-1], scale_factor=2.0), skip), 1)))
        levels = [rising.pop()]
        for down, merge in zip(self.down, self.merge, strict=True):
            levels.append(merge(torch.cat((down(levels[-1]), rising.pop()), 1)))
        return torch.cat([self._boxes(level, each) for level, each in enumerate(levels)], 1)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)

    def forward(self, x, queries, keys, values):
        heads = (each.unflatten(2, (8, -1)).transpose(1, 2) for each in (self.q(queries), self.k(keys), self.v(values)))
        return self.norm(x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 2048), nn.ReLU(inplace=True), nn.Linear(2048, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x + self.layers(x))


class Detr(nn.Module):
    """DETR-R50: six encoder and six decoder layers of width 256, and 100 queries."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.backbone = nn.Sequential(*list(torchvision.models.resnet50().children())[:-2], nn.Conv2d(2048, 256, 1))
        self.encoder = nn.ModuleList(nn.ModuleList((Attention(256), FeedForward(256))) for _ in range(6))
        self.decoder = nn.ModuleList(
            nn.ModuleList((Attention(256), Attention(256), FeedForward(256))) for _ in range(6)
        )
        self.positions = nn.Parameter(torch.randn(math.ceil(height / 32) * math.ceil(width / 32), 256))
        self.queries, self.norm, self.classes = (
            nn.Parameter(torch.randn(100, 256)),
            nn.LayerNorm(256),
            nn.Linear(256, 92),
        )
        self.boxes = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4))

    def forward(self, images):
        memory = self.backbone(images).flatten(2).transpose(1, 2)
        for attention, feed_forward in self.encoder:
            placed = memory + self.positions
            memory = feed_forward(attention(memory, placed, placed, memory))
        keys, x = memory + self.positions, memory.new_zeros(len(images), 100, 256)
        for own, across, feed_forward in self.decoder:
            placed = x + self.queries
            x = own(x, placed, placed, x)
            x = feed_forward(across(x, x + self.queries, keys, memory))
        x = self.norm(x)
        return self.classes(x), self.boxes(x).sigmoid()


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)

    def forward(self, x):
        return self.model(x)["out"]


SIDES = {
    "resnet50": (224, 224),
    "efficientnet_v2_s": (224, 224),
    "deeplabv3_mobilenet": (512, 512),
    "yolov5l": (512, 512),
    "detr_r50": (800, 750),
}


def build(name: str, sides: tuple[int, int], device: str) -> nn.Module:
    """With batch norm fitted to random images, so that activations have ordinary sizes in every layer."""
    torch.manual_seed(0)
    own = {"deeplabv3_mobilenet": Segmenter, "yolov5l": lambda: Yolo(sides[0]), "detr_r50": lambda: Detr(*sides)}
    model = (own[name]() if name in own else torchvision.models.get_model(name)).to(device).eval()
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.train().momentum = 1.0
        nn.init.uniform_(norm.weight, 0.2, 0.6)
        nn.init.normal_(norm.bias, 0.2, 0.2)
    with torch.no_grad():
        model(torch.randn(4, 3, *sides, device=device))
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.running_var += 0.01  # after global pooling, four random images barely differ
    return model.eval()


def with_norms_folded(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for (name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    assert not any(isinstance(each, nn.BatchNorm2d) for each in model.modules())
    return model


def wired_by_hand(resnet: nn.Module):
    """A folded ResNet-50 as cuDNN's fused calls. A shortcut's bias moves to the call that adds it."""
    blocks = [*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4]
    biases = [each.conv3.bias + (each.downsample[0].bias if each.downsample else 0) for each in blocks]

    def window(conv):
        return conv.stride, conv.padding, conv.dilation, conv.groups

    def with_relu(conv, x):
        return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *window(conv))

    def forward(x):
        x = resnet.maxpool(with_relu(resnet.conv1, x))
        for block, bias in zip(blocks, biases, strict=True):
            y = with_relu(block.conv2, with_relu(block.conv1, x))
            if block.downsample:
                x = functional.conv2d(x, block.downsample[0].weight, None, *window(block.downsample[0]))
            x = torch.cudnn_convolution_add_relu(y, block.conv3.weight, x, 1.0, bias, *window(block.conv3))
        return resnet.fc(resnet.avgpool(x).flatten(1))

    return forward
