"""Accuracy and speed of transformers and a vocoder in stock ncnn, with default settings.

    python benchmarks/sequence_models.py MODELS CORPUS WORK [--only NAME ...] [--time] [--old BIN]

MODELS holds the exported models under the paths of `CASES`, and calib/ and eval/ samples for those
that take no pictures. Files in WORK are used again: delete them to quantize anew. BIN is the folder
with the onnx2ncnn of ncnnq 0.1.0, whose float conversion is then timed too.
"""

import argparse
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import ncnn
import numpy as np

from ncnnq.quant import quantize
from ncnnq.quant.analysis.costs import weight_count
from ncnnq.quant.data.samples import Samples, open_samples
from ncnnq.quant.optimize import optimize
from ncnnq.runtime import Net, load_graph, write_ncnn
from ncnnq.runtime.execution.ncnn_wheel import StockNet
from ncnnq.runtime.graph import Graph
from ncnnq.runtime.layer import Array
from ncnnq.runtime.preprocess import Preprocessing

IMAGENET = Preprocessing(mean=(123.675, 116.28, 103.53), norm=(1 / 58.395, 1 / 57.12, 1 / 57.375))
ROUNDS = 5


class Case(NamedTuple):
    model: str
    # The folder with calib/ and eval/. None stands for the corpus's ImageNet pictures.
    samples: str | None = None
    most_scored: int = 400


CASES = {
    "deit": Case("deit_tiny.onnx"),
    "dinov2": Case("dinov2_s.onnx", most_scored=40),
    "minilm": Case("minilm/model.onnx", "minilm"),
    "whisper-onnx": Case("whisper_tiny_encoder.onnx", "whisper_encoder"),
    "whisper-pnnx": Case("whisper_encoder/encoder.pnnx.param", "whisper_encoder"),
    "whisper-ncnn": Case("whisper_encoder/encoder.ncnn.param", "whisper_encoder"),
    "whisper-decoder": Case("whisper_decoder/decoder_kv.param", "whisper_decoder"),
    "piper": Case("piper/model.param", "piper"),
}


def samples_of(case: Case, part: str, graph: Graph, models: Path, corpus: Path) -> Samples:
    if case.samples:
        return open_samples(models / case.samples / part, graph)
    return open_samples(corpus / "images" / f"imagenet-{part}", graph, IMAGENET)


class Decoder:
    """Whisper's decoder in stock ncnn, a token at a time. Its caches must stay ncnn's own Mats."""

    def __init__(self, param: Path, caches: list[str]) -> None:
        self.net, self.caches = ncnn.Net(), caches
        self.net.opt.num_threads, self.net.opt.use_vulkan_compute = 1, False
        self.net.load_param(str(param))
        self.net.load_model(str(param.with_suffix(".bin")))

    def run(self, inputs: dict[str, Array], outputs: list[str]) -> dict[str, Array]:
        ids, positions = (inputs[name].astype(np.int32) for name in ("in0", "in1"))
        feeds, rows = {"in2": ncnn.Mat(inputs["in2"]).clone()}, []
        for step in range(len(ids)):
            arrays = {"in0": ids[step : step + 1], "in1": positions[step : step + 1]}
            arrays["in3"] = np.zeros((1, step + 1), np.float32)
            feeds |= {name: ncnn.Mat(x).clone() for name, x in arrays.items()}
            extractor = self.net.create_extractor()
            for name, mat in feeds.items():
                extractor.input(name, mat)
            feeds |= {name: extractor.extract(f"out_{name}", 1)[1] for name in self.caches}
            rows.append(np.array(extractor.extract(outputs[0])[1]))
        return {outputs[0]: np.vstack(rows)}

    def time(self, inputs: dict[str, Array]) -> float:
        """For each token."""
        started = time.perf_counter()
        self.run(inputs, ["out0"])
        return (time.perf_counter() - started) / len(inputs["in0"])


def stock_net(param: Path) -> StockNet | Decoder:
    graph = load_graph(param)
    return Decoder(param, graph.cache_names) if graph.cache_names else StockNet(graph)


def accuracy(graph: Graph, param: Path, samples: Samples) -> str:
    """Cosines are those of each token, or of the one vector."""
    exact, stock, outputs = Net(graph, threads=1), stock_net(param), graph.result_names[:1]
    signal = noise = 0.0
    cosines, agreements = [], []
    for inputs in map(samples.__getitem__, range(len(samples))):
        a, b = (net.run(inputs, outputs)[outputs[0]].astype(float) for net in (exact, stock))
        signal, noise = signal + np.square(a).sum(), noise + np.square(a - b).sum()
        lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
        cosines.append(np.mean((a * b).sum(axis=-1) / lengths))
        agreements.append(np.mean(a.argmax(axis=-1) == b.argmax(axis=-1)))
    int8 = load_graph(param)
    share = sum(weight_count(x) for x in int8 if x.is_int8) / sum(map(weight_count, int8))
    return (
        f"{10 * np.log10(signal / noise):.1f} dB, cosine {np.mean(cosines):.4f}, "
        f"same top-1 {np.mean(agreements):.2%} of {len(samples)}, {share:.1%} of weights in int8"
    )


def old_conversion(tools: Path, model: Path, param: Path) -> Path | None:
    if not param.exists() and model.suffix == ".onnx":
        command = [tools / "onnx2ncnn", model, param, param.with_suffix(".bin")]
        subprocess.run(command, capture_output=True, check=False)
    return param if param.exists() else None


def times(files: dict[str, Path], inputs: dict[str, Array]) -> str:
    """The best of a few rounds, in each of which every file runs once."""
    nets = {name: stock_net(path) for name, path in files.items()}
    rounds = [[net.time(inputs) for net in nets.values()] for _ in range(ROUNDS)]
    best = dict(zip(nets, np.min(rounds, axis=0), strict=True))
    return ", ".join(
        f"{name} {x * 1e3:.1f} ms ({x / best['int8']:.2f}x)" for name, x in best.items()
    )


def run(name: str, case: Case, args: argparse.Namespace) -> str:
    model, param = args.models / case.model, args.work / f"{name}.{args.target}.param"
    graph = load_graph(model)
    if not param.exists():
        data = samples_of(case, "calib", graph, args.models, args.corpus)
        quantize(model, data, output=param, target=args.target, threads=args.threads)
    unseen = samples_of(case, "eval", graph, args.models, args.corpus)[: case.most_scored]
    if not args.time:
        size = param.with_suffix(".bin").stat().st_size
        return f"{accuracy(graph, param, unseen)}, {size / 1e6:.1f} MB"
    files = {"int8": param, "float": args.work / f"{name}.float.param"}
    if not files["float"].exists():
        shapes = {blob: x.shape for blob, x in unseen[0].items()}
        write_ncnn(optimize(graph, input_shapes=shapes), files["float"])
    if args.old and (old := old_conversion(args.old, model, args.work / f"{name}.old.param")):
        files["0.1.0's float"] = old
    return times(files, unseen[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("models", "corpus", "work"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--time", action="store_true", help="times in place of accuracy")
    parser.add_argument("--old", type=Path, metavar="BIN")
    parser.add_argument("--target", default="arm")
    parser.add_argument("--threads", type=int, help="for quantizing; models run on one")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        print(f"{name}: {run(name, CASES[name], args)}", flush=True)


if __name__ == "__main__":
    main()
