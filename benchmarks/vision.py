"""MobileNetV2, MobileNetV3-Small and ResNet-50 in plain torch, with seeded random weights."""

import warnings
from collections.abc import Callable

import torch
from torch import nn
from torch.ao import quantization

Activation = Callable[[], nn.Module] | None


class ConvNorm(nn.Sequential):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        activation: Activation = nn.ReLU,
    ) -> None:
        super().__init__(
            nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
            nn.BatchNorm2d(outputs, momentum=None),
            *([activation()] if activation else []),
        )
        nn.init.uniform_(self[1].bias, 0, 2 if activation else 0.1)


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module, *, relu: bool = False) -> None:
        super().__init__()
        self.body, self.shortcut, self.relu = body, shortcut, relu
        # As in a trained network, a block only adjusts its input. At full strength, random blocks
        # blow every rounding error up, and no two quantized implementations would agree.
        nn.init.constant_(body[-1][1].weight, 0.1)
        self.join = torch.ao.nn.quantized.FloatFunctional()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        join = self.join.add_relu if self.relu else self.join.add
        return join(self.body(x), self.shortcut(x))


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = max(8, (channels // 4 + 4) // 8 * 8)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeezed, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(squeezed, channels, 1),
            nn.Hardsigmoid(inplace=True),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.gate(x) * x


def inverted_residual(
    inputs: int,
    hidden: int,
    outputs: int,
    kernel: int,
    stride: int,
    activation: Activation,
    excite: bool = False,
) -> nn.Module:
    body = nn.Sequential(
        *([ConvNorm(inputs, hidden, activation=activation)] if hidden != inputs else []),
        ConvNorm(hidden, hidden, kernel, stride, hidden, activation),
        *([SqueezeExcite(hidden)] if excite else []),
        ConvNorm(hidden, outputs, activation=None),
    )
    return Residual(body, nn.Identity()) if stride == 1 and inputs == outputs else body


def _classifier(*layers: nn.Module) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d((1, 1)), nn.Flatten(), *layers]


def mobilenet_v2() -> nn.Sequential:
    layers, width = [ConvNorm(3, 32, 3, 2, activation=nn.ReLU6)], 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    for expansion, outputs, blocks, stride in [*stages, (6, 160, 3, 2), (6, 320, 1, 1)]:
        for block in range(blocks):
            step = stride if block == 0 else 1
            layers.append(inverted_residual(width, width * expansion, outputs, 3, step, nn.ReLU6))
            width = outputs
    layers.append(ConvNorm(width, 1280, activation=nn.ReLU6))
    return nn.Sequential(*layers, *_classifier(nn.Linear(1280, 1000)))


def mobilenet_v3() -> nn.Sequential:
    def hardswish() -> nn.Module:
        return nn.Hardswish(inplace=True)

    early = [(16, 16, 3, 2, True), (72, 24, 3, 2, False), (88, 24, 3, 1, False)]
    late = [(96, 40, 2), (240, 40, 1), (240, 40, 1), (120, 48, 1), (144, 48, 1)]
    late += [(288, 96, 2), (576, 96, 1), (576, 96, 1)]
    layers, width = [ConvNorm(3, 16, 3, 2, activation=hardswish)], 16
    for hidden, outputs, kernel, stride, excite in early:
        layers.append(inverted_residual(width, hidden, outputs, kernel, stride, nn.ReLU, excite))
        width = outputs
    for hidden, outputs, stride in late:
        layers.append(inverted_residual(width, hidden, outputs, 5, stride, hardswish, True))
        width = outputs
    layers.append(ConvNorm(width, 576, activation=hardswish))
    head = [nn.Linear(576, 1024), hardswish(), nn.Dropout(0.2), nn.Linear(1024, 1000)]
    return nn.Sequential(*layers, *_classifier(*head))


def resnet50() -> nn.Sequential:
    layers, width = [ConvNorm(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for hidden, blocks, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for block in range(blocks):
            step = stride if block == 0 else 1
            body = nn.Sequential(
                ConvNorm(width, hidden),
                ConvNorm(hidden, hidden, 3, step),
                ConvNorm(hidden, 4 * hidden, activation=None),
            )
            shortcut = nn.Identity() if block else ConvNorm(width, 4 * hidden, 1, step, 1, None)
            layers.append(Residual(body, shortcut, relu=True))
            width = 4 * hidden
    return nn.Sequential(*layers, *_classifier(nn.Linear(width, 1000)))


def _quantized(model: nn.Module, images: torch.Tensor) -> nn.Module:
    """Per-tensor weights, which are all that the blob can hold. ReLU6 becomes a fused ReLU."""
    for block in [module for module in model.modules() if isinstance(module, ConvNorm)]:
        if len(block) == 3:
            block[2] = nn.ReLU().eval()
        quantization.fuse_modules(block, [str(index) for index in range(len(block))], inplace=True)
    model = nn.Sequential(quantization.QuantStub(), model, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(images)
    return quantization.convert(model, inplace=True)


def build(
    network: Callable[[], nn.Module], *, quantized: bool = False, size: int = 224
) -> tuple[nn.Module, torch.Tensor]:
    """The network in eval mode with statistics that suit it, and a channels-last image."""
    torch.manual_seed(0)
    model, images = network(), torch.randn(4, 3, size, size)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model.train()(images)
        model.eval()
        if quantized:
            model = _quantized(model, images)
    image = images[:1].contiguous(memory_format=torch.channels_last)
    image.nnapi_nhwc = True
    return model, image
