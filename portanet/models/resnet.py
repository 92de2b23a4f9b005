"""ResNet. The weights have the names that timm and torchvision give them."""

from dataclasses import dataclass

import portanet as pn
from portanet import nn
from portanet.errors import ShapeError
from portanet.nn import functional as F


@dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    """The defaults are ResNet-18's. The settings from `image_size` on say how the weights expect a photo."""

    blocks: tuple[int, int, int, int] = (2, 2, 2, 2)
    """How many there are in each stage."""
    bottleneck: bool = False
    width: int = 64
    """The first stage's channels, which each later one doubles."""
    num_classes: int = 1000
    """With 0, the model gives its pooled features."""
    class_names: tuple[str, ...] = ()
    image_size: tuple[int, int] = (224, 224)
    crop_pct: float = 0.875
    """The share of a photo's shorter side that is kept."""
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


class BasicBlock(nn.Module):
    """Two 3×3 convolutions, added to the input."""

    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.conv1, self.bn1 = _convolution(inputs, width, 3, stride)
        self.conv2, self.bn2 = _convolution(width, width, 3)
        self.downsample = _shortcut(inputs, width, stride)

    def forward(self, x: pn.Tensor) -> pn.Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    """A 3×3 convolution between two 1×1 ones that narrow and widen the channels, added to the input."""

    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.conv1, self.bn1 = _convolution(inputs, width, 1)
        self.conv2, self.bn2 = _convolution(width, width, 3, stride)
        self.conv3, self.bn3 = _convolution(width, self.expansion * width, 1)
        self.downsample = _shortcut(inputs, self.expansion * width, stride)

    def forward(self, x: pn.Tensor) -> pn.Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(nn.Module):
    """Maps images that `normalize` has scaled, (n, 3, height, width), to logits, (n, num_classes)."""

    def __init__(self, config: ResNetConfig) -> None:
        self.config = config
        block = Bottleneck if config.bottleneck else BasicBlock
        self.conv1, self.bn1 = _convolution(3, config.width, 7, stride=2)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.num_features = config.width

        def stage(number: int) -> nn.Sequential:
            width, blocks = config.width * 2**number, []
            for at in range(config.blocks[number]):
                blocks.append(block(self.num_features, width, stride=2 if number and not at else 1))
                self.num_features = block.expansion * width
            return nn.Sequential(*blocks)

        self.layer1, self.layer2, self.layer3, self.layer4 = map(stage, range(4))
        self.fc: nn.Module = nn.Linear(self.num_features, config.num_classes) if config.num_classes else nn.Identity()

    def normalize(self, pixels: pn.Tensor) -> pn.Tensor:
        """Red, green and blue levels from 0 to 255, (..., 3, height, width), scaled as the weights expect."""
        if pixels.shape[-3:-2] != (3,):
            raise ShapeError(f"ResNet.normalize: got pixels of shape {pixels.shape}; pass (..., 3, height, width)")
        mean, std = (pn.asarray(each, device=pixels.device) for each in (self.config.mean, self.config.std))
        return (pixels / 255 - mean[:, None, None]) / std[:, None, None]

    def forward(self, images: pn.Tensor) -> pn.Tensor:
        x = self.maxpool(F.relu(self.bn1(self.conv1(images))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: pn.Tensor = self.fc(x.mean(axis=(2, 3)))
        return logits


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    """Brings a block's input to the shape of its output."""
    fits = inputs == outputs and stride == 1
    return nn.Identity() if fits else nn.Sequential(*_convolution(inputs, outputs, 1, stride))
