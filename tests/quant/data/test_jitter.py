"""Narrow calibration sets."""

import pytest
from PIL import Image, ImageEnhance

from ncnnq.quant import open_samples, quantize
from ncnnq.quant.data.jitter import narrowness
from ncnnq.runtime import load_graph
from ncnnq.runtime.preprocess import Preprocessing
from support.corpus import DATA, ROOT
from support.uneven import wheel_sqnr

SETTINGS = Preprocessing((48, 32, 3), (127.5,), (1 / 128,), "BGR")
COLOURFUL = ("astronaut", "coffee", "rocket", "tissue")
PHOTOS = [Image.open(ROOT / f"calibration_data/{name}.jpg").convert("RGB") for name in COLOURFUL]
VARIED = [x.rotate(angle) for x in PHOTOS for angle in (0, 180)]
SETS = {
    "grey": [x.convert("L") for x in VARIED],
    "low in contrast": [ImageEnhance.Contrast(x).enhance(0.2) for x in VARIED],
    "much alike": [PHOTOS[0].crop((n, 0, n + 150, 150)) for n in range(8)],
    None: VARIED,
}


@pytest.mark.parametrize("flaw", SETS)
def test_what_is_narrow(flaw):
    samples = open_samples(SETS[flaw], load_graph(DATA / "small.param"), SETTINGS)
    assert narrowness(list(samples), samples.preprocessing) == flaw


@pytest.mark.parametrize("flaw", list(SETS)[:-1])
def test_auto_beats_minmax_on_ordinary_photos_and_says_why_it_tried(flaw):
    graph = load_graph(DATA / "small.param")
    photos = [x["data"] for x in open_samples(VARIED, graph, SETTINGS)]
    auto, minmax = (
        quantize(graph, SETS[flaw], SETTINGS, method=method, all_int8=True, threads=1)
        for method in ("auto", "minmax")
    )
    score = wheel_sqnr(graph, auto.graph, photos)
    assert score > wheel_sqnr(graph, minmax.graph, photos)
    assert auto.record.output_sqnr_db["out"] == pytest.approx(score, abs=8)
    assert flaw in auto.record.notes[0]
