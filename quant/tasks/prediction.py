"""Running one model on some samples, and saying what it found."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...runtime.errors import DataError
from ...runtime.graph import Graph
from ...runtime.net import Net
from ...runtime.threads import MAX_THREADS, thread_count
from ..data.samples import Samples
from ..parallel.mapping import map_samples
from . import choose_task
from .task import Outputs, TaskContext, TaskOptions

_UNSAFE_IN_NAMES = dict.fromkeys(map(ord, '<>:"/\\|?*'), "_")


class Prediction(NamedTuple):
    name: str
    outputs: Outputs
    lines: list[str]


def predict(
    graph: Graph,
    samples: Samples,
    options: TaskOptions,
    count: int | None,
    threads: int | None = None,
) -> Iterator[Prediction]:
    """Each sample's outputs, with up to `count` classes or boxes, or else a summary."""
    threads = thread_count(threads)
    net = Net(graph, min(threads, MAX_THREADS) if len(samples) == 1 else 1)
    task = None
    for sample, outputs in map_samples(lambda x: (x, net.run(x.inputs)), samples, threads):
        task = task or choose_task(TaskContext(graph, samples, sample.inputs, outputs, options))
        yield Prediction(sample.name, outputs, task.describe(sample, outputs, count))


def array_paths(target: Path, samples: Samples, outputs: list[str]) -> list[dict[str, Path]]:
    """Where each sample's outputs go: in one .npy, or in a folder as SAMPLE.OUTPUT.npy."""
    if target.suffix.lower() == ".npy":
        if len(samples) * len(outputs) > 1:
            raise DataError(
                f"{target}: one .npy cannot hold {len(outputs)} output(s) of {len(samples)} "
                "sample(s). Name a folder."
            )
        return [{outputs[0]: target}]
    stems = _distinct([(samples.path(i) or Path("sample")).stem for i in range(len(samples))])
    labels = dict(zip(outputs, _distinct(outputs), strict=True))
    return [{name: target / f"{stem}.{labels[name]}.npy" for name in outputs} for stem in stems]


def _distinct(names: list[str]) -> list[str]:
    """The names as parts of file names. If any two would be alike, all are numbered."""
    safe = [name.translate(_UNSAFE_IN_NAMES)[-100:] for name in names]
    if len({name.lower() for name in safe}) == len(safe):
        return safe
    return [f"{number}-{name}" for number, name in enumerate(safe)]
