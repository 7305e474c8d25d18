"""Score our int8 models as a phone runs them: in ncnn's AArch64 wheel, with its default fp16.

    python benchmarks/phone.py CORPUS --python "qemu-aarch64-static -L ROOT ROOT/usr/bin/python3"

`--python` starts an AArch64 Python that has numpy and ncnn, on a board or under emulation.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from speed_models import TRAINED, print_head, print_row, read_about

from ncnnq.quant import quantize
from ncnnq.runtime import Net
from ncnnq.runtime.preprocess import Preprocessing

# It prints the SQNR of the worst output.
SCORER = """
import sys, ncnn, numpy as np
stem, source, *outputs = sys.argv[1:]
arrays, net = dict(np.load(stem + ".npz")), ncnn.Net()
net.opt.num_threads, net.opt.use_vulkan_compute = 1, False
assert net.load_param(stem + ".param") == net.load_model(stem + ".bin") == 0
noise = dict.fromkeys(outputs, 0.0)
for index, image in enumerate(arrays[source]):
    with net.create_extractor() as extractor:
        extractor.input(source, ncnn.Mat(image).clone())
        for name in outputs:
            error = np.array(extractor.extract(name)[1]) - arrays[name][index]
            noise[name] += np.square(error, dtype="f8").sum()
print(np.min([10 * np.log10(np.square(arrays[x], dtype="f8").sum() / noise[x]) for x in outputs]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--python", required=True, type=shlex.split)
    parser.add_argument("--models", nargs="+", default=TRAINED)
    parser.add_argument("--images", type=int, default=16)
    args = parser.parse_args()
    print_head("SQNR, dB", "this machine", "AArch64, fp16", "change")
    for name in args.models:
        about, model = read_about(args.corpus, name), args.corpus / "models" / name / "model.param"
        settings = Preprocessing(**{key: about[key] for key in ("shape", "mean", "norm", "pixel")})
        images, (source,) = args.corpus / "images" / about["images"], about["inputs"]
        files = sorted(Path(f"{images}-eval").glob("*.jpg"))[: args.images]
        inputs = {source: np.stack([settings.load(path) for path in files])}
        expected = Net.load(model).run([{source: x} for x in inputs[source]], about["outputs"])
        outputs = {blob: np.stack([y[blob] for y in expected]) for blob in about["outputs"]}
        with tempfile.TemporaryDirectory() as folder:
            stem = Path(folder, "model")
            quantize(model, f"{images}-calib", settings, output=f"{stem}.param")
            np.savez(stem, **inputs, **outputs)
            here, there = (
                float(subprocess.check_output([*python, "-c", SCORER, stem, source, *outputs]))
                for python in ([sys.executable], args.python)
            )
        print_row(name, f"{here:.1f}", f"{there:.1f}", f"{there - here:+.1f}")


if __name__ == "__main__":
    main()
