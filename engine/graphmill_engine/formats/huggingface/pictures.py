"""The nodes that prepare a picture as `preprocessor_config.json` says."""

import re
from typing import Any

import numpy as np

from graphmill_engine.core.node import STRING
from graphmill_engine.formats.huggingface.assembly import Assembly
from graphmill_engine.formats.huggingface.settings import Settings
from graphmill_engine.graph.variables import Variable
from graphmill_engine.ops.attributes import BOOLEAN, NUMBER, OBJECT, POSITIVE, REQUIRED, TEXT, either, integer, list_of
from graphmill_engine.ops.pictures import FILTERS
from graphmill_engine.support.errors import ModelError, UnsupportedError, listing

_FILE = "preprocessor_config.json"
_BICUBIC = {"resample": 3}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_CROPS = {"do_center_crop": True, "crop_size": 224}
_COMMON = {
    "do_resize": True,
    "resample": 2,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {"size": 256, **_BICUBIC, **_CROPS},
    "Bit": {"size": 224, **_BICUBIC, **_CROPS, **_CLIP},
    "CLIP": {"size": 224, **_BICUBIC, **_CROPS, **_CLIP},
    "ConvNext": {"size": 384, "crop_pct": 0.875},
    "DeiT": {"size": 256, **_BICUBIC, **_CROPS},
    "Detr": {"size": 800, "max_size": 1333, **_IMAGENET},
    "Levit": {"size": 224, **_BICUBIC, **_CROPS, **_IMAGENET},
    "MobileNetV1": {"size": 256, **_CROPS},
    "MobileNetV2": {"size": 256, **_CROPS},
    "MobileViT": {"size": 224, **_CROPS, "crop_size": 256, "do_normalize": False, "do_flip_channel_order": True},
    "Segformer": {"size": 512, **_IMAGENET},
    "Siglip": {"size": 224, **_BICUBIC},
    "ViT": {"size": 224},
}
"""The settings that each of the transformers library's processors has besides the common ones, with their defaults."""
_SQUARE = ("Beit", "DeiT", "Segformer", "Siglip", "ViT")
"""The processors for which one number is the size of both sides. For the others it is that of the shorter."""
_TYPE_SETTINGS = ("image_processor_type", "feature_extractor_type")
_WITHOUT_EFFECT = {
    *_TYPE_SETTINGS,
    *("processor_class", "do_convert_rgb", "crop_size"),
    *("do_reduce_labels", "reduce_labels", "format", "do_convert_annotations"),  # These are about training labels.
    *("data_format", "default_to_square"),  # Newer releases write them, and they follow from the processor.
}
_WARPS_FROM = 384
"""From this size on, ConvNext's processor stretches the whole picture and crops nothing."""


def prepare_picture(assembly: Assembly) -> Variable:
    """From the input `image`, by way of `pixels` from 0 to 255, to `pixel_values`."""
    processor, settings = _read_settings(assembly.files.settings(_FILE))
    x = assembly.node("pixels", "DecodePicture", assembly.input("image", STRING), **_framing(processor, settings))
    if settings.get("do_rescale", BOOLEAN):
        factor = assembly.constant("rescale_factor", settings.get("rescale_factor", NUMBER))
        x = assembly.node("rescaled", "ElementTimes", x, factor)
    if settings.get("do_normalize", BOOLEAN):
        mean, deviation = (_per_channel(assembly, settings, name) for name in ("image_mean", "image_std"))
        x = assembly.node("standardized", "ElementDivide", assembly.node("centred", "Minus", x, mean), deviation)
    if settings.get("do_flip_channel_order", BOOLEAN):
        x = assembly.node("flipped", "Slice", x, axis=0, beginIndex=0, endIndex=3, sliceStrides=-1)
    return assembly.named("pixel_values", x)


def _read_settings(given: Settings) -> tuple[str, Settings]:
    """The processor, and the file's settings with that one's defaults."""
    stated = given.get(_TYPE_SETTINGS[0], TEXT) or given.get(_TYPE_SETTINGS[1], TEXT)
    if stated is None:  # The oldest files name no processor.
        stated = "ViT" if given.values.keys() <= {*_COMMON, "size"} else given.get(_TYPE_SETTINGS[0], TEXT, REQUIRED)
    processor = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast)?$", "", stated)
    if processor not in _PROCESSORS:
        raise UnsupportedError(
            f"The file {_FILE!r} names the processor {stated[:80]!r}, which is not supported. "
            f"Those that are: {listing(_PROCESSORS, len(_PROCESSORS))}."
        )
    defaults = _COMMON | _PROCESSORS[processor]
    # Detr pads pictures of different sizes, which are refused here.
    given.refuse_others({*defaults, *_WITHOUT_EFFECT, *(["do_pad"] if processor == "Detr" else [])})
    return processor, Settings(_FILE, defaults | {name: x for name, x in given.values.items() if x is not None})


def _framing(processor: str, settings: Settings) -> dict[str, Any]:
    """The attributes of `DecodePicture`."""
    framing: dict[str, Any] = {"filter": FILTERS[settings.get("resample", integer(0, len(FILTERS) - 1))]}
    if settings.get("do_center_crop", BOOLEAN):
        framing["crop"] = _size(settings, "crop_size", square=True).get("size")
        if framing["crop"] is None:
            raise ModelError(f"The file {_FILE!r}: Expected a height and a width for the setting 'crop_size'.")
    if not settings.get("do_resize", BOOLEAN):
        return framing
    size = _size(settings, "size", square=processor in _SQUARE)
    edge = size.get("shortestEdge")
    if edge and processor == "ConvNext":
        if not 0 < (share := settings.get("crop_pct", NUMBER)) <= 1:
            raise ModelError(f"The file {_FILE!r}: Expected a 'crop_pct' above 0 and at most 1, but got {share}.")
        cropped = {"shortestEdge": int(min(edge / share, 2**31)), "crop": (edge, edge)}
        size = cropped if edge < _WARPS_FROM else {"size": (edge, edge)}
    elif edge and processor == "Levit":
        size = {"shortestEdge": int(256 / 224 * edge)}
    elif edge and processor == "Detr" and not isinstance(settings.values["size"], dict):
        size["longestEdge"] = settings.get("max_size", POSITIVE)
    return framing | size


def _size(settings: Settings, name: str, *, square: bool) -> dict[str, Any]:
    match settings.get(name, either(OBJECT, list_of(POSITIVE))):
        case (edge,):
            return {"size": (edge, edge)} if square else {"shortestEdge": edge}
        case (height, width):
            return {"size": (height, width)}
        case dict(given):
            sides = Settings(_FILE, given)
            stated = {side for side, value in given.items() if value is not None}
            if stated == {"height", "width"}:
                return {"size": (sides.get("height", POSITIVE), sides.get("width", POSITIVE))}
            if stated - {"longest_edge"} == {"shortest_edge"}:
                edges = sides.get("shortest_edge", POSITIVE), sides.get("longest_edge", POSITIVE)
                return {"shortestEdge": edges[0], "longestEdge": edges[1]}
    raise UnsupportedError(
        f"The file {_FILE!r}: Expected a 'height' and a 'width', or a 'shortest_edge', for the setting {name!r}, "
        f"but got {settings.values[name]!r:.80}."
    )


def _per_channel(assembly: Assembly, settings: Settings, name: str) -> Variable:
    if len(values := settings.get(name, list_of(NUMBER))) not in (1, 3):
        raise ModelError(f"The file {_FILE!r}: Expected 1 or 3 numbers for {name!r}, but got {len(values)}.")
    return assembly.constant(name, np.reshape(values, (-1, 1, 1)))
