"""Load plus first inference of ResNet-50, in a new process each time."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from speed_models import Settings, load_model, print_head, print_row

from ncnnq.runtime import write_ncnn

# The clock starts once NumPy is there, so each side's own imports count.
_SCRIPT = """
import sys, time, numpy as np
image, param = np.ones((3, 224, 224), np.float32), sys.argv[1]
started = time.perf_counter()
{}
print(time.perf_counter() - started)
"""
_NCNN = """
import ncnn
net = ncnn.Net()
net.opt.num_threads, net.opt.use_vulkan_compute = 2, False
net.load_param(param)
net.load_model(param.removesuffix("param") + "bin")
with net.create_extractor() as extractor:
    extractor.input(net.input_names()[0], ncnn.Mat(image))
    extractor.extract(net.output_names()[0])
"""
_OURS = """
from ncnnq.runtime import Net
net = Net.load(param, threads=2)
net.run({net.input_names[0]: image})
"""
_TURNS = 7


def _seconds(body: str, param: Path, cache: Path) -> float:
    command = [sys.executable, "-c", _SCRIPT.format(body), param]
    return float(subprocess.check_output(command, env=os.environ | {"NCNNQ_CACHE": str(cache)}))


def first_inference(settings: Settings) -> None:
    print_head("ms", "ncnn", "ncnnq, empty cache", "ncnnq, later")
    model = load_model(settings, "resnet50")
    for precision in ("int8", "float"):
        with tempfile.TemporaryDirectory() as folder:
            param = Path(folder, "model.param")
            write_ncnn(getattr(model, precision), param)
            turns = [
                [_seconds(body, param, Path(folder, f"cache{n}")) for body in (_NCNN, _OURS, _OURS)]
                for n in range(_TURNS)
            ]
        theirs, *ours = map(statistics.median, zip(*turns, strict=True))
        cells = (f"{seconds * 1e3:.0f} ({seconds / theirs:.2f}x)" for seconds in ours)
        print_row(precision, f"{theirs * 1e3:.0f}", *cells)
