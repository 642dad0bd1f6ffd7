"""Reads preprocessor_config.json, with the defaults of the class of transformers that it names."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct

from converters.errors import TaskError
from converters.tasks.companions import TENSORS_ALONE, Companions, ModelConfig
from engines.task_spec import ImageSpec

PROCESSOR_FILE = "preprocessor_config.json"

_Side: TypeAlias = Annotated[int, Meta(ge=1, le=4096)]
# A list, since msgspec crashes on a union of a constrained number and a tuple.
_Size: TypeAlias = _Side | Annotated[list[_Side], Meta(min_length=2, max_length=2)] | dict[str, _Side | None]
_PerChannel: TypeAlias = float | tuple[float, float, float]

_BILINEAR, _BICUBIC = 2, 3
_CONVNEXT_CROPS_BELOW = 384


@dataclass(frozen=True)
class _Defaults:
    size: _Size
    size_is_shortest_edge: bool
    """What a size of one number means."""
    resample: int
    does_crop: bool
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    converts_to_rgb: bool = False


_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_CLIP = _Defaults(224, True, _BICUBIC, True, _CLIP_MEAN, _CLIP_STD, converts_to_rgb=True)
_CLASSES = {
    "Beit": _Defaults(224, False, _BICUBIC, False),
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": _Defaults(384, True, _BICUBIC, False),
    "DeiT": _Defaults(256, False, _BICUBIC, True),
    "MobileNetV1": _Defaults(256, True, _BILINEAR, True),
    "MobileNetV2": _Defaults(256, True, _BILINEAR, True),
    "Siglip": _Defaults([224, 224], True, _BICUBIC, False, converts_to_rgb=True),
    "ViT": _Defaults(224, False, _BILINEAR, False),
}
_MODEL_TYPES = {
    "Beit": ("beit", "data2vec-vision"),
    "Bit": ("bit", "dinov2", "focalnet", "hiera"),
    "ConvNext": ("convnext", "convnextv2", "cvt", "regnet", "resnet"),
    "DeiT": ("deit",),
    "MobileNetV1": ("mobilenet_v1",),
    "MobileNetV2": ("mobilenet_v2",),
    "ViT": ("dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit", "vit_mae", "vit_msn"),
}


class _Config(Struct):
    image_processor_type: str = ""
    feature_extractor_type: str = ""
    do_resize: bool = True
    size: _Size | None = None
    resample: Annotated[int, Meta(ge=0, le=5)] | None = None
    do_center_crop: bool | None = None
    crop_size: _Size = 224
    crop_pct: Annotated[float, Meta(ge=0.1, le=1)] = 0.875
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: _PerChannel | None = None
    image_std: _PerChannel | None = None
    do_convert_rgb: bool | None = None
    do_pad: bool = False
    auto_map: dict[str, Any] = {}


def read_image_spec(files: Companions, model: ModelConfig) -> ImageSpec:
    config = files.read(PROCESSOR_FILE, _Config)
    name = _class_name(config, model)
    defaults = _CLASSES[name]
    if not config.do_resize or config.do_pad or config.auto_map:
        raise _not_implemented("does not resize, or pads, or has code of its own")
    resize = _size(config.size or defaults.size, is_shortest_edge=defaults.size_is_shortest_edge)
    crop = None if isinstance(resize, int) else resize
    if name == "ConvNext":
        if not isinstance(resize, int) or config.do_center_crop:
            raise _not_implemented("gives ConvNext's processor a second crop, or no shortest_edge")
        crop = (resize, resize)
        resize = int(resize / config.crop_pct) if resize < _CONVNEXT_CROPS_BELOW else crop
    elif defaults.does_crop if config.do_center_crop is None else config.do_center_crop:
        cropped = _size(config.crop_size, is_shortest_edge=False)
        crop = None if isinstance(cropped, int) else cropped
    if crop is None:
        raise _not_implemented("does not bring every picture to one size")
    mean, std = (0.0,) * 3, (1.0,) * 3
    if config.do_normalize:
        mean, std = _channels(config.image_mean, defaults.mean), _channels(config.image_std, defaults.std)
    if 0 in std:
        raise TaskError(f"{PROCESSOR_FILE} has an image_std of 0; mend it")
    factor = config.rescale_factor if config.do_rescale else 1
    converts = defaults.converts_to_rgb if config.do_convert_rgb is None else config.do_convert_rgb
    return ImageSpec(
        resize,
        crop,
        defaults.resample if config.resample is None else config.resample,
        scale=(factor / std[0], factor / std[1], factor / std[2]),
        offset=(-mean[0] / std[0], -mean[1] / std[1], -mean[2] / std[2]),
        whitens_transparent_colour=converts,
    )


def _class_name(config: _Config, model: ModelConfig) -> str:
    named = config.image_processor_type or config.feature_extractor_type
    name = named.removesuffix("Fast").removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    name = name or next((each for each, types in _MODEL_TYPES.items() if model.model_type in types), "")
    if name not in _CLASSES:
        raise _not_implemented(f"is for {named or repr(model.model_type)}, and not for {', '.join(_CLASSES)}")
    return name


def _size(given: _Size, *, is_shortest_edge: bool) -> tuple[int, int] | int:
    """Returns a height and a width, or the length of the shorter side."""
    if isinstance(given, int):
        return given if is_shortest_edge else (given, given)
    if isinstance(given, list):
        return given[0], given[1]
    sides = {name: side for name, side in given.items() if side is not None}
    if sides.keys() == {"shortest_edge"}:
        return sides["shortest_edge"]
    if sides.keys() == {"height", "width"}:
        return sides["height"], sides["width"]
    raise _not_implemented(f"has a size of {sides}")


def _channels(given: _PerChannel | None, default: tuple[float, float, float]) -> tuple[float, float, float]:
    if given is None:
        return default
    return given if isinstance(given, tuple) else (given, given, given)


def _not_implemented(what: str) -> TaskError:
    return TaskError(f"{PROCESSOR_FILE} {what}, which is not implemented; {TENSORS_ALONE}")
