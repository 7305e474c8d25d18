"""Quantize a trained ResNet-18 by plain KL and by `auto`, and compare both with the float model.

It downloads the weights, and writes everything else into demo_output/.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from huggingface_hub import hf_hub_download
from PIL import Image
from resnet18 import build_resnet18
from safetensors.numpy import load_file
from skimage import data

from ncnnq.runtime import write_ncnn

ROOT = Path(__file__).resolve().parents[1]
OUTPUT = Path("demo_output")
PICTURES = OUTPUT / "pictures"
REPORT = OUTPUT / "report.html"
CALIBRATION = "calibration_data/images.txt"
PRESET = ("--preset", "imagenet")


def run(program: str, *arguments: str | Path) -> None:
    """Show a command as a user would type it, and run it."""
    words = [str(argument) for argument in arguments]
    print(f"\n$ {shlex.join([program, *words])}", flush=True)
    if status := subprocess.call([Path(sysconfig.get_path("scripts"), program), *words]):
        sys.exit(status)


def save_test_pictures() -> None:
    """Photos that calibration does not see, each whole and as four corner crops."""
    photos = {
        "cat": data.chelsea(),
        "clock": data.clock(),
        "gravel": data.gravel(),
        "motorcycle": data.stereo_motorcycle()[0],
        "retina": data.retina(),
    }
    PICTURES.mkdir(parents=True, exist_ok=True)
    for name, pixels in photos.items():
        height, width = (side * 3 // 4 for side in pixels.shape[:2])
        rows, columns = (slice(height), slice(-height, None)), (slice(width), slice(-width, None))
        views = [pixels, *(pixels[row, column] for row in rows for column in columns)]
        for number, view in enumerate(views):
            Image.fromarray(view).save(PICTURES / f"{name}-{number}.jpg", quality=92)


def main() -> None:
    os.chdir(ROOT)
    save_test_pictures()
    model, kl, auto = (OUTPUT / f"resnet18{kind}.param" for kind in ("", "-kl", "-auto"))
    print("Building the float model from timm/resnet18.a1_in1k", flush=True)
    tensors = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    write_ncnn(build_resnet18(tensors), model)

    files, table = (model, model.with_suffix(".bin")), kl.with_suffix(".table")
    run("ncnn2table", *files, CALIBRATION, table, "preset=imagenet", "method=kl")
    run("ncnn2int8", *files, kl, kl.with_suffix(".bin"), table)
    run("ncnnq", "quantize", model, "--data", CALIBRATION, *PRESET, "-o", auto)
    run("ncnnq", "compare", model, kl, "--data", PICTURES, *PRESET)
    run("ncnnq", "compare", model, auto, "--data", PICTURES, "--html", REPORT)
    print(f"\nOpen the report in a browser: {REPORT.resolve().as_uri()}")


if __name__ == "__main__":
    main()
