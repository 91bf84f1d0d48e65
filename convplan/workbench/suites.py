"""The named suites of layers, taken from published networks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias


class SuiteLayer(NamedTuple):
    name: str
    geometry: str  # benchdnn notation without the batch, or a whole descriptor as Python spells it
    repeats: int = 1
    transposed: bool = False
    batch: int | None = None  # overrides the suite's batch


Layers: TypeAlias = Iterator[SuiteLayer]


def _layer(inputs: int, outputs: int, size: int, taps: int, stride: int = 1, groups: int = 1, axis: str = "h") -> str:
    return f"g{groups}ic{inputs}oc{outputs}i{axis}{size}k{axis}{taps}s{axis}{stride}p{axis}{taps // 2}"


def _bottlenecks(depths: tuple[int, ...], width: int, groups: int) -> Layers:
    yield SuiteLayer("stem", _layer(3, 64, 224, 7, 2))
    inputs, size = 64, 56
    for stage, blocks in enumerate(depths, 2):
        inner = width << (stage - 2)
        outputs = 256 << (stage - 2)
        stride = 1 if stage == 2 else 2
        yield SuiteLayer(f"stage{stage} shortcut", _layer(inputs, outputs, size, 1, stride))
        yield SuiteLayer(f"stage{stage} first 1x1", _layer(inputs, inner, size, 1))
        unstrided = blocks
        if stride > 1:
            unstrided -= 1
            yield SuiteLayer(f"stage{stage} 3x3/2", _layer(inner, inner, size, 3, stride, groups))
        inputs, size = outputs, size // stride
        yield SuiteLayer(f"stage{stage} 3x3", _layer(inner, inner, size, 3, 1, groups), unstrided)
        yield SuiteLayer(f"stage{stage} expand", _layer(inner, outputs, size, 1), blocks)
        yield SuiteLayer(f"stage{stage} reduce", _layer(outputs, inner, size, 1), blocks - 1)


def _vgg19() -> Layers:
    inputs = 3
    for stage, (outputs, layers) in enumerate([(64, 2), (128, 2), (256, 4), (512, 4), (512, 4)], 1):
        size = 448 >> stage
        repeats = layers
        if inputs != outputs:
            repeats -= 1
            yield SuiteLayer(f"stage{stage} first", _layer(inputs, outputs, size, 3))
        yield SuiteLayer(f"stage{stage}", _layer(outputs, outputs, size, 3), repeats)
        inputs = outputs


def _mobilenet() -> Layers:
    size = 112
    for channels, plain in [(32, 1), (64, 0), (128, 1), (256, 1), (512, 5), (1024, 1)]:
        if plain:
            yield SuiteLayer(f"{channels} at {size}", _layer(channels, channels, size, 3, 1, channels), plain)
        if 32 < channels < 1024:
            yield SuiteLayer(f"{channels} at {size}/2", _layer(channels, channels, size, 3, 2, channels))
            size //= 2


def _unet3d() -> Layers:
    inputs, size = 1, 64
    for level, outputs in enumerate((32, 64, 128, 256), 1):
        stride = 1 if level == 1 else 2
        yield SuiteLayer(f"level{level} in", _layer(inputs, outputs, size, 3, stride, axis="d"))
        inputs, size = outputs, size // stride
        yield SuiteLayer(f"level{level}", _layer(outputs, outputs, size, 3, axis="d"))


def _decoders() -> Layers:
    for i, outputs in enumerate((512, 256, 128, 3)):
        yield SuiteLayer(f"dcgan {i + 1}", f"ic{1024 >> i}oc{outputs}ih{4 << i}kh4sh2ph1", transposed=True)
    for i in (1, 3):
        yield SuiteLayer(f"unet {i + 1}", f"ic{1024 >> i}oc{512 >> i}ih{16 << i}kh2sh2", transposed=True)
    frames = 32
    for i, stride in enumerate((8, 8, 2, 2)):
        shape = f"ic{512 >> i}oc{256 >> i}iw{frames}kw{2 * stride}sw{stride}pw{stride // 2}"
        yield SuiteLayer(f"hifi-gan {i + 1}", shape, transposed=True)
        frames *= stride


def _wavenet() -> Layers:
    for dilation in (1, 8, 64, 512):
        yield SuiteLayer(f"dilation {dilation}", f"ic32oc64iw16000kw2dw{dilation - 1}")
    yield SuiteLayer("residual", "ic32oc32iw16000kw1", 4)
    yield SuiteLayer("skip", "ic32oc256iw16000kw1", 4)
    yield SuiteLayer("head", "ic256oc256iw16000kw1")


def _assorted() -> Layers:
    yield SuiteLayer("vit patches", "ic3oc768ih224kh16sh16")
    yield SuiteLayer("convnext stem", "ic3oc96ih224kh4sh4")
    yield SuiteLayer("convnext 7x7", _layer(192, 192, 28, 7, groups=192))
    yield SuiteLayer("replknet 31x31", _layer(128, 128, 56, 31, groups=128))
    yield SuiteLayer("resnext-50 32x4d", _layer(128, 128, 56, 3, groups=32))
    yield SuiteLayer("x3d depthwise", "g108ic108oc108id16kd3pd1ih28kh3ph1")
    yield SuiteLayer("inception 1x7", "ic160oc160ih17kh1iw17kw7pw3")
    yield SuiteLayer("inception 5x5", _layer(48, 64, 35, 5))
    yield SuiteLayer("deeplab dilated", "ic512oc512ih33kh3dh1ph2")
    yield SuiteLayer("diffusion u-net", _layer(320, 320, 64, 3))
    yield SuiteLayer("diffusion head", _layer(128, 3, 256, 3))
    yield SuiteLayer("whisper 1", _layer(80, 384, 3000, 3, axis="w"))
    yield SuiteLayer("whisper 2", _layer(384, 384, 3000, 3, 2, axis="w"))
    yield SuiteLayer("hifi-gan 7 taps", "ic128oc128iw2048kw7dw2pw9")
    yield SuiteLayer("conformer", _layer(512, 512, 500, 31, groups=512, axis="w"))


def _unseen() -> Layers:
    """Layers for judging the cost model: `convplan calibrate` never times these sizes."""
    layers = [
        SuiteLayer("resnet 3x3 at 56", _layer(64, 64, 56, 3)),
        SuiteLayer("resnet 3x3 at 14", _layer(256, 256, 14, 3)),
        SuiteLayer("resnet 3x3/2", _layer(128, 256, 28, 3, 2)),
        SuiteLayer("resnet expand", _layer(128, 512, 28, 1)),
        SuiteLayer("resnet reduce", _layer(2048, 512, 7, 1)),
        SuiteLayer("resnet shortcut", _layer(512, 1024, 14, 1, 2)),
        SuiteLayer("mobilenet expand", _layer(24, 144, 56, 1)),
        SuiteLayer("mobilenet depthwise", _layer(144, 144, 56, 3, groups=144)),
        SuiteLayer("efficientnet 5x5/2", _layer(240, 240, 28, 5, 2, groups=240)),
        SuiteLayer("regnet grouped", _layer(192, 192, 28, 3, groups=8)),
        SuiteLayer("inception 5x5", _layer(48, 64, 35, 5)),
        SuiteLayer("u-net upsampling", "ic256oc128ih28kh2sh2", transposed=True),
        SuiteLayer("whisper stem", _layer(80, 384, 1000, 3, axis="w")),
        SuiteLayer("wav2vec 3/2", "ic512oc512iw199kw3sw2"),
        SuiteLayer("hifi-gan 7 taps", "ic64oc64iw2048kw7dw2pw9"),
        SuiteLayer("hifi-gan upsampling", "ic256oc128iw64kw16sw8pw4", transposed=True),
        SuiteLayer("conformer depthwise", _layer(256, 256, 500, 31, groups=256, axis="w")),
        SuiteLayer("3-d u-net", _layer(32, 32, 18, 3, axis="d")),
        SuiteLayer("3-d u-net down", _layer(64, 128, 14, 3, 2, axis="d")),
        SuiteLayer("x3d depthwise", "g108ic108oc108id8kd3pd1ih14kh3ph1"),
    ]
    for batch in (1, 16):
        yield from (entry._replace(name=f"{entry.name}, {batch}", batch=batch) for entry in layers)


def _companions() -> Layers:
    yield SuiteLayer("resnet max pool", "Pool((4, 64, 112, 112), 3, stride=2, padding=1)")
    yield SuiteLayer("densenet average pool", "Pool((4, 128, 56, 56), 2, kind='average')")
    yield SuiteLayer("efficientnet global pool", "Pool((4, 144, 56, 56), 56, kind='average')")
    yield SuiteLayer("resnet batch norm", "Norm((4, 64, 112, 112), post_ops=['relu'])")
    yield SuiteLayer("resnet batch norm, add", "Norm((4, 256, 56, 56), post_ops=['add', 'relu'])")
    yield SuiteLayer("resnet frozen batch norm", "Norm((4, 256, 56, 56), statistics='running', post_ops=['relu'])")
    yield SuiteLayer("diffusion group norm", "Norm((4, 640, 32, 32), kind='group', groups=32, post_ops=['silu'])")
    yield SuiteLayer(
        "u-net instance norm", "Norm((4, 32, 24, 32, 32), kind='instance', post_ops=[('leaky_relu', 0.01)])"
    )
    yield SuiteLayer("convnext layer norm", "Norm((4, 192, 56, 56), kind='layer')")
    yield SuiteLayer("transformer rms norm", "Norm((4, 1024, 512), kind='rms')")
    yield SuiteLayer("yolo nearest", "Resize((4, 256, 40, 40), 80)")
    yield SuiteLayer("deeplab bilinear", "Resize((4, 64, 33, 33), 129, kind='linear', align_corners=True)")
    yield SuiteLayer("resnet add", "Elementwise((4, 256, 56, 56), ['add', 'relu'])")
    yield SuiteLayer("efficientnet excite", "Elementwise((4, 144, 56, 56), ['mul'], residual_shape=(4, 144, 1, 1))")
    yield SuiteLayer("ade20k softmax", "Softmax((4, 150, 64, 64))")
    yield SuiteLayer("resnet classifier", "Conv((4, 2048), (1000, 2048))")


class Suite(NamedTuple):
    about: str
    batch: int
    entries: Callable[[], Layers]


SUITES = {
    "resnet50": Suite("ResNet-50 v1.5", 16, lambda: _bottlenecks((3, 4, 6, 3), 64, 1)),
    "vgg19": Suite("VGG-19", 2, _vgg19),
    "resnext101": Suite(
        "the grouped layers of ResNeXt-101 32x16d",
        4,
        lambda: (e for e in _bottlenecks((3, 4, 23, 3), 512, 32) if "3x3" in e.name),
    ),
    "mobilenet": Suite("the depthwise layers of MobileNet v1", 16, _mobilenet),
    "unet3d": Suite("a 3-D U-Net encoder", 1, _unet3d),
    "decoders": Suite("transposed layers of DCGAN, U-Net and HiFi-GAN", 4, _decoders),
    "wavenet": Suite("WaveNet on a second of audio", 2, _wavenet),
    "assorted": Suite("stems, heads and large or odd kernels from vision, diffusion and audio", 2, _assorted),
    "unseen": Suite("vision, audio and 3-D layers to judge a cost model by, also at batch 16", 1, _unseen),
    "companions": Suite("pooling, norms, resizing and the other layers beside a convolution", 4, _companions),
}
