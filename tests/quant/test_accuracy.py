"""Published models, quantized on few images and judged in stock ncnn on others."""

import numpy as np

from ncnnq.quant import quantize
from ncnnq.runtime import Net, load_graph
from ncnnq.runtime.preprocess import Preprocessing
from support.corpus import CORPUS, about, model_path, needs_corpus
from support.pipeline import sqnr
from support.uneven import wheel_sqnr
from support.wheel import run_wheel

pytestmark = needs_corpus


def images(name, folder, count, **changes):
    settings = {key: about(name)[key] for key in ("shape", "pixel", "mean", "norm")} | changes
    paths = sorted((CORPUS / "images" / folder).glob("*.jpg"))[:count]
    return [Preprocessing(**settings).load(path) for path in paths]


def test_mobilenetv3_which_kl_takes_to_0_db():
    name = "mobilenetv3_small"
    result = quantize(model_path(name), images(name, "imagenet-calib", 48), threads=1)
    assert result.record.int8_share > 0.65
    unseen = images(name, "imagenet-eval", 12)
    assert wheel_sqnr(load_graph(model_path(name)), result.graph, unseen) > 15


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
