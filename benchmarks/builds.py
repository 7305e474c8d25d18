"""Score the corpus's default int8 models in each installed build of ncnn, with its own defaults.

    python .ci/install_builds.py --all
    python benchmarks/builds.py CORPUS [--int8 FOLDER] [--models ...] [--builds PATTERN]

Each cell is the SQNR in dB of the worst output against float. `-` is a release that is older than
the file asks for. FOLDER keeps the models as NAME.param, and those in it are not made again.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from speed_models import TRAINED, print_head, print_row

from ncnnq.quant import quantize
from ncnnq.quant.analysis.metrics import decibels, energy
from ncnnq.quant.record import read_record, record_path
from ncnnq.runtime import ModelError, Net, load_graph
from ncnnq.runtime.execution.ncnn_wheel import Python, StockNet
from ncnnq.runtime.preprocess import Preprocessing

LAUNCHERS = Path(os.environ.get("NCNNQ_BUILDS", Path(__file__).parents[1] / ".builds")) / "bin"
Blobs = dict[str, np.ndarray]


def score(launcher: Path, param: Path, feeds: list[Blobs], expected: list[Blobs]) -> str:
    kind, release = launcher.name.split("-")
    if int(release) < (read_record(record_path(param)).oldest_release or 0):
        return "-"
    files = param.read_bytes(), param.with_suffix(".bin").read_bytes()
    python = Python([str(launcher.resolve())], {"OMP_THREAD_LIMIT": "1"})
    try:
        net = StockNet(
            load_graph(param), 1, {"use_vulkan_compute": kind == "vulkan"}, files, python
        )
        actual = [net.run(feed, expected[0]) for feed in feeds]
    except ModelError as error:
        return str(error)
    ratios = []
    for name in expected[0]:
        exact, found = (np.concatenate([y[name].ravel() for y in x]) for x in (expected, actual))
        ratios.append(decibels(energy(exact), energy(found - exact)))
    return f"{np.min(ratios):.1f}"


def print_model(corpus: Path, param: Path, launchers: list[Path], count: int) -> None:
    (folder,) = corpus.glob(f"m*/{param.stem}")
    about = json.loads((folder / "about.json").read_text())
    model = next(x for x in (folder / "model.param", folder / "model.onnx") if x.exists())
    settings = Preprocessing(**{key: about[key] for key in ("shape", "mean", "norm", "pixel")})
    images = corpus / "images" / about["images"]
    if not param.exists():
        quantize(model, f"{images}-calib", settings, output=param)
    files = sorted(Path(f"{images}-eval").glob("*.jpg"))[:count]
    feeds = [{about["inputs"][0]: settings.load(path)} for path in files]
    net = Net.load(model)
    expected = [net.run(feed, about["outputs"]) for feed in feeds]
    print_row(param.stem, *(score(launcher, param, feeds, expected) for launcher in launchers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--int8", type=Path, metavar="FOLDER")
    parser.add_argument("--models", nargs="+", default=TRAINED)
    parser.add_argument("--builds", default="*", metavar="PATTERN", help="such as 'a76-*'")
    parser.add_argument("--images", type=int, default=2)
    args = parser.parse_args()
    if not (launchers := sorted(LAUNCHERS.glob(args.builds))):
        parser.error("no such build is installed: run .ci/install_builds.py")
    print_head("SQNR, dB", *(launcher.name.replace("-", " ") for launcher in launchers))
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            param = Path(args.int8 or folder, f"{name}.param")
            print_model(args.corpus, param, launchers, args.images)


if __name__ == "__main__":
    main()
