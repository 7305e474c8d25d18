"""The systems that an object can be written for."""

import platform
import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..errors import DataError, choose
from ..kernels.target import TARGETS, Target


class Platform(NamedTuple):
    name: str
    triple: str
    family: Literal["x86", "arm"]
    system: Literal["linux", "apple", "windows"]

    @property
    def baseline(self) -> Target:
        """What every CPU of the platform runs."""
        return TARGETS["neon" if self.family == "arm" else "portable"]._replace(family=self.family)

    def targets(self, names: Sequence[str] = ()) -> list[Target]:
        """The named instruction sets, or else all that it has. The best comes first."""
        own = {
            name: target
            for name, target in TARGETS.items()
            if target.family == self.family or name == self.baseline.name
        }
        wanted = {choose(f"an instruction set of {self.name}", name, own) for name in names}
        return [target for name, target in own.items() if name in wanted or not wanted]


PLATFORMS = {
    entry.name: entry
    for entry in (
        Platform("linux-x86_64", "x86_64-unknown-linux-gnu", "x86", "linux"),
        # Microsoft's linker takes these objects too, whereas MinGW lacks symbols that MSVC's use.
        Platform("windows-x86_64", "x86_64-w64-windows-gnu", "x86", "windows"),
        Platform("android-x86_64", "x86_64-unknown-linux-android21", "x86", "linux"),
        Platform("linux-arm64", "aarch64-unknown-linux-gnu", "arm", "linux"),
        Platform("android-arm64", "aarch64-unknown-linux-android21", "arm", "linux"),
        Platform("macos-arm64", "arm64-apple-macosx11.0.0", "arm", "apple"),
        Platform("ios-arm64", "arm64-apple-ios13.0.0", "arm", "apple"),
        Platform("ios-simulator-arm64", "arm64-apple-ios14.0.0-simulator", "arm", "apple"),
    )
}


def find_platform(name: str | None) -> Platform:
    """The platform of this name, or for None this machine's."""
    if name is not None:
        return PLATFORMS[choose("the platform", name, PLATFORMS)]
    system = {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)
    machine = platform.machine().lower()
    name = f"{system}-" + {"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine)
    if name not in PLATFORMS:
        raise DataError(f"this machine is {name}: give one of {', '.join(PLATFORMS)} as --platform")
    return PLATFORMS[name]
