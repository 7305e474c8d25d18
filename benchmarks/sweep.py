"""What each of `auto`'s constants is worth: the change in SQNR, in dB, with another value.

    python benchmarks/sweep.py CORPUS CLIP_WEIGHT=1 "ZEROS=(0, -127)" [--models NAME ...]

Half of the calibration images calibrate and the other half score, so that no constant is chosen
by the images of docs/accuracy.md.
"""

import argparse
import ast
import statistics
from pathlib import Path
from unittest import mock

from speed_models import TRAINED, model_file, preprocessing, print_head, print_row, read_about

from ncnnq.quant import compare, quantize
from ncnnq.quant.fitting import settings


def sqnr(corpus: Path, name: str) -> float:
    about, model = read_about(corpus, name), model_file(corpus, name)
    prepared = preprocessing(about)
    images = sorted(corpus.glob(f"images/{about['images']}-calib/*.jpg"))[:128]
    int8 = quantize(model, images[::2], prepared).graph
    return compare(model, int8, images[1::2], prepared, task="outputs").metrics["sqnr_db"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("changes", nargs="+", metavar="NAME=VALUE")
    parser.add_argument("--models", nargs="+", default=TRAINED)
    options = parser.parse_args()
    usual = {name: sqnr(options.corpus, name) for name in options.models}
    print_head("change", *usual, "mean")
    for change in options.changes:
        constant, _, value = change.partition("=")
        with mock.patch.object(settings, constant, ast.literal_eval(value)):
            gains = [sqnr(options.corpus, name) - before for name, before in usual.items()]
        print_row(change, *(f"{x:+.1f}" for x in (*gains, statistics.mean(gains))))


if __name__ == "__main__":
    main()
