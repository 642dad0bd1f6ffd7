"""The photographs that matplotlib and scikit-learn ship, saved in the ways that people send them."""

import io
from pathlib import Path

import matplotlib
import numpy as np
import sklearn
from PIL import ExifTags, Image

_MATPLOTLIB = Path(matplotlib.get_data_path(), "sample_data")
_SCIKIT_LEARN = Path(sklearn.__file__).with_name("datasets") / "images"


def _saved(image, form, **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def _turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def pictures():
    """Returns, by name, the file that the server is sent and the file that the reference is given.

    They differ only for 16 bits, which transformers clips to a white picture.
    """
    portrait = Image.open(_MATPLOTLIB / "grace_hopper.jpg")
    temple, flower = (Image.open(_SCIKIT_LEARN / name) for name in ("china.jpg", "flower.jpg"))
    faded, grey = flower.convert("RGBA"), temple.convert("L")
    faded.putalpha(grey)
    files = {
        "portrait JPEG": Path(portrait.filename).read_bytes(),
        "landscape JPEG": Path(temple.filename).read_bytes(),
        "PNG with alpha": (_MATPLOTLIB / "logo2.png").read_bytes(),
        "small PNG": _saved(portrait.resize((37, 51)), "PNG"),
        "WebP with alpha": _saved(faded, "WEBP"),
        "grey JPEG": _saved(grey, "JPEG"),
        "CMYK JPEG": _saved(flower.convert("CMYK"), "JPEG"),
        "palette PNG": _saved(flower.quantize(64), "PNG", transparency=3),
        "palette PNG with alpha": _saved(faded.quantize(64), "PNG"),
        "grey PNG with a transparent shade": _saved(grey, "PNG", transparency=240),
        "PNG with a transparent colour": _saved(temple, "PNG", transparency=temple.getpixel((600, 20))),
        "turned JPEG": _saved(portrait.rotate(90, expand=True), "JPEG", exif=_turned(6)),
        "mirrored WebP": _saved(temple, "WEBP", exif=_turned(7)),
    }
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    return {name: (file, file) for name, file in files.items()} | {
        "16-bit PNG": (_saved(deep, "PNG"), _saved(grey, "PNG"))
    }
