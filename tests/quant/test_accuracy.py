"""Published models, judged in stock ncnn on images that calibration did not see."""

import re

import numpy as np
import pytest

from ncnnq.quant import quantize
from ncnnq.runtime import Net, load_graph
from ncnnq.runtime.execution.ncnn_wheel import StockNet
from ncnnq.runtime.preprocess import Preprocessing
from support.corpus import CORPUS, ROOT, about, model_path, needs_corpus
from support.pipeline import sqnr
from support.wheel import run_wheel

pytestmark = needs_corpus


def images(name, folder, count, **changes):
    settings = {key: about(name)[key] for key in ("shape", "pixel", "mean", "norm")} | changes
    paths = sorted((CORPUS / "images" / folder).glob("*.jpg"))[:count]
    return [Preprocessing(**settings).load(path) for path in paths]


GUARDED = [
    *("mobilenetv3_small", "squeezenet", "fastestdet"),
    *("nanotrack_backbone", "ultraface_rfb", "yolov5n"),
]


@pytest.mark.parametrize("name", GUARDED)
def test_the_figures_of_the_manual_hold(name):
    page = (ROOT / "docs/accuracy.md").read_text("utf-8")
    stated = float(re.search(rf"^\| {name} \| ([\d.]+) ", page, re.M)[1])
    facts, graph = about(name), load_graph(model_path(name))
    int8 = quantize(graph, images(name, f"{facts['images']}-calib", None), threads=1).graph
    feeds = [{facts["inputs"][0]: x} for x in images(name, f"{facts['images']}-eval", None)]
    actual, expected = (
        [net.run(feed, facts["outputs"]) for feed in feeds] for net in map(StockNet, (int8, graph))
    )
    for blob in facts["outputs"]:
        pair = (np.array([y[blob] for y in ys], np.float64) for ys in (actual, expected))
        assert sqnr(*pair) > stated - 1.5


def test_a_two_input_head_calibrates_from_its_backbone():
    name = "nanotrack_backbone"
    backbone, head = Net.load(model_path(name)), load_graph(model_path("nanotrack_head"))

    def features(folder, count):
        sizes = [images(name, folder, count, shape=(side, side, 3)) for side in (127, 255)]
        maps = [[backbone.run({"input": x})["output"] for x in inputs] for inputs in sizes]
        return [{"input1": a, "input2": b} for a, b in zip(*maps, strict=True)]

    result = quantize(head, features("coco-calib", 64), threads=1)
    assert result.record.int8_share > 0.65
    unseen = features("coco-eval", 6)
    actual, expected = ([run_wheel(graph, x) for x in unseen] for graph in (result.graph, head))
    for blob in head.output_names:
        assert sqnr(*(np.array([y[blob] for y in ys]) for ys in (actual, expected))) > 25
