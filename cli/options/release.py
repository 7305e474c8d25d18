"""The option that names the ncnn release to write for."""

from typing import Annotated

import typer

from ...runtime.compatibility.releases import DEFAULT_RELEASE

ReleaseOption = Annotated[
    str | None,
    typer.Option(
        "--ncnn",
        metavar="RELEASE",
        help="The ncnn that your app ships, such as 20240820, or latest. By default the files "
        f"run in the oldest that they can, and need {DEFAULT_RELEASE} only where that buys much.",
    ),
]


def needs_line(release: int) -> str:
    return f"ncnn: {release} or newer"
