"""Pillow, torchvision and timm: what the fast path knows of them, and what their pictures need to be copied."""

import copy
import functools
import importlib
import pickle
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from surefeed._base.errors import Unshippable
from surefeed._base.integrations import Integration, is_instance
from surefeed._objects import pickler
from surefeed._plans import floats, graph, pictures
from surefeed._plans.pictures import Move, Step

# Pillow: registered formats, pictures whose copy would lose frames, and what the fast path knows.

graph.list_functions("PIL.Image", "open", reads_file=True)
graph.list_functions("PIL.Image", "fromarray")
graph.list_functions("PIL.Image", "new merge blend", is_new="always")
graph.list_functions("PIL.ImageOps", "exif_transpose expand fit flip grayscale invert mirror pad")
graph.list_methods(
    "PIL.Image", "Image", "convert copy crop getchannel reduce resize rotate split transpose", is_new="always"
)
graph.list_methods("PIL.Image", "Image", "size width height mode", is_attribute=True)
# A picture is decoded when it is first used, so these two must keep their turn.
graph.list_methods("PIL.Image", "Image", "__enter__ __exit__ close load", reads_file=True)


class PillowSupport(Integration):
    whole_tables = tuple(f"PIL.Image:{name}" for name in ("OPEN", "SAVE", "SAVE_ALL", "DECODERS", "ENCODERS"))

    def reduce_for_cache(self, thing: Any) -> Any:
        if not is_instance(thing, "PIL.Image", "Image"):
            return None
        if getattr(thing, "format", None) != "MPO" and getattr(thing, "is_animated", False):
            raise TypeError("A cached picture would keep only one of its frames. Return a list of the frames.")
        if hasattr(thing, "tag_v2"):
            thing.getexif()  # a TIFF reads it from the file, which decoding closes
        pixels = pickle.PickleBuffer(thing.tobytes())
        palette = thing.palette and (thing.getpalette(thing.palette.mode), thing.palette.mode)
        arguments = type(thing), thing.mode, thing.size, pixels, palette
        return _picture, arguments, _attributes(thing), None, None, pickler.put_attributes

    def check_copy(self, thing: Any, names: Collection[str]) -> None:
        if not _READS_FRAMES.isdisjoint(names):
            _refuse_if_animated(thing)


_READS_FRAMES = frozenset(("seek", "n_frames", "Iterator", "all_frames"))


def _refuse_if_animated(thing: Any) -> None:
    pillow = sys.modules.get("PIL.ImageFile")
    if pillow and issubclass(type(thing), pillow.ImageFile):
        try:
            animated = getattr(thing, "is_animated", False)
        except (OSError, ValueError):  # it is closed
            return
        if animated:
            raise Unshippable(thing, "a picture with several frames, of which a copy keeps one; open it on first use")


# What a decoded picture no longer needs, or gets from its pixels.
_OF_THE_DECODER = frozenset("fp _fp im _im palette map png pyaccess readonly _exclusive_fp _decoder".split())


def _attributes(picture: Any) -> dict[str, Any]:
    """Return what the picture knows beside its pixels: its tags, its file's name, a JPEG's tables."""
    kept = {name: value for name, value in vars(picture).items() if name not in _OF_THE_DECODER}
    if hasattr(picture, "tag_v2"):
        kept |= {name: _tags_without_file(kept[name]) for name in ("tag_v2", "tag", "ifd") if name in kept}
        kept["_exif"] = _exif_without_file(picture.getexif())
    return kept


def _tags_without_file(tags: Any) -> Any:
    """Return a copy of a TIFF's tags. Since version 13.1, Pillow reads a long tag from the file on demand."""
    source = getattr(tags, "_tag_offset_fp", None)
    if source is None:
        return tags
    if not getattr(source[0], "closed", False):
        list(tags.values())
    kept = copy.copy(tags)
    kept._tag_offset_fp = None
    return kept


def _exif_without_file(exif: Any) -> Any:
    """Return a copy of a TIFF's EXIF data. If the file is closed, it has only the part that has been read."""
    if hasattr(exif, "fp") and not getattr(exif.fp, "closed", False):
        exif.tobytes()  # this reads each tag, and the directories of the camera and of GPS
    kept = copy.copy(exif)
    kept.fp, kept._info = None, _tags_without_file(exif._info)
    return kept


def _picture(kind: type, mode: str, size: tuple[int, int], pixels: Any, palette: tuple[list[int], str] | None) -> Any:
    picture = importlib.import_module("PIL.Image").new(mode, size, None)
    if 0 not in size:
        picture.frombytes(pixels)
    if palette:
        picture.putpalette(*palette)
    if kind is not type(picture):  # the class of its format, as a picture is whose file has been closed
        picture.__class__ = kind
        vars(picture).update(fp=None, _fp=None, png=None, map=None, _exclusive_fp=False)
    return picture


# torchvision: the transforms and the readers of pictures that the fast path knows.
#
# To add a transform, put its name in one of the tables below. It must have no effect but its result and its draws.

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
_V1_CODE = [f"{_V1}.{name}" for name in ("functional", "_functional_pil", "_functional_tensor")]
_V2_CODE = [f"{_V2}.functional{name}" for name in ("", "._geometry", "._color", "._misc", "._type_conversion")]
_V2_CODE.append("torchvision.tv_tensors._torch_function_helpers")  # it holds what `set_return_type` has said

_COLOURS = ("brightness", "contrast", "saturation", "hue")

# Each element of the result follows from the same element of the picture, and from its channel.
_BY_VALUE = frozenset(
    "ToTensor PILToTensor ToImage ToPILImage ToPureTensor ConvertImageDtype ToDtype Normalize".split()
)
# These run for real, sample by sample.
_FIXED = frozenset("Resize Grayscale RGB LinearTransformation FiveCrop TenCrop".split())
_RANDOM = frozenset(
    "RandomResizedCrop RandomRotation RandomAffine RandomPerspective RandomGrayscale ColorJitter GaussianBlur "
    "AutoAugment RandAugment TrivialAugmentWide AugMix ElasticTransform GaussianNoise JPEG RandomAdjustSharpness "
    "RandomApply RandomAutocontrast RandomChannelPermutation RandomChoice RandomEqualize RandomErasing RandomInvert "
    "RandomOrder RandomPhotometricDistort RandomPosterize RandomResize RandomShortestSize RandomSolarize RandomZoomOut "
    "ScaleJitter".split()
)


graph.list_functions(
    f"{_V1}.functional",
    "adjust_brightness adjust_contrast adjust_gamma adjust_hue adjust_saturation center_crop convert_image_dtype crop "
    "gaussian_blur hflip pad pil_to_tensor resize resized_crop rgb_to_grayscale rotate to_pil_image vflip",
)
graph.list_functions(f"{_V1}.functional", "normalize", is_new="always")
graph.list_functions("torchvision.datasets.folder", "default_loader pil_loader", reads_file=True, is_new="always")
graph.list_functions(
    "torchvision.io", "read_image decode_image decode_jpeg read_file", reads_file=True, is_new="always"
)
graph.list_functions("torchvision.utils", "_Image_fromarray")


def _pad(step: Any, padding: Any, height: int, width: int) -> Move | None:
    """`padding` has one number for all sides, one for each axis, or one for the left, top, right and bottom."""
    sides = [padding] if type(padding) is int else list(padding)
    fill = [step.fill] if type(step.fill) is int else step.fill
    if type(fill) not in (list, tuple) or not all(type(each) is int and 0 <= each < 256 for each in (*fill, *sides)):
        return None
    if len(sides) not in (1, 2, 4) or (step.padding_mode != "constant" and max(sides) >= min(height, width)):
        return None
    if getattr(step, "_fill", None) not in (None, {"others": step.fill}, {"others": list(fill)}):
        return None
    left, top, right, bottom = sides * (4 // len(sides))
    return pictures.pad(left, top, right, bottom, step.padding_mode, tuple(fill))


def _padded(step: Any, height: int, width: int, *, is_v2: bool) -> list[Move] | None:
    move = _pad(step, step.padding, height, width)
    return move and [move]


def _random_crop(step: Any, height: int, width: int, *, is_v2: bool) -> list[Move] | None:
    found, sides = [], step.padding
    if sides is not None:
        sides = [sides] if type(sides) is int else list(sides)
        sides = [sides[0], sides[2], sides[1], sides[3]] if is_v2 else sides * (4 // max(len(sides), 1))
        if not (move := _pad(step, sides, height, width)):
            return None
        found, height, width = [move], height + sides[1] + sides[3], width + sides[0] + sides[2]
    is_taller, is_wider = height > step.size[0], width > step.size[1]
    if height < step.size[0] or width < step.size[1]:
        return None
    if not is_taller and not is_wider:
        return found
    # Version 1 draws for both axes, and version 2 only for one that has a choice.
    return [
        *found,
        pictures.random_crop(*step.size, draws_top=is_taller or not is_v2, draws_left=is_wider or not is_v2),
    ]


def _center_crop(step: Any, height: int, width: int, *, is_v2: bool) -> list[Move] | None:
    rows, columns = step.size
    if rows > height or columns > width:
        return None
    return [pictures.crop(round((height - rows) / 2), round((width - columns) / 2), rows, columns)]


def _flip(axis: int) -> Callable[..., list[Move] | None]:
    return lambda step, *_, is_v2: [pictures.random_flip(axis, step.p)] if type(step.p) in (int, float) else None


# These have a version for a whole batch: by name, whether they draw, and that version.
_MOVING: dict[str, tuple[bool, Callable[..., list[Move] | None]]] = {
    "Pad": (False, _padded),
    "CenterCrop": (False, _center_crop),
    "RandomCrop": (True, _random_crop),
    "RandomHorizontalFlip": (True, _flip(3)),
    "RandomVerticalFlip": (True, _flip(2)),
}


def modules(names: Iterable[str]) -> list[Any]:
    return [
        sys.modules[name] for name in (*names, *_V1_CODE, "PIL.ImageOps", "PIL.ImageEnhance") if name in sys.modules
    ] + [sys.modules["PIL.Image"].Image]


def _has_one_value_a_channel(step: Any) -> bool:
    return all(torch.as_tensor(vars(step).get(name, 0)).ndim <= 1 for name in ("mean", "std"))


def _jittered(step: Any, photo: Any, *, is_v2: bool) -> Any:
    if not photo.can_recolour or (is_v2 and not hasattr(step, "make_params")):
        return step(photo.real())
    order, *factors = (
        step.make_params([]).values() if is_v2 else step.get_params(*(getattr(step, name) for name in _COLOURS))
    )
    for number in order.tolist():
        photo = photo if factors[number] is None else photo.recoloured(_COLOURS[number], factors[number])
    return photo


def _grey(photo: Any) -> Any:
    """Make a photo grey. With no saturation, each pixel has its own grey in all three channels."""
    grey = photo.recoloured("saturation", 0.0)
    grey.info = {}  # as torchvision makes a new picture of an array
    return grey


def _on_photo(step: Any) -> Callable[[Any], Any] | None:
    """Return what stands for a step that changes colours, or that often leaves the picture as it is."""
    name, is_v2 = type(step).__name__, type(step).__module__.startswith(f"{_V2}.")

    def sometimes_grey(photo: Any) -> Any:
        if not photo.can_recolour:
            return step(photo.real())
        return _grey(photo) if torch.rand(1) < step.p else photo

    def sometimes(picture: Any) -> Any:
        if torch.rand(1) >= step.p if is_v2 else step.p < torch.rand(1):
            return picture
        for inner in step.transforms:
            on_photo = _on_photo(inner) if floats.is_photo(picture) else None
            picture = on_photo(picture) if on_photo else inner(floats.real(picture))
        return picture

    if not type(step).__module__.startswith(_V1):
        return None
    if name == "ColorJitter":
        return functools.partial(_jittered, step, is_v2=is_v2)
    if name == "Grayscale" and step.num_output_channels == 3:
        return lambda photo: _grey(photo) if photo.can_recolour else step(photo.real())
    if name == "RandomApply" and type(vars(step).get("transforms")) is list and step.transforms:
        return sometimes
    return sometimes_grey if name == "RandomGrayscale" else None


def _writes(step: Any) -> bool:
    inner = vars(step).get("transforms", ())
    return bool(vars(step).get("inplace")) or any(_writes(each) for each in inner if hasattr(each, "__dict__"))


class TorchvisionSupport(Integration):
    def sequences(self) -> Iterable[tuple[type, str]]:
        found = ((sys.modules.get(_V1), "__call__"), (sys.modules.get(_V2), "forward"))
        return [(module.Compose, method) for module, method in found if hasattr(module, "Compose") and module]

    def step_for(self, transform: Any) -> Any:
        kind, name = type(transform), type(transform).__name__
        if transform is getattr(sys.modules.get(_V1_CODE[0]), "to_tensor", ...):
            return Step(transform, "by value", namespaces=modules(()))
        is_v2 = kind.__module__.startswith(f"{_V2}.")
        if (
            not kind.__module__.startswith(_V1)
            or getattr(sys.modules.get(_V2 if is_v2 else _V1), name, None) is not kind
        ):
            return None
        step = functools.partial(
            Step, transform, namespaces=modules(_V2_CODE if is_v2 else ()), writes=_writes(transform)
        )
        if name == "Lambda" and vars(transform).get("types", (object,)) == (object,):
            return step("unknown", inner=transform.lambd)
        if name == "Compose":
            return step("sequence") if type(transform.transforms) in (list, tuple) else None
        if name in _BY_VALUE:
            is_plain = vars(transform).get("mode") in (None, *pictures.MODES) and _has_one_value_a_channel(transform)
            return step("by value") if is_plain else None
        if name in _MOVING:
            draws, version = _MOVING[name]
            return step("by picture", draws, functools.partial(version, transform, is_v2=is_v2), gains="Crop" in name)
        if name not in _FIXED | _RANDOM:
            return None
        inner = [type(each).__name__ for each in vars(transform).get("transforms", ())]
        gains = not {"Resize", "RandomResizedCrop", "ColorJitter"}.isdisjoint([name, *inner])
        on_photo = _on_photo(transform)
        gains = gains and (on_photo is not None or not inner)
        return step("by picture", name in _RANDOM, on_photo=on_photo, gains=gains, erases=name == "RandomErasing")


# timm: its twins of torchvision's transforms, for the fast path.

_HOMES = ("timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing")
_TIMM_BY_VALUE = ("ToTensor", "MaybeToTensor", "MaybePILToTensor")
_BY_PICTURE = frozenset(
    "AugMixAugment AugmentOp AutoAugment CenterCropOrPad RandAugment RandomCropOrPad RandomErasing "
    "RandomResizedCropAndInterpolation ResizeKeepRatio ToNumpy TrimBorder".split()
)


class TimmSupport(Integration):
    def step_for(self, transform: Any) -> Any:
        kind, name = type(transform), type(transform).__name__
        if kind.__module__ not in _HOMES or getattr(sys.modules.get(kind.__module__), name, None) is not kind:
            return None
        namespaces = modules(_HOMES)
        if name in _TIMM_BY_VALUE:
            return Step(transform, "by value", namespaces=namespaces)
        facts = {"writes": name == "RandomErasing", "gains": "Resize" in name}
        return Step(transform, "by picture", True, None, namespaces, **facts) if name in _BY_PICTURE else None  # type: ignore[arg-type]
