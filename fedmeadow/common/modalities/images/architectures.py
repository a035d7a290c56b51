"""The built-in networks for images. Each ends in the `nn.Linear` that becomes the head."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import nn

from fedmeadow.common.modalities.images.patchnet import PatchNet
from fedmeadow.common.modalities.images.spec import ImageSpec

# Up to this size, the stride of an ImageNet stem would throw away most of the picture.
SMALL_IMAGE = 64


def cnn(spec: ImageSpec, outputs: int) -> nn.Module:
    """Return the network of the FedAvg paper: two convolutions and a hidden layer."""
    side = ((spec.image_size - 4) // 2 - 4) // 2
    # Pooling before the ReLU gives the same values for a quarter of the work.
    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(spec.channels, 32, 5),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(32, 64, 5),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        hidden=nn.Linear(64 * side * side, 512),
        relu3=nn.ReLU(),
        fc=nn.Linear(512, outputs),
    )
    return nn.Sequential(layers)


def convnet(spec: ImageSpec, outputs: int) -> nn.Module:
    """Return three convolutions with BatchNorm, averaged over the image."""
    layers = OrderedDict[str, nn.Module]()
    for block, (narrow, wide) in enumerate([(spec.channels, 32), (32, 64), (64, 128)], start=1):
        layers[f"conv{block}"] = nn.Conv2d(narrow, wide, 3, padding=1)
        layers[f"pool{block}"] = nn.MaxPool2d(2)
        layers[f"norm{block}"] = nn.BatchNorm2d(wide)
        layers[f"relu{block}"] = nn.ReLU()
    layers["average"] = nn.AdaptiveAvgPool2d(1)
    layers["flatten"] = nn.Flatten()
    layers["fc"] = nn.Linear(128, outputs)
    return nn.Sequential(layers)


def vgg11(spec: ImageSpec, outputs: int) -> nn.Module:
    """Return VGG-11 with BatchNorm, averaged over the image."""
    from torchvision.models.vgg import cfgs, make_layers  # seconds to import

    features = make_layers(cfgs["A"], batch_norm=True)
    features[0] = nn.Conv2d(spec.channels, 64, 3, padding=1)
    pooled = {"average": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    layers = {"features": features, **pooled, "fc": nn.Linear(512, outputs)}
    return nn.Sequential(OrderedDict(layers))


def resnet(blocks: list[int], spec: ImageSpec, outputs: int, bottleneck: bool = False) -> nn.Module:
    """Return a ResNet with this many blocks a stage. On small images its stem keeps the size."""
    from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet  # seconds to import

    block = Bottleneck if bottleneck else BasicBlock
    model: nn.Module = ResNet(block, blocks, num_classes=outputs)
    if spec.image_size <= SMALL_IMAGE:
        model.conv1 = _stem(spec.channels, 64, kernel=3, stride=1)
        model.maxpool = nn.Identity()
    else:
        model.conv1 = _stem(spec.channels, 64, kernel=7, stride=2)
    return model


def resnet8(spec: ImageSpec, outputs: int) -> nn.Module:
    """Return a ResNet of three stages with one block each, as in the code of CReFF."""
    model = resnet([1, 1, 1, 1], spec, outputs)
    model.layer4 = nn.Identity()
    model.fc = nn.Linear(256, outputs)
    return model


def mobilenetv2(spec: ImageSpec, outputs: int) -> nn.Module:
    """Return MobileNetV2. On small images its first two strides are left out."""
    from torchvision.models import MobileNetV2

    model: nn.Module = MobileNetV2(num_classes=outputs)
    stride = 1 if spec.image_size <= SMALL_IMAGE else 2
    model.set_submodule("features.0.0", _stem(spec.channels, 32, kernel=3, stride=stride))
    first_reduction = model.get_submodule("features.2.conv.1.0")
    assert isinstance(first_reduction, nn.Conv2d)
    first_reduction.stride = (stride, stride)
    return model


def _stem(channels: int, width: int, kernel: int, stride: int) -> nn.Conv2d:
    stem = nn.Conv2d(channels, width, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
    return stem


ARCHITECTURES: dict[str, Callable[[ImageSpec, int], nn.Module]] = {
    "cnn": cnn,
    "convnet": convnet,
    "patchnet": PatchNet,
    "vgg11": vgg11,
    "resnet8": resnet8,
    "resnet10": partial(resnet, [1, 1, 1, 1]),
    "resnet18": partial(resnet, [2, 2, 2, 2]),
    "resnet34": partial(resnet, [3, 4, 6, 3]),
    "resnet50": partial(resnet, [3, 4, 6, 3], bottleneck=True),
    "mobilenetv2": mobilenetv2,
}
