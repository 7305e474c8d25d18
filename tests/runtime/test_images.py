import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from ncnnq.runtime.images import UnreadableError, image_size, read_image, read_image_view
from ncnnq.runtime.preprocess import Preprocessing
from support.pipeline import pixels

RGB = pixels()
GREY = np.repeat(RGB[..., :1], 3, axis=2)
FEW_COLOURS = RGB // 128 * 255


def rotated():
    image = Image.fromarray(np.rot90(RGB))
    exif = image.getexif()
    exif[0x0112] = 6
    return image, {"exif": exif}


FORMS = {
    "grey.png": (GREY, Image.fromarray(GREY[..., 0]), {}),
    "grey-alpha.png": (GREY, Image.fromarray(RGB[..., :2]), {}),
    "16-bit.png": (GREY, Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), {}),
    "16-bit.pgm": (GREY, Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), {}),
    "16-bit.tif": (GREY, Image.fromarray((GREY[..., 0].astype(int) * 257).astype(">u2")), {}),
    "palette.png": (FEW_COLOURS, Image.fromarray(FEW_COLOURS).quantize(), {"transparency": b"\1"}),
    "alpha.png": (RGB, Image.fromarray(np.dstack([RGB, RGB[..., 0]])), {}),
    "cmyk.tif": (RGB, Image.fromarray(RGB).convert("CMYK"), {}),
    "rotated.png": (RGB, *rotated()),
    "lossless.webp": (RGB, Image.fromarray(RGB), {"lossless": True}),
    "图片 1,2.BMP": (RGB, Image.fromarray(RGB), {}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pixels(tmp_path, name):
    expected, image, options = FORMS[name]
    image.save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_image(tmp_path / name), expected)


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (16, 16), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg", quality=98)
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg")[8, 8], (200, 30, 90), atol=2)


def test_alpha_is_kept_on_request(tmp_path):
    FORMS["alpha.png"][1].save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", alpha=True)[..., 3], RGB[..., 0])


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.7])
def test_a_cut_file_is_named(tmp_path, suffix, kept):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(pixels(64, 64)).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(UnreadableError, match=f"cut.{suffix}"):
        read_image(path)


@pytest.mark.parametrize("side", [9000, 10000, 100000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    path = tmp_path / "huge.png"
    Image.fromarray(RGB).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UnreadableError, match="pixels"):
        read_image(path)


@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_that_is_read_in_place_gives_the_same_input(tmp_path, orientation):
    path, exif = tmp_path / "photo.jpg", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels(67, 41)).save(path, exif=exif, progressive=orientation % 2)
    expected = read_image(path)
    view = read_image_view(path)
    assert not view.flags.c_contiguous
    np.testing.assert_array_equal(view, expected)
    assert image_size(path) == expected.shape[1::-1]
    settings = Preprocessing((23, 50), norm=(1,))
    np.testing.assert_array_equal(settings.load(path), settings.apply(expected))
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(UnreadableError, match="truncated"):
        read_image_view(path)
