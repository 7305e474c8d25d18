"""Makes the tables of docs/accuracy.md. Stock ncnn runs every model that is scored.

    python benchmarks/accuracy.py TABLE CORPUS SCORE.py UPSTREAM

CORPUS holds models/NAME/{model.param,model.bin,about.json} and images/SET-{calib,eval}. SCORE.py
is a scorer that shares no code with ncnnq. UPSTREAM holds ncnn's ncnn2table and ncnn2int8.
"""

import argparse
import itertools
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from box_recall import DECODERS, box_recall
from PIL import Image
from speed_models import TRAINED
from text_accuracy import DETECTORS, RECOGNISERS, changed_characters, mask_iou

from ncnnq.quant import quantize
from ncnnq.quant.techniques import TECHNIQUES
from ncnnq.runtime.preprocess import Preprocessing

OUR_TOOLS = Path(sys.executable).parent
# These do nothing in a convolutional network.
FOR_TOKENS = ("smoothing", "column-scales", "split-attention")


@dataclass
class Case:
    """One model, and the ways to quantize it. Each gives the .param that it wrote."""

    name: str
    options: argparse.Namespace
    work: Path

    def __post_init__(self) -> None:
        self.folder: Path = self.options.corpus / "models" / self.name
        self.files = [self.folder / "model.param", self.folder / "model.bin"]
        self.about = json.loads((self.folder / "about.json").read_text())
        self.images = self.options.corpus / "images" / (self.about["images"] or "coco")
        self.calibration = sorted(Path(f"{self.images}-calib").glob("*.jpg"))[: self.options.images]
        self.listing = self.work / f"{self.name}.txt"
        self.listing.write_text("".join(f"{path.resolve()}\n" for path in self.calibration))
        self.settings = {key: self.about[key] for key in ("shape", "mean", "norm", "pixel")}

    def _texts(self) -> dict[str, str]:
        return {
            key: value if isinstance(value, str) else ",".join(map(str, value))
            for key, value in self.settings.items()
        }

    def ours(self) -> Path:
        param = self.work / f"{self.name}.ours.param"
        options = [f"--{key}={value}" for key, value in self._texts().items()]
        options += ["--data", str(self.listing), f"--threads={self.options.threads}"]
        run(OUR_TOOLS / "ncnnq", "quantize", self.files[0], "-o", param, *options)
        return param

    def without(self, techniques: Sequence[str]) -> Path:
        param = self.work / f"{self.name}.without.param"
        arguments = (self.files[0], self.calibration, Preprocessing(**self.settings))
        quantize(*arguments, output=param, threads=self.options.threads, without=techniques)
        return param

    def table(self, tools: Path, method: str) -> Path:
        table = self.work / f"{self.name}.{method}.table"
        keys = [f"{k}={v if k == 'pixel' else f'[{v}]'}" for k, v in self._texts().items()]
        keys += [f"method={method}", f"thread={self.options.threads}"]
        run(tools / "ncnn2table", *self.files, self.listing, table, *keys)
        return table

    def converted(self, table: Path) -> Path:
        """Every table goes through upstream's converter, ours too."""
        outputs = [table.with_suffix(".param"), table.with_suffix(".bin")]
        run(self.options.upstream / "ncnn2int8", *self.files, *outputs, table)
        return outputs[0]

    def upstream(self, method: str) -> Path:
        return self.converted(self.table(self.options.upstream, method))

    def score(self, param: Path) -> dict[str, float]:
        return self.options.scorer["score"](self.folder, param)


def run(*command: Any) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")


def print_table(
    header: Sequence[str],
    rows: Iterable[tuple[str, Sequence[float]]],
    digits: int = 1,
) -> None:
    def line(cells: Iterable[Any]) -> None:
        texts = (cell if isinstance(cell, str) else f"{cell:.{digits}f}" for cell in cells)
        print(f"| {' | '.join(texts)} |", flush=True)

    line(["model", *header])
    line(["---", *["---:"] * len(header)])
    seen = []
    for name, values in rows:
        line([name, *values])
        seen.append(values)
    line(["mean", *map(statistics.mean, zip(*seen, strict=True))])
    print()


def accuracy(cases: Sequence[Case]) -> None:
    columns = ["quantize", "table only", "upstream kl", "upstream aciq"]
    classifiers = []

    def row(case: Case) -> tuple[str, list[float]]:
        table_only = case.converted(case.table(OUR_TOOLS, "auto"))
        params = [case.ours(), table_only, case.upstream("kl"), case.upstream("aciq")]
        ours, table, *_ = scores = list(map(case.score, params))
        if "agreement" in ours:
            top1 = [score["top1_int8"] for score in scores]
            classifiers.append((case.name, [ours["top1_float"], *top1, ours["agreement"]]))
        sizes = [param.with_suffix(".bin").stat().st_size for param in params]
        shares = [100 * ours["int8_macs"], 100 * table["int8_macs"], 100 * sizes[0] / sizes[2]]
        return case.name, [*(score["sqnr_db"] for score in scores), *shares]

    print_table([*columns, "int8 %", "int8 %, table", "size, % of upstream's"], map(row, cases))
    if classifiers:
        print_table(["float", *columns, "agreement of quantize"], classifiers, digits=2)


def techniques(cases: Sequence[Case]) -> None:
    """The SQNR with all techniques, then its change without each.

    Mixed precision would make up for what is missing, so it is off while the others are tried.
    """
    *others, mixed = (x.name for x in TECHNIQUES if x.name not in FOR_TOKENS)

    def row(case: Case) -> tuple[str, list[float]]:
        def sqnr(*off: str) -> float:
            return case.score(case.without(off))["sqnr_db"]

        base = sqnr(mixed)
        return case.name, [base, *(base - sqnr(mixed, x) for x in others), sqnr() - base]

    print_table(["all int8", *others, mixed], map(row, cases))


def narrow(cases: Sequence[Case]) -> None:
    """Calibrated on 24 pictures that are too alike, and scored on ordinary ones."""
    changes: dict[str, Callable[[Image.Image, Image.Image, int], Image.Image]] = {
        "grey": lambda picture, *_: picture.convert("L"),
        "dull": lambda picture, *_: picture.point(lambda value: value // 4 + 96),
        "pan": lambda _, first, n: first.crop((n, 0, n + first.width * 3 // 4, first.height)),
    }

    def row(case: Case) -> tuple[str, list[float]]:
        pictures, scores = [Image.open(x).convert("RGB") for x in case.calibration[:24]], []
        for change, method in itertools.product(changes.values(), ("auto", "minmax")):
            data = [change(picture, pictures[0], n) for n, picture in enumerate(pictures)]
            param = case.work / "narrow.param"
            options = {"output": param, "method": method, "threads": case.options.threads}
            quantize(case.files[0], data, Preprocessing(**case.settings), **options)
            scores.append(case.score(param)["sqnr_db"])
        return case.name, scores

    print_table([x for name in changes for x in (f"{name}: auto", "minmax")], map(row, cases))


def boxes(cases: Sequence[Case]) -> None:
    def row(case: Case) -> tuple[str, list[float]]:
        files = sorted(Path(f"{case.images}-eval").glob("*.jpg"))
        count, recall = box_recall(case.name, case.about, case.files[0], case.ours(), files)
        return case.name, [count, 100 * recall]

    print_table(["confident boxes in float", "found again, %"], map(row, cases))


def text(cases: Sequence[Case]) -> None:
    for names, measure, title in (
        (RECOGNISERS, changed_characters, "characters that differ, %"),
        (DETECTORS, mask_iou, "IoU of the masks, %"),
    ):
        rows = [
            (case.name, [100 * x for x in measure(case.folder, case.about, case.options.threads)])
            for case in cases
            if case.name in names
        ]
        if rows:
            print_table([title, "int8 %"], rows, digits=2)


def main() -> None:
    jobs = {job.__name__: job for job in (accuracy, narrow, techniques, boxes, text)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=jobs)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("scorer", type=runpy.run_path)
    parser.add_argument("upstream", type=Path)
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--images", type=int, help="calibrate on only this many")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    usual = {"boxes": list(DECODERS), "text": [*RECOGNISERS, *DETECTORS]}
    names = options.models or usual.get(options.table, TRAINED)
    with tempfile.TemporaryDirectory() as work:
        jobs[options.table]([Case(name, options, Path(work)) for name in names])


if __name__ == "__main__":
    main()
