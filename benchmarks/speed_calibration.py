"""`ncnn2table method=kl` as a whole process."""

import itertools
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from speed_models import (
    TRAINED,
    Settings,
    print_head,
    print_row,
    print_summary,
    read_about,
    versus,
)

OURS = Path(sysconfig.get_path("scripts"), "ncnn2table")
COUNTS_AND_TURNS = {64: 1, 600: 1}
# A child's peak memory starts at its parent's, so a small process starts the one that is measured.
_MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _images(corpus: Path) -> list[Path]:
    """600 full-size JPEGs: the COCO pictures, over and over."""
    return list(itertools.islice(itertools.cycle(sorted(corpus.glob("images/coco-*/*.jpg"))), 600))


def calibrate(program: Path, corpus: Path, name: str, images: Sequence[Path]) -> tuple[float, int]:
    """The seconds and the peak memory in MB."""
    about, model = read_about(corpus, name), corpus / "models" / name / "model.param"
    options = [f"{key}=[{','.join(map(str, about[key]))}]" for key in ("mean", "norm", "shape")]
    options += [f"pixel={about['pixel']}", "thread=2", "method=kl"]
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "images.txt")
        listing.write_text("".join(f"{path.resolve()}\n" for path in images))
        files = [model, model.with_suffix(".bin"), listing, Path(folder, "out.table")]
        command = [sys.executable, "-c", _MEASURE, program, *files, *options]
        seconds, kilobytes = subprocess.check_output(command).split()
    return float(seconds), int(kilobytes) // 1024


def against_upstream(settings: Settings) -> None:
    print_head("seconds: upstream / ncnnq", *(f"{count} images" for count in COUNTS_AND_TURNS))
    images, ratios = _images(settings.corpus), defaultdict(list)
    for name in (name for name in settings.models if name in TRAINED):
        # Fills the kernel cache, and the system's cache of the model's files.
        calibrate(OURS, settings.corpus, name, images[:2])
        cells = []
        for count, turns in COUNTS_AND_TURNS.items():
            times = [
                [calibrate(program, settings.corpus, name, images[:count])[0] for program in pair]
                for pair in [(settings.ncnn2table, OURS)] * turns
            ]
            theirs, ours = map(statistics.median, zip(*times, strict=True))
            ratios[count].append(theirs / ours)
            cells.append(versus(theirs, ours, unit=1))
        print_row(name, *cells)
    print_summary(ratios.values())


def scaling(settings: Settings) -> None:
    print_head("images (mobilenetv2)", "seconds", "peak MB")
    for count in (500, 1000, 2500, 5000):
        images = list(itertools.islice(itertools.cycle(_images(settings.corpus)), count))
        seconds, megabytes = calibrate(OURS, settings.corpus, "mobilenetv2", images)
        print_row(count, f"{seconds:.1f}", megabytes)
