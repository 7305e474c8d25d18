import json

import msgspec
import ncnn
import numpy as np
import pytest

from ncnnq.runtime import DataError
from ncnnq.runtime.preprocess import PRESETS, Preprocessing
from support.pipeline import pixels


def wheel_input(rgb, width, height, form="RGB"):
    kind = getattr(ncnn.Mat.PixelType, "PIXEL_RGB" + ("" if form == "RGB" else f"2{form}"))
    return ncnn.Mat.from_pixels_resize(rgb, kind, rgb.shape[1], rgb.shape[0], width, height)


def test_resize_equals_ncnn_bit_for_bit():
    rng = np.random.default_rng(0)
    sizes = [*rng.integers(2, 90, (200, 4)).tolist(), [1000, 701, 224, 224], [30, 9, 1, 1]]
    for seed, (source_width, source_height, width, height) in enumerate(sizes):
        rgb = pixels(source_width, source_height, seed)
        expected = wheel_input(rgb, width, height)
        np.testing.assert_array_equal(Preprocessing((width, height)).apply(rgb), np.array(expected))


def test_a_single_pixel_fills_the_input():
    planes = Preprocessing((5, 4)).apply(np.array([[[9, 99, 255]]], np.uint8))
    assert [set(plane.flat) for plane in planes] == [{9}, {99}, {255}]


@pytest.mark.parametrize("form", ["RGB", "BGR", "GRAY", "RGBA", "BGRA"])
def test_pixel_forms_with_mean_and_norm_equal_ncnn(form):
    expected = wheel_input(pixels(), 9, 11, form)
    mean, norm = [104, 117, 123, 5][: expected.c], [0.017, 0.02, 1, 2][: expected.c]
    expected.substract_mean_normalize(mean, norm)
    actual = Preprocessing((9, 11), mean, norm, form.lower()).apply(pixels())
    np.testing.assert_allclose(actual, np.array(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((0, 0), (14, 20)), ((-1, -1), (14, 20)), ((9, 0), (6, 9)), ((-1, 5), (5, 7))],
)
def test_open_sides_keep_the_aspect_ratio(shape, size):
    assert Preprocessing(shape).apply(pixels(20, 14)).shape == (3, *size)


@pytest.mark.parametrize(
    ("settings", "height", "top"),
    [({}, 40, 10), ({"align": "start"}, 40, 0), ({"stride": 16}, 32, 6)],
)
def test_letterbox(settings, height, top):
    rgb = pixels(80, 40)
    planes = Preprocessing((40, 40), resize="letterbox", pad_value=7.5, **settings).apply(rgb)
    width = 48 if "stride" in settings else 40
    expected = np.full((3, height, width), 7.5, np.float32)
    left = (width - 40) // 2
    expected[:, top : top + 20, left : left + 40] = np.array(wheel_input(rgb, 40, 20))
    np.testing.assert_array_equal(planes, expected)


def test_crop_keeps_the_centre():
    rgb = pixels(64, 32)
    planes = Preprocessing((14, 14), resize="crop", crop_fraction=0.875).apply(rgb)
    np.testing.assert_array_equal(planes, np.array(wheel_input(rgb, 32, 16))[:, 1:15, 9:23])


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
def test_placement_maps_a_box_to_where_its_pixels_land(resize):
    rgb = np.zeros((60, 120, 3), np.uint8)
    rgb[12:36, 48:72] = 255
    settings = Preprocessing((30, 30), resize=resize, pad_value=0)
    rows, columns = np.nonzero(settings.apply(rgb)[0] > 127)
    found = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
    box, place = np.array([[48, 12, 72, 36]]), settings.placement(120, 60)
    np.testing.assert_allclose(place.to_network(box), found)
    np.testing.assert_allclose(place.to_source(found), box)


def test_the_model_fills_in_shape_and_pixel_form():
    assert Preprocessing().for_images((1, 28, 32)) == Preprocessing((32, 28, 1), pixel="GRAY")
    assert Preprocessing((8, 8)).for_images((1, 28, 32)).pixel == "GRAY"


@pytest.mark.parametrize("name", PRESETS)
def test_presets_survive_json(name):
    text = msgspec.json.encode(PRESETS[name])
    assert json.loads(text) == json.loads(json.dumps(vars(PRESETS[name])))
    assert msgspec.json.decode(text, type=Preprocessing) == PRESETS[name]


def test_the_description_states_the_value_range():
    assert PRESETS["imagenet"].describe().endswith("values from -2.118 to 2.64")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "does not state its input size"),
        ({"shape": (3, 224, 224)}, "has 224 channels"),
        ({"shape": (8, 8, 1), "pixel": "BGR"}, "BGR pixels have 3"),
        ({"shape": (8, 8), "mean": (1, 2)}, "mean has 2 values"),
        ({"shape": (8,)}, "w,h or w,h,c"),
        ({"shape": (10**5, 10**5)}, "is over"),
        ({"pixel": "RBG"}, "one of RGB"),
        ({"norm": (0, 0, 0)}, "erases"),
        ({"mean": (float("nan"),)}, "finite"),
        ({"mean": "dark"}, "malformed"),
        ({"meen": ()}, "did you mean mean"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(DataError, match=message):
        Preprocessing.from_dict(settings).for_images()


def test_a_sliver_is_not_blown_up_past_the_limit():
    with pytest.raises(DataError, match="is over"):
        Preprocessing((640, 640), resize="crop").apply(pixels(5000, 1))
