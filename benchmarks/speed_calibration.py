"""`ncnn2table method=kl` and the default `quantize`, as whole processes."""

import itertools
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from speed_models import TRAINED, Settings, print_head, print_row, print_summary, read_about

SCRIPTS = Path(sysconfig.get_path("scripts"))
TABLE, QUANTIZE = SCRIPTS / "ncnn2table", SCRIPTS / "ncnnq"
# A child's peak memory starts at its parent's, so a small process starts the one that is measured.
_MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _full_size_images(corpus: Path, count: int, folder: str) -> list[Path]:
    """Copies of the COCO pictures. Each has a name of its own, so that none is decoded less."""
    originals = itertools.cycle(sorted(corpus.glob("images/coco-*/*.jpg")))
    return [shutil.copy(next(originals), Path(folder, f"{n}.jpg")) for n in range(count)]


def calibrate(program: Path, corpus: Path, name: str, images: Sequence[Path]) -> tuple[float, int]:
    """The seconds and the peak memory in MB."""
    about, model = read_about(corpus, name), corpus / "models" / name / "model.param"
    lists = {key: ",".join(map(str, about[key])) for key in ("mean", "norm", "shape")}
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "images.txt")
        listing.write_text("".join(f"{path.resolve()}\n" for path in images))
        if program == QUANTIZE:
            words = ["quantize", model, "--data", listing, "-o", Path(folder, "out.param")]
            words += [f"--{key}={text}" for key, text in lists.items()]
            words += [f"--pixel={about['pixel']}", "--threads=2"]
        else:
            words = [model, model.with_suffix(".bin"), listing, Path(folder, "out.table")]
            words += [f"{key}=[{text}]" for key, text in lists.items()]
            words += [f"pixel={about['pixel']}", "thread=2", "method=kl"]
        command = [sys.executable, "-c", _MEASURE, program, *words]
        seconds, kilobytes = subprocess.check_output(command).split()
    return float(seconds), int(kilobytes) // 1024


def against_upstream(settings: Settings) -> None:
    ours = ["`ncnn2table`", "`quantize`"]
    print_head("seconds", "upstream, 600 JPEGs", *ours, "upstream, own set", *ours)
    corpus, ratios = settings.corpus, []
    with tempfile.TemporaryDirectory() as folder:
        full_size = _full_size_images(corpus, 600, folder)
        for name in (name for name in settings.models if name in TRAINED):
            own = sorted(corpus.glob(f"images/{read_about(corpus, name)['images']}-calib/*.jpg"))
            # Fills the kernel cache, and the system's cache of the model's files.
            for program in (TABLE, QUANTIZE):
                calibrate(program, corpus, name, own)
            cells, row = [], []
            for images in (full_size, own):
                programs = (settings.ncnn2table, TABLE, QUANTIZE)
                theirs, *times = (calibrate(x, corpus, name, images)[0] for x in programs)
                cells += [f"{theirs:.3g}", *(f"{x:.3g} = {theirs / x:.2f}x" for x in times)]
                row += [1, *(theirs / x for x in times)]
            ratios.append(row)
            print_row(name, *cells)
    print_summary(zip(*ratios, strict=True))


def scaling(settings: Settings) -> None:
    print_head("images (mobilenetv2)", "seconds", "peak MB")
    with tempfile.TemporaryDirectory() as folder:
        images = _full_size_images(settings.corpus, 5000, folder)
        for count in (500, 1000, 2500, 5000):
            seconds, megabytes = calibrate(TABLE, settings.corpus, "mobilenetv2", images[:count])
            print_row(count, f"{seconds:.1f}", megabytes)
