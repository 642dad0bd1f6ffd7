"""The sentences and pictures on which a task's engine is verified, where the user gives no samples."""

from pathlib import Path

import numpy as np
from PIL import Image

from engines.datatypes import Tensors
from engines.task_spec import IS_UNSCALED, PIXELS, ImageSpec
from engines.tasks.images import pixels_of
from engines.tasks.text import TEXT_INPUTS, TextEncoder, TextOptions

SENTENCES = (
    "The last ferry to the island leaves at half past six, unless the wind rises again.",
    "When does the ferry leave?",
    "I waited forty minutes for a cold, tasteless soup, and nobody apologised. Never again!",
    "What a lovely surprise: the sequel is funnier and kinder than the first film 🎬😊",
    "How do I reset my password?",
    "To reset your password, open Settings, choose Security, and follow the link that we e-mail to you. The link "
    "works once, and expires after 24 hours. If no message arrives, look in your spam folder, or ask an "
    "administrator to check that the address on your account is still the one that you read.",
    "Revenue rose 12.5% to $3,480,000 in Q3 2024, while operating costs fell by 4%.",
    "for (int i = 0; i < n; ++i) { total += prices[i] * counts[i]; }",
    "Der Zug nach München fällt heute wegen einer Störung aus.",
    "¿Dónde está la farmacia más cercana?",
    "Завтра в городе ожидается сильный снегопад.",
    "今天下午的会议改到明天上午十点。",
    "المكتبة مفتوحة كل يوم حتى الساعة التاسعة مساءً.",
    "Photosynthesis turns light, water and carbon dioxide into sugar, and gives off oxygen.",
    "ok",
    "The tenant shall return the keys, and leave the premises clean, no later than noon on the final day.",
)
_MAX_TOKENS = 64
_PICTURES = 16


def example_pictures() -> list[Image.Image]:
    """Returns the portrait of Grace Hopper that matplotlib ships, and seeded crops of it."""
    import matplotlib

    random = np.random.default_rng(0)
    with Image.open(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")) as file:
        pictures = [portrait := file.convert("RGB")]
    while len(pictures) < _PICTURES:
        width, height = (int(random.integers(side // 3, side)) for side in portrait.size)
        left, top = (
            int(random.integers(0, room)) for room in (portrait.width - width, portrait.height - height)
        )
        pictures.append(portrait.crop((left, top, left + width, top + height)))
    return pictures


def image_samples(spec: ImageSpec) -> Tensors:
    pixels = np.stack([pixels_of(picture, spec) for picture in example_pictures()])
    return {PIXELS: pixels, IS_UNSCALED: np.ones(len(pixels), bool)}


def text_samples(encoder: TextEncoder, *, in_pairs: bool) -> Tensors:
    """Returns every input that a model of text may take, padded to the longest row."""
    texts = [ids[: _MAX_TOKENS // (1 + in_pairs)] for ids in encoder.split(SENTENCES)]
    rows = [
        encoder.row(ids, TextOptions(), "an example", texts[index ^ 1] if in_pairs else None)
        for index, ids in enumerate(texts)
    ]
    ids, mask, type_ids = np.zeros((3, len(rows), max(len(row.ids) for row in rows)), np.int64)
    for index, row in enumerate(rows):
        length = len(row.ids)
        ids[index, :length], mask[index, :length], type_ids[index, :length] = row.ids, 1, row.type_ids
    return dict(zip(TEXT_INPUTS, (ids, mask, type_ids), strict=True))
