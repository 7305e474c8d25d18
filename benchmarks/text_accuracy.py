"""How far int8 OCR models are from float ones in stock ncnn, on seeded, rendered text."""

import string
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ncnnq.quant import quantize
from ncnnq.runtime import load_graph
from ncnnq.runtime.execution.ncnn_wheel import StockNet
from ncnnq.runtime.layer import Array
from ncnnq.runtime.preprocess import Preprocessing

RECOGNISERS = ("crnn_lite_lstm", "ppocrv5_rec_eslav", "onnx_ppocr_rec_en")
DETECTORS = ("ppocrv5_det",)
_MASK_THRESHOLD = 0.3
_WORDS = (
    "the of and to in is that for with as on by at from this have not are was but all can will "
    "invoice total amount order number street market window yellow quick brown jumps over lazy "
    "price paid date phone station garden monday july express box zone keep value image light"
)


def _words(rng: np.random.Generator, count: int) -> str:
    def word() -> str:
        if rng.random() < 0.2:
            return "".join(rng.choice(list(string.digits), rng.integers(2, 6)))
        text = str(rng.choice(_WORDS.split()))
        return (text, text, text.title(), text.upper())[rng.integers(4)]

    return " ".join(word() for _ in range(count))


def _render(rng: np.random.Generator, size: tuple[int, int], lines: list[tuple[int, ...]]) -> Array:
    """Dark words on light paper. Each line is its left, its top and its font size."""
    image = Image.new("RGB", size, tuple(rng.integers(190, 256, 3)))
    for left, top, height in lines:
        font, text = ImageFont.load_default(height), _words(rng, int(rng.integers(3, 9)))
        while " " in text and left + font.getlength(text) > size[0]:
            text = text.rpartition(" ")[0]
        ImageDraw.Draw(image).text((left, top), text, tuple(rng.integers(0, 90, 3)), font)
    return (np.asarray(image) + rng.normal(0, 2, (*size[::-1], 3))).clip(0, 255).astype(np.uint8)


def _line(rng: np.random.Generator, width: int, height: int) -> Array:
    font_size = int(height * rng.uniform(0.6, 0.8))
    return _render(rng, (width, height), [(int(rng.integers(2, 9)), height // 20, font_size)])


def _page(rng: np.random.Generator, width: int, height: int) -> Array:
    tops = range(10, height - 40, int(rng.integers(40, 70)))
    lines = [(int(rng.integers(5, width // 3)), top, int(rng.integers(14, 30))) for top in tops]
    return _render(rng, (width, height), lines)


def _results(
    folder: Path,
    about: Mapping[str, Any],
    draw: Callable[[np.random.Generator, int, int], Array],
    counts: tuple[int, int],
    threads: int,
) -> tuple[list[tuple[Array, Array]], float]:
    """Both models' outputs on pictures that calibration did not see, and the int8 share."""
    settings = Preprocessing(about["shape"], about["mean"], about["norm"], about["pixel"])
    calibration, test = (
        [settings.apply(draw(rng, *about["shape"][:2])) for _ in range(count)]
        for rng, count in zip(np.random.default_rng(0).spawn(2), counts, strict=True)
    )
    graph = load_graph(max(folder.glob("model.[op]*")))
    result = quantize(graph, calibration, threads=threads)
    exact, rough = StockNet(graph, threads), StockNet(result.graph, threads)
    (entry,), (output,) = graph.input_names, about["outputs"]
    pairs = [(exact.run({entry: x})[output], rough.run({entry: x})[output]) for x in test]
    return pairs, result.record.int8_share


def _characters(scores: Array) -> list[int]:
    """CTC's best path, in which class 0 is the blank."""
    best = scores.reshape(-1, scores.shape[-1]).argmax(axis=1)
    return [int(x) for x in best[np.diff(best, prepend=0) != 0] if x]


def _edit_distance(first: list[int], second: list[int]) -> int:
    row = list(range(len(second) + 1))
    for count, a in enumerate(first, start=1):
        above, row = row, [count]
        for index, b in enumerate(second):
            row.append(min(above[index] + (a != b), above[index + 1] + 1, row[-1] + 1))
    return row[-1]


def changed_characters(folder: Path, about: Mapping[str, Any], threads: int) -> tuple[float, float]:
    """The share of the characters of 200 lines that int8 reads differently, and the int8 share."""
    pairs, share = _results(folder, about, _line, (100, 200), threads)
    texts = [(_characters(exact), _characters(rough)) for exact, rough in pairs]
    return sum(_edit_distance(*pair) for pair in texts) / sum(len(x) for x, _ in texts), share


def mask_iou(folder: Path, about: Mapping[str, Any], threads: int) -> tuple[float, float]:
    """The IoU of the two models' text masks on 16 pages, and the int8 share."""
    pairs, share = _results(folder, about, _page, (32, 16), threads)
    masks = np.array(pairs) > _MASK_THRESHOLD
    return float(masks.all(axis=1).sum() / masks.any(axis=1).sum()), share
