"""Files as cameras, editors and browsers save them, and damaged ones."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from attention_service.images.decoding import pixels_of, size_of
from attention_service.models.image_grids import Scaling
from moesplit.errors import InvalidRequest
from tests.support.models.images import picture, saved

UPRIGHT = picture(96, 64)
COLOURS, GREYS = np.array(UPRIGHT), np.array(UPRIGHT.convert("L"))


def turned(orientation, turn, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(UPRIGHT.transpose(turn), kind, exif=exif, quality=95)


def with_text_for_a_number():
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    return saved(UPRIGHT.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95)


def with_a_long_note():
    note = PngImagePlugin.PngInfo()
    note.add_text("workflow", "a" * (2 << 20), zip=True)
    return saved(UPRIGHT, pnginfo=note)


def half_clear(image):
    """Its left half is black underneath, and cannot be seen."""
    values = np.array(image)
    values[:, :48] = 0
    return Image.fromarray(values, image.mode)


def with_clear_index():
    indexed = UPRIGHT.quantize(255)
    indexed.paste(255, (0, 0, 48, 64))
    return saved(indexed, "GIF", transparency=255)


def on_white(values):
    return np.where(np.arange(96)[None, :, None] < 48, 255, np.atleast_3d(values))


@pytest.mark.parametrize(
    ("data", "seen"),
    [
        pytest.param(data, seen, id=name)
        for name, data, seen in [
            ("progressive", saved(UPRIGHT, "JPEG", progressive=True, quality=95), COLOURS),
            ("webp", saved(UPRIGHT, "WEBP", lossless=True), COLOURS),
            (
                "animated",
                saved(UPRIGHT, "GIF", save_all=True, append_images=[picture(96, 64, 1)]),
                COLOURS,
            ),
            ("portrait", turned(6, Image.Transpose.ROTATE_90, "JPEG"), COLOURS),
            ("mirrored", turned(5, Image.Transpose.TRANSPOSE, "WEBP"), COLOURS),
            ("upside down", turned(3, Image.Transpose.ROTATE_180, "PNG"), COLOURS),
            ("flipped", turned(2, Image.Transpose.FLIP_LEFT_RIGHT, "JPEG"), COLOURS),
            ("reflected", turned(4, Image.Transpose.FLIP_TOP_BOTTOM, "JPEG"), COLOURS),
            ("across", turned(7, Image.Transpose.TRANSVERSE, "JPEG"), COLOURS),
            ("other side", turned(8, Image.Transpose.ROTATE_270, "PNG"), COLOURS),
            ("sloppy exif", with_text_for_a_number(), COLOURS),
            ("junk exif", saved(UPRIGHT, exif=b"junk" * 9), COLOURS),
            ("long note", with_a_long_note(), COLOURS),
            ("clear 16 bits", saved(Image.new("I;16", (96, 64), 7), transparency=7), 255),
            ("cmyk", saved(UPRIGHT.convert("CMYK"), "JPEG", quality=95), COLOURS),
            ("grey", saved(UPRIGHT.convert("L")), GREYS[..., None]),
            ("16 bits", saved(Image.fromarray(GREYS.astype(np.uint16) * 257)), GREYS[..., None]),
            ("alpha", saved(half_clear(UPRIGHT.convert("RGBA"))), on_white(COLOURS)),
            ("grey alpha", saved(half_clear(UPRIGHT.convert("LA"))), on_white(GREYS)),
            ("clear index", with_clear_index(), on_white(COLOURS)),
        ]
    ],
)
def test_a_file_gives_the_picture_that_a_person_sees(data, seen):
    assert size_of(data) == (64, 96)
    assert np.abs(pixels_of(data, 64, 96).astype(int) - seen).mean() < 8


def declaring(width, height):
    data = bytearray(saved(UPRIGHT))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(data, message, id=message)
        for data, message in [
            (b"", "is not a PNG"),
            (saved(UPRIGHT, "TIFF"), "JPEG, WebP or GIF"),
            (saved(UPRIGHT)[:-900], "damaged"),
            (saved(UPRIGHT, "JPEG")[:-300], "truncated"),
            (declaring(40_000, 25_000), "more than 67,108,864"),
            (declaring(10_000, 10_000), "67,108,864 pixels"),
            (saved(picture(402, 2)), "200 times as long"),
        ]
    ],
)
def test_a_file_that_cannot_be_used_says_why(data, message):
    with pytest.raises(InvalidRequest, match=message):
        size_of(data)


@pytest.mark.parametrize(
    "data", [declaring(9000, 9000), saved(UPRIGHT)[:-900]], ids=["huge", "cut"]
)
def test_a_bad_png_is_refused_before_it_is_decoded(data, monkeypatch):
    monkeypatch.setattr(type(Image.open(io.BytesIO(data))), "load", None)

    with pytest.raises(InvalidRequest, match=r"pixels|Truncated|truncated"):
        size_of(data)


@given(short=st.integers(1, 3000), ratio=st.floats(1, 200), is_tall=st.booleans())
def test_sizes_are_those_of_transformers(short, ratio, is_tall):
    size = (int(short * ratio), short)[:: 1 if is_tall else -1]

    qwen = smart_resize(*size, 32, 8 * 32**2, 4096 * 32**2)
    gemma = get_aspect_ratio_preserving_size(*size, 16, 280 * 9, 3)

    assert Scaling(32, 8, 4096, False).grid(*size) == tuple(side // 32 for side in qwen)
    assert Scaling(48, 1, 280, True).grid(*size) == tuple(side // 48 for side in gemma)


def test_a_strip_has_no_more_tokens_than_any_image():
    assert Scaling(32, 8, 70, False).grid(4000, 20) == (70, 1)
