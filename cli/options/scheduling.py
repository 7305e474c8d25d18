"""The option that moves work to a Dask cluster."""

from typing import Annotated

import typer

SchedulerOption = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Run the samples on this Dask scheduler. Its workers need ncnnq, and the same files "
        "under the same paths.",
    ),
]
