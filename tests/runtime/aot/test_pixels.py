import ctypes
from dataclasses import replace

import numpy as np
import pytest

from ncnnq.runtime.aot import compile_model
from ncnnq.runtime.aot.pixels import FORMATS
from ncnnq.runtime.kernels.target import current_target
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.preprocess import PIXEL_FORMS, Preprocessing
from support.graphs import graph_of
from support.linking import load_library, pointer, pointers

COPY = graph_of(layer_type("DeepCopy")("copy", ["x"], ["y"]))
SIZES = [(32, 20), (15, 41)]
SETTINGS = [
    Preprocessing(mean=(104, 117, 123), norm=(0.017, 0.018, 0.019), pixel="BGR"),
    Preprocessing(norm=(1 / 255,), resize="letterbox", pad_value=127.5),
    Preprocessing(pixel="GRAY", resize="letterbox", align="start"),
    Preprocessing(pixel="BGRA", resize="crop", crop_fraction=0.875),
    Preprocessing(resize="crop", align="start"),
]


def library_for(folder, settings):
    shapes = [{"x": (settings.channels, height, width)} for width, height in SIZES]
    names = [current_target().name]
    model = compile_model(COPY, shapes, instruction_sets=names, preprocessing={"x": settings})
    return load_library(folder, net=model)


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda s: f"{s.pixel_form}-{s.resize}")
def test_pixels_become_what_preprocessing_makes_bit_for_bit(tmp_path, settings):
    library, rng = library_for(tmp_path, settings), np.random.default_rng(0)
    instance = library.net_create(1)
    pictures = [*SIZES, (1, 1), (64, 5), (1, 90), (640, 480), *rng.integers(1, 130, (120, 2))]
    for turn, (width, height) in enumerate(pictures):
        width, height, form = int(width), int(height), list(FORMATS)[turn % len(FORMATS)]
        sized = replace(settings, shape=SIZES[turn % 2])
        rgba = rng.integers(0, 256, (height, width + 3, 4), np.uint8)
        given = np.ascontiguousarray(rgba[..., PIXEL_FORMS[form]])[:, :width]
        seen = rgba[:, :width, [0, 0, 0] if form == "GRAY" else list(range(len(form)))]
        if turn % 3 == 0:
            given, seen = given[::-1], seen[::-1]
        expected, place = sized.apply(seen), sized.placement(width, height)

        picture = pointer(given), list(FORMATS).index(form), width, height, given.strides[0]
        array, output, box = np.zeros_like(expected), np.zeros_like(expected), (ctypes.c_int * 4)()
        assert library.net_select_shape(instance, turn % 2) == 0
        assert library.net_preprocess(instance, 0, *picture, pointer(array), None) == 0
        assert library.net_run_pixels(instance, *picture, pointers(output), box) == 0
        np.testing.assert_array_equal(array, expected)
        np.testing.assert_array_equal(output, expected)
        assert tuple(box) == (*place.offset, *place.resized)
    library.net_destroy(instance)


def test_an_impossible_picture_is_an_error(tmp_path):
    library = library_for(tmp_path, SETTINGS[0])
    instance, pixels, array = library.net_create(1), np.zeros(48, np.uint8), np.zeros(2000, "f")

    def status(index, *numbers):
        data = pointer(pixels)
        return library.net_preprocess(instance, index, data, *numbers, pointer(array), None)

    for numbers in [(5, 4, 4, 12), (-1, 4, 4, 12), (0, 0, 4, 12), (0, 4, 2**20, 12), (0, 4, 4, 11)]:
        assert status(0, *numbers) == 1
    assert [status(1, 0, 4, 4, 12), status(0, 0, 4, 4, 12)] == [1, 0]
    library.net_destroy(instance)
