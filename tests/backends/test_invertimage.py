import base64
import struct
import sys
import zlib

import numpy as np
import pytest
from amdinfer_invertimage.model import InvertImage
from PIL import Image, ImageFile

from amdinfer_worker import BadInput, WorkerError
from tests.support.media import base64_file, bgr_of
from tests.support.workers import run, settings, text

ORANGE = Image.new("RGB", (32, 16), (250, 120, 10))


def negative_of(image_text, **parameters):
    outputs = run(InvertImage(settings(**parameters)), image_text=image_text)
    assert list(outputs) == ["inverted_text"]
    return bgr_of(outputs["inverted_text"].tobytes())


@pytest.mark.parametrize("shape", [(4, 5, 3), (4, 5, 1), (0, 5, 3)])
def test_pixels_are_inverted(shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    np.testing.assert_array_equal(run(InvertImage(), image=image)["inverted"], 255 - image, strict=True)


def test_alpha_is_kept():
    image = np.array([[[0, 10, 255, 7]]], np.uint8)
    assert run(InvertImage(), image=image)["inverted"].tolist() == [[[255, 245, 0, 7]]]


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "PNG"), ("RGB", "JPEG"), ("RGB", "BMP"), ("RGB", "WEBP"), ("RGBA", "PNG"), ("CMYK", "TIFF")],
)
def test_a_file_comes_back_as_the_jpeg_of_its_negative(mode, kind):
    negative = negative_of(base64_file(ORANGE.convert(mode), kind))
    np.testing.assert_allclose(negative, np.broadcast_to([245, 135, 5], (16, 32, 3)), atol=8)


def test_base64_may_be_wrapped_or_a_data_url():
    encoded = base64_file(ORANGE).tobytes()
    wrapped = base64.encodebytes(base64.b64decode(encoded)).replace(b"\n", b"\r\n")
    for form in (wrapped, b"data:image/png;base64," + encoded):
        np.testing.assert_array_equal(negative_of(text(form)), negative_of(text(encoded)))


def test_sixteen_bit_grey_is_scaled():
    grey = Image.fromarray(np.full((8, 8), 55 << 8, np.uint16))
    np.testing.assert_allclose(negative_of(base64_file(grey)), 200, atol=1)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert negative_of(base64_file(ORANGE, "JPEG", exif=exif)).shape == (32, 16, 3)


@pytest.mark.parametrize(
    "content", [b"", b"abcde", base64.b64encode(b"no image"), base64_file(ORANGE, "BMP").tobytes()[:400]]
)
def test_what_cannot_be_decoded_gets_amdinfers_error(content):
    with pytest.raises(BadInput, match="Decoded image is empty"):
        negative_of(text(content))


@pytest.mark.parametrize("side", [9000, 10_000, 1_000_000])
def test_a_huge_image_is_refused_before_it_is_decoded(side, monkeypatch, recwarn):
    png = bytearray(base64.b64decode(base64_file(ORANGE).tobytes()))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(BadInput, match="67108864 pixels"):
        negative_of(text(base64.b64encode(png)))
    assert [str(each.message) for each in recwarn if each.category is not ResourceWarning] == []


def test_the_pixel_limit_can_be_lowered_but_not_raised():
    assert negative_of(base64_file(ORANGE), max_pixels=512).shape == (16, 32, 3)
    with pytest.raises(BadInput, match="32 x 16; the limit is 511"):
        negative_of(base64_file(ORANGE), max_pixels=511)
    with pytest.raises(WorkerError, match="max_pixels"):
        InvertImage(settings(max_pixels=2**40))


@pytest.mark.parametrize("inputs", [{}, {"image": np.zeros((1, 1, 3), np.uint8), "image_text": text("x")}])
def test_exactly_one_form_is_required(inputs):
    with pytest.raises(BadInput, match="either 'image'"):
        run(InvertImage(), **inputs)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(WorkerError, match=r"amdinfer-triton\[image\]"):
        negative_of(base64_file(ORANGE))
