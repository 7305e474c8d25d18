"""The models that the speed benchmarks run, and how their results are printed."""

import functools
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ncnnq.quant import calibrate
from ncnnq.quant.analysis.timing import noise_inputs
from ncnnq.quant.convert import convert
from ncnnq.quant.plan.table import read_table
from ncnnq.runtime import Graph, load_graph
from ncnnq.runtime.formats.param import read_param
from ncnnq.runtime.random_weights import fill_with_random_weights

TRAINED = [
    *("resnet18", "mobilenetv2", "mobilenetv3_small", "efficientnet_b0", "squeezenet"),
    *("fastestdet", "nanotrack_backbone", "styletransfer_candy", "ultraface_rfb"),
    *("waifu2x_upconv7", "yolov5_lite", "yolov5n"),
]
MODELS = [*TRAINED, "resnet50", "yolov8n", "yolo11n"]


class Settings(NamedTuple):
    corpus: Path
    models: Sequence[str]
    seconds: float
    ncnn2table: Path | None


class Model(NamedTuple):
    float: Graph
    int8: Graph
    about: dict[str, Any]

    def inputs(self, size: Sequence[int] | None = None) -> dict[str, np.ndarray]:
        """Noise in the range of real inputs, at the model's usual (width, height) or another."""
        width, height = (size or self.about["shape"])[:2]
        (name,) = self.float.input_names
        pixels = noise_inputs(self.float, {name: (width, height, 3)})[name] * 255
        mean, norm = (np.float32(self.about[key]).reshape(-1, 1, 1) for key in ("mean", "norm"))
        return {name: (pixels - mean) * norm}


def read_about(corpus: Path, name: str) -> dict[str, Any]:
    return json.loads((corpus / "models" / name / "about.json").read_text())


@functools.lru_cache(maxsize=1)
def load_model(corpus: Path, name: str) -> Model:
    """A trained model with upstream's KL table, or a bare graph with seeded weights and ours."""
    folder = corpus / "models" / name
    if folder.is_dir():
        graph = load_graph(folder / "model.param")
        plan = read_table(graph, folder / "upstream-kl.table")
        return Model(graph, convert(graph, plan), read_about(corpus, name))
    graph = read_param(corpus / "params" / f"{name}.param")
    fill_with_random_weights(graph)
    stated = json.loads((corpus / "params" / "about.json").read_text())[f"{name}.param"]
    model = Model(graph, graph, {"shape": stated["shape"], "mean": 0, "norm": 1 / 255})
    return model._replace(int8=convert(graph, calibrate(graph, [model.inputs()], method="kl")))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def versus(theirs: float, ours: float, unit: float = 1e3) -> str:
    return f"{theirs * unit:.3g} / {ours * unit:.3g} = {theirs / ours:.2f}x"


def print_summary(columns: Iterable[Sequence[float]]) -> None:
    cells = [f"**{statistics.geometric_mean(c):.2f}x** (least {min(c):.2f}x)" for c in columns]
    print_row("geometric mean", *cells)
