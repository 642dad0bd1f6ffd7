"""Text to tokens, and files to pixels."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tokenizers import Tokenizer

from converters.tasks.companions import Companions, ModelConfig
from converters.tasks.tokenizer import read_tokenizer
from engines.errors import DeviceError, InputError
from engines.task_spec import PIXELS, ImageSpec, TextSpec
from engines.tasks.answers import check_finite
from engines.tasks.images import check_images, image_tensors
from engines.tasks.text import TextEncoder, TextOptions
from tests.tasks import folders
from tests.tasks.folders import saved

SPEC = ImageSpec((4, 6), (4, 6), 2, (1, 1, 1), (0, 0, 0))
COLOURS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREYS = np.repeat(COLOURS[..., :1], 3, 2)
TEXT = st.lists(st.sampled_from(["a", "B", "cat", "[SEP]", "😊", "é", "\n", ":"]), max_size=14).map(" ".join)


def tokenizer_of(folder, changes=()):
    files = folders.text_files("BertModel") | dict(changes)
    folders.write(folder, files)
    return read_tokenizer(Companions({name: folder / name for name in files}), ModelConfig("bert"))


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer_of(folder).save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@given(st.none() | TEXT, TEXT, st.integers(5, 20), st.sampled_from(["left", "right"]))
def test_truncation_is_the_tokenizers_own(tokenizer_file, query, text, max_tokens, side):
    theirs = Tokenizer.from_file(str(tokenizer_file))
    theirs.enable_truncation(max_tokens, direction=side)
    expected = theirs.encode(text) if query is None else theirs.encode(query, text)

    encoder = TextEncoder(tokenizer_file, TextSpec(max_tokens, side))
    query_ids = None if query is None else encoder.split([query])[0]
    row = encoder.row(encoder.split([text])[0], TextOptions(), "it", query_ids)
    assert row == (expected.ids, expected.type_ids)


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({}, "cat"),
        ({"tokenizer_config.json": {}}, "cat"),
        ({"tokenizer_config.json": {"do_lower_case": False}}, "Cat"),
        ({"vocab.txt": "\ufeff" + "\r\n".join(folders.WORDS)}, "cat"),
    ],
)
def test_a_vocabulary_alone_makes_a_tokenizer(tmp_path, changes, word):
    ids = tokenizer_of(tmp_path, changes).encode("Cat z [PAD]").ids
    assert [folders.WORDS[each] for each in ids] == ["[CLS]", word, "z", "[PAD]", "[SEP]"]


def test_a_tokenizer_that_sends_no_token_types(tokenizer_file):
    encoder = TextEncoder(tokenizer_file, TextSpec(16, has_token_types=False))
    assert encoder.row([7], TextOptions(), "it", query=[8]).type_ids == [0] * 5


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned a quarter clockwise.
    return saved(Image.fromarray(np.rot90(COLOURS)), exif=exif)


def with_palette():
    image = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6), "P")
    image.putpalette(COLOURS.tobytes())
    return saved(image, transparency=bytes(range(24)))


@pytest.mark.parametrize(
    ("file", "expected", "error"),
    [
        (saved(Image.fromarray(COLOURS)), COLOURS, 0),
        (saved(Image.fromarray(COLOURS), "WEBP", lossless=True), COLOURS, 0),
        (saved(Image.fromarray(COLOURS), "JPEG", quality=100, subsampling=0), COLOURS, 4),
        (saved(Image.fromarray(COLOURS).convert("CMYK"), "JPEG", quality=100), COLOURS, 4),
        (saved(Image.fromarray(COLOURS[..., 0])), GREYS, 0),
        (saved(Image.fromarray(COLOURS[..., 0].astype(np.uint16) * 257)), GREYS, 0),
        (saved(Image.fromarray(np.dstack([COLOURS, COLOURS[..., 0]]))), COLOURS, 0),
        (with_palette(), COLOURS, 0),
        (rotated(), COLOURS, 0),
    ],
    ids=["png", "webp", "jpeg", "cmyk", "grey", "16-bit", "alpha", "palette", "exif"],
)
def test_every_kind_of_picture_gives_its_colours(file, expected, error):
    check_images([file], "input", SPEC)
    pixels = image_tensors(file, "input[0]", SPEC)[PIXELS]
    np.testing.assert_allclose(pixels[0].transpose(1, 2, 0), expected, atol=error)


def claiming(width, height):
    """A PNG whose header gives this size, and whose data is far too short for it."""
    file = bytearray(folders.plain_picture("red"))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([claiming(9000, 9000)], r"input\[1\] has more than the limit of 64,000,000 pixels"),
        ([claiming(10**5, 10**5)], r"input\[1\] has more than the limit"),
        ([claiming(1, 60_000)], r"input\[1\] is 1 by 60000 pixels"),
        ([claiming(8000, 8000)] * 16, "pixels in all"),
        ([saved(Image.fromarray(COLOURS), "GIF")], r"input\[1\] is not a JPEG, PNG or WebP"),
        ([b""], r"input\[1\] is not a JPEG"),
        ([bytes(33 << 20)], r"input\[1\] is 33 MiB"),
        ([b""] * 256, "257 pictures"),
    ],
    ids=range(8),
)
def test_a_picture_is_refused_by_its_header(files, cause):
    with pytest.raises(InputError, match=cause):
        check_images(
            [folders.plain_picture("red"), *files], "input", ImageSpec(256, (224, 224), 3, (1,) * 3, (0,) * 3)
        )


def test_an_answer_that_is_no_number_is_an_error():
    with pytest.raises(DeviceError, match=r"input\[1\].*precision=fp32"):
        check_finite(np.array([[1, 2], [np.inf, 0]]), "input")
