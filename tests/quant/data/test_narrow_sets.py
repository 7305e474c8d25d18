"""Pictures that are all alike must not give scales that clip ordinary ones."""

import pytest
from PIL import Image, ImageEnhance, ImageOps

from ncnnq.quant import quantize
from ncnnq.runtime.preprocess import Preprocessing
from support.corpus import ROOT
from support.uneven import uneven_model, wheel_sqnr

SETTINGS = Preprocessing(shape=(32, 32, 3), mean=(127.5,), norm=(1 / 64,))
PHOTOS = [ROOT / f"calibration_data/{x}.jpg" for x in ("astronaut", "coffee", "rocket", "tissue")]


def narrow(flaw, number):
    with Image.open(PHOTOS[0 if flaw == "much alike" else number % 2]) as photo:
        view = photo.convert("RGB").crop((number, 0, photo.width - 12 + number, photo.height))
    if flaw == "grey":
        return ImageOps.grayscale(view)
    return ImageEnhance.Contrast(view).enhance(0.2) if flaw == "low in contrast" else view


@pytest.mark.parametrize("flaw", ["grey", "low in contrast", "much alike"])
def test_auto_is_no_worse_than_minmax_on_ordinary_photos_and_says_why(flaw):
    graph, pictures = uneven_model(), [narrow(flaw, number) for number in range(12)]
    auto, minmax = (
        quantize(graph, pictures, SETTINGS, method=method, all_int8=True, threads=1)
        for method in ("auto", "minmax")
    )
    ordinary = [SETTINGS.load(path) for path in PHOTOS]
    found = wheel_sqnr(graph, auto.graph, ordinary)
    assert found > max(wheel_sqnr(graph, minmax.graph, ordinary), 25)
    assert auto.record.output_sqnr_db["head"] < found + 6
    assert any(f"The pictures are {flaw}" in note for note in auto.record.notes)
