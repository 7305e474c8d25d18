"""The models that the speed benchmarks run, and how their results are printed."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sequence_models import CASES, samples_of

from ncnnq.quant import quantize
from ncnnq.quant.analysis.timing import noise_inputs
from ncnnq.quant.optimize import optimize
from ncnnq.runtime import Graph, load_graph
from ncnnq.runtime.execution.ncnn_wheel import Python
from ncnnq.runtime.formats.param import read_param
from ncnnq.runtime.preprocess import Preprocessing
from ncnnq.runtime.random_weights import fill_with_random_weights

TRAINED = [
    *("resnet18", "mobilenetv2", "mobilenetv3_small", "efficientnet_b0", "squeezenet"),
    *("fastestdet", "nanotrack_backbone", "styletransfer_candy", "ultraface_rfb"),
    *("waifu2x_upconv7", "yolov5_lite", "yolov5n"),
]
MORE = ["realesr_general_x4", "scrfd_500m", "yolo11n", "yolo11n_pose", "yolov8n_seg"]
MODELS = [*TRAINED, *MORE]
TRANSFORMERS = ["deit", "minilm"]


class Settings(NamedTuple):
    corpus: Path
    # Where the int8 models are kept as NAME.param. Those that it lacks are made.
    int8: Path
    models: Sequence[str]
    seconds: float
    ncnn2table: Path | None = None
    # Starts the ncnn to time, if that is not the installed wheel.
    python: Python | None = None
    target: str = "arm"
    # The MODELS folder of sequence_models.py.
    transformers: Path | None = None


class Model(NamedTuple):
    float: Graph
    int8: Graph
    about: dict[str, Any]
    # For a model that is timed on one real sample.
    sample: dict[str, np.ndarray] | None = None

    def inputs(self, size: Sequence[int] | None = None) -> dict[str, np.ndarray]:
        """Noise in the range of real inputs, at the model's usual (width, height) or another."""
        if self.sample:
            return self.sample
        width, height = (size or self.about["shape"])[:2]
        (name,) = self.float.input_names
        pixels = noise_inputs(self.float, {name: (width, height, 3)})[name] * 255
        mean, norm = (np.float32(self.about[key]).reshape(-1, 1, 1) for key in ("mean", "norm"))
        return {name: (pixels - mean) * norm}


def model_folder(corpus: Path, name: str) -> Path:
    return corpus / ("more" if (corpus / "more" / name).is_dir() else "models") / name


def model_file(corpus: Path, name: str) -> Path:
    param = model_folder(corpus, name) / "model.param"
    return param if param.exists() else param.with_suffix(".onnx")


def read_about(corpus: Path, name: str) -> dict[str, Any]:
    return json.loads((model_folder(corpus, name) / "about.json").read_text())


def preprocessing(about: dict[str, Any]) -> Preprocessing:
    """Stretched, as upstream's tools and the scorer do."""
    return Preprocessing(about["shape"], about["mean"], about["norm"], about["pixel"])


def quantized(corpus: Path, name: str, folder: Path, **options: Any) -> Path:
    """The .param that `quantize` writes from the model's calibration images. It is kept."""
    if not (param := folder / f"{name}.param").exists():
        about = read_about(corpus, name)
        images = corpus / "images" / f"{about['images']}-calib"
        folder.mkdir(parents=True, exist_ok=True)
        quantize(model_file(corpus, name), images, preprocessing(about), output=param, **options)
    return param


def _load_transformer(settings: Settings, name: str) -> Model:
    case, folders = CASES[name], (settings.transformers, settings.corpus)
    graph = load_graph(path := settings.transformers / case.model)
    if not (param := settings.int8 / f"{name}.param").exists():
        data = samples_of(case, "calib", graph, *folders)
        quantize(path, data, output=param, target=settings.target)
    sample = samples_of(case, "eval", graph, *folders)[0]
    shapes = {blob: x.shape for blob, x in sample.items()}
    return Model(optimize(graph, input_shapes=shapes), load_graph(param), {}, sample)


def load_model(settings: Settings, name: str) -> Model:
    """A trained model, or a bare graph with seeded weights; and its default int8 form."""
    corpus = settings.corpus
    if name in TRANSFORMERS:
        return _load_transformer(settings, name)
    if model_folder(corpus, name).is_dir():
        graph = optimize(load_graph(model_file(corpus, name)))
        int8 = load_graph(quantized(corpus, name, settings.int8, target=settings.target))
        return Model(graph, int8, read_about(corpus, name))
    graph = read_param(corpus / "params" / f"{name}.param")
    fill_with_random_weights(graph)
    stated = json.loads((corpus / "params" / "about.json").read_text())[f"{name}.param"]
    if not (param := settings.int8 / f"{name}.param").exists():
        photos = sorted(corpus.glob("images/imagenet-calib/*.jpg"))[:24]
        scaled = Preprocessing(stated["shape"], norm=(1 / 255,))
        quantize(graph, photos, scaled, output=param, target=settings.target)
    return Model(graph, load_graph(param), {"shape": stated["shape"], "mean": 0, "norm": 1 / 255})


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
