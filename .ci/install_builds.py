"""Fetch other builds of ncnn for the tests: old releases, ARM under qemu, and Vulkan in software.

    python .ci/install_builds.py [--all | KIND-RELEASE ...]

Each becomes a script, such as .builds/bin/a76-20240410, that starts a Python with that wheel.
Nothing is installed outside .builds, or $NCNNQ_BUILDS. ARM and Vulkan need Debian 12 on x86-64.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

HOME = Path(os.environ.get("NCNNQ_BUILDS", Path(__file__).parents[1] / ".builds")).resolve()
FOR_CI = ["a76-20240410", "x86-20240820", "vulkan-20240820", "vulkan-20261020"]
OTHERS = [
    *("x86-20230816", "x86-20261020", "vulkan-20250503", "vulkan-20260526"),
    *("a76-20240102", "a76-20240820", "a76-20241226", "a76-20261020"),
    *("a53-20261020", "armv7-20261020"),
]
# Debian 12's.
ARM_PYTHON = "3.11"


class Arm(NamedTuple):
    debian_name: str
    wheel_name: str
    qemu_name: str
    cpu: str


ARMS = {
    "a76": Arm("arm64", "aarch64", "aarch64", "cortex-a76"),
    "a53": Arm("arm64", "aarch64", "aarch64", "cortex-a53"),
    "armv7": Arm("armhf", "armv7l", "arm", "cortex-a15"),
}


def unpack_debian(name: str, architecture: str, packages: list[str]) -> Path:
    """The packages and all that they need, by an apt whose state lies in HOME, without root."""
    root, state = HOME / name, HOME / f"apt-{architecture}"
    if root.exists():
        return root
    is_new, archives = not (state / "status").exists(), HOME / f"{name}.debs"
    for folder in (state / "lists", archives):
        (folder / "partial").mkdir(parents=True, exist_ok=True)
    apt = ["apt-get", "-qq", f"-oDir::State={state}", f"-oDir::State::status={state}/status"]
    apt += [f"-oDir::Cache={state}", f"-oDir::Cache::archives={archives}"]
    apt += [f"-oAPT::Architecture={architecture}", f"-oAPT::Architectures={architecture}"]
    if is_new:
        subprocess.run([*apt, "update", "--error-on=any"], check=True)
        (state / "status").touch()
    subprocess.run([*apt, "install", "-dy", "--no-install-recommends", *packages], check=True)
    unfinished = root.with_name(f"{name}.part")
    for archive in archives.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", archive, unfinished], check=True)
        archive.unlink()
    return unfinished.rename(root)


def unpack_wheel(release: str, arm: Arm | None = None) -> Path:
    folder = HOME / f"ncnn-{release}-{arm.wheel_name if arm else 'host'}"
    if folder.exists():
        return folder
    unfinished = folder.with_name(f"{folder.name}.part")
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    if arm:
        pip += [f"--platform=manylinux{x}_{arm.wheel_name}" for x in ("2014", "_2_28", "_2_31")]
        pip += [f"--python-version={ARM_PYTHON}"]
    subprocess.run([*pip, f"--dest={unfinished}", f"ncnn==1.0.{release}"], check=True)
    with zipfile.ZipFile(next(unfinished.glob("*.whl"))) as wheel:
        wheel.extractall(unfinished)
    return unfinished.rename(folder)


def vulkan_environment() -> dict[str, Path]:
    root = unpack_debian("mesa", "amd64", ["mesa-vulkan-drivers", "libvulkan1"])
    libraries, manifest = root / "usr/lib/x86_64-linux-gnu", root / "lavapipe.json"
    driver = {"library_path": f"{libraries}/libvulkan_lvp.so", "api_version": "1.1.0"}
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    caches = dict.fromkeys(("XDG_CACHE_HOME", "XDG_RUNTIME_DIR"), HOME)
    return {"LD_LIBRARY_PATH": libraries, "VK_ICD_FILENAMES": manifest, **caches}


def emulated_python(arm: Arm, root: Path) -> str:
    """$QEMU can name another emulator, such as one with a plugin."""
    qemu = unpack_debian("qemu", "amd64", ["qemu-user-static"])
    default = shlex.quote(f"{qemu}/usr/bin/qemu-{arm.qemu_name}-static")
    arguments = ["-cpu", arm.cpu, "-L", str(root), f"{root}/usr/bin/python{ARM_PYTHON}"]
    return f"${{QEMU:-{default}}} {shlex.join(arguments)}"


def install(build: str) -> None:
    kind, _, release = build.partition("-")
    arm, command = ARMS.get(kind), shlex.quote(sys.executable)
    environment = {"PYTHONPATH": unpack_wheel(release, arm)}
    if arm:
        python = [f"python{ARM_PYTHON}-minimal", f"libpython{ARM_PYTHON}-stdlib"]
        root = unpack_debian(arm.debian_name, arm.debian_name, [*python, "libgomp1", "libstdc++6"])
        environment["PYTHONHOME"], command = root / "usr", emulated_python(arm, root)
    elif kind == "vulkan":
        environment |= vulkan_environment()
    exports = "".join(f"export {key}={shlex.quote(str(x))}\n" for key, x in environment.items())
    script = f'#!/bin/sh\n{exports}exec {command} -S "$@"\n'
    # Without a driver, ncnn would quietly take the CPU.
    status = "not ncnn.get_gpu_count()" if kind == "vulkan" else "0"
    trial = f"import ncnn, os; os._exit({status})"
    subprocess.run(["sh", "-c", script, build, "-c", trial], check=True, capture_output=True)
    launcher = HOME / "bin" / build
    launcher.parent.mkdir(exist_ok=True)
    launcher.write_text(script)
    launcher.chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("builds", nargs="*", default=FOR_CI, help="x86, vulkan, a76, a53 or armv7")
    parser.add_argument("--all", action="store_true", help="the 14 of docs/ncnn-builds.md")
    args, failed = parser.parse_args(), False
    for build in FOR_CI + OTHERS if args.all else args.builds:
        if build.partition("-")[0] not in ("x86", "vulkan", *ARMS):
            parser.error(f"a build is named like {FOR_CI[0]}, not {build}")
        try:
            install(build)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"{build} cannot be installed: {error}", file=sys.stderr)
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
