"""Decodes, rotates, resizes and crops a picture, as transformers does with Pillow."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from engines.datatypes import Array, Tensors
from engines.errors import InputError
from engines.sizes import format_size
from engines.task_spec import IS_UNSCALED, PIXELS, ImageSpec

MAX_IMAGES = 256
MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 64_000_000
MAX_REQUEST_PIXELS = 1_000_000_000

_FORMATS = ("JPEG", "PNG", "WEBP")

# Pillow warns from 89 million pixels, and such a picture is refused here anyway.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def check_count(count: int, field: str) -> None:
    if not 0 < count <= MAX_IMAGES:
        raise InputError(f"`{field}` has {count:,} pictures; send from 1 to {MAX_IMAGES} in a request")


def check_images(files: Sequence[bytes], field: str, spec: ImageSpec) -> None:
    """Raises InputError for files that are past a limit, or are not pictures. This reads only their headers."""
    check_count(len(files), field)
    pixels = 0
    for index, file in enumerate(files):
        label = f"{field}[{index}]"
        if len(file) > MAX_IMAGE_BYTES:
            raise InputError(
                f"{label} is {format_size(len(file))}, and the limit is {format_size(MAX_IMAGE_BYTES)}; shrink it"
            )
        with _opened(file, label) as image:
            width, height = image.size
        if width * height > MAX_IMAGE_PIXELS:
            raise _too_many_pixels(label)
        new_width, new_height = _resized(width, height, spec)
        if new_width * new_height > MAX_IMAGE_PIXELS:
            raise InputError(f"{label} is {width} by {height} pixels, which is too narrow to resize; crop it")
        pixels += max(width * height, new_width * new_height)
    if pixels > MAX_REQUEST_PIXELS:
        raise InputError(
            f"`{field}` has {pixels:,} pixels in all, and the limit is {MAX_REQUEST_PIXELS:,}; split the request"
        )


def image_tensors(file: bytes, label: str, spec: ImageSpec) -> Tensors:
    """Returns a model's inputs, one row, for a file that has passed `check_images`."""
    with _opened(file, label) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        pixels = pixels_of(image, spec)
    return {PIXELS: pixels[None], IS_UNSCALED: np.ones(1, bool)}


def pixels_of(image: Image.Image, spec: ImageSpec) -> Array:
    """Returns floats from 0 to 255, with the channels first."""
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255, to a white picture.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    has_palette_alpha = isinstance(image.info.get("transparency"), bytes)
    if has_palette_alpha:  # Pillow would drop it too, with a warning.
        del image.info["transparency"]
    if image.mode != "RGB":
        image = image.convert("RGB")
    if spec.whitens_transparent_colour and image.info.get("transparency") is not None:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    image = image.resize(_resized(*image.size, spec), Image.Resampling(spec.resample))
    height, width = spec.crop
    left, top = (image.width - width) // 2, (image.height - height) // 2
    centre = image.crop((left, top, left + width, top + height))
    return np.asarray(centre).transpose(2, 0, 1).astype(np.float32, order="C")


def _resized(width: int, height: int, spec: ImageSpec) -> tuple[int, int]:
    """Returns the width and the height that a picture is resized to."""
    if not isinstance(side := spec.resize, int):
        return side[1], side[0]
    if width <= height:
        return side, int(side * height / width)
    return int(side * width / height), side


@contextmanager
def _opened(file: bytes, label: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{label} is not a JPEG, PNG or WebP picture; convert it to one of those") from None
    except Image.DecompressionBombError:
        raise _too_many_pixels(label) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise errors of many kinds.
        raise InputError(f"{label} is damaged or cut short ({error}); save or send it again") from None


def _too_many_pixels(label: str) -> InputError:
    return InputError(f"{label} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels; shrink it")
