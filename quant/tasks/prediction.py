"""Running one model on some samples, and saying what it found."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...runtime.errors import DataError, counted
from ...runtime.graph import Graph
from ...runtime.net import Net
from ...runtime.threads import MAX_THREADS, thread_count
from ..data.samples import Samples
from ..parallel.mapping import Sample, map_samples
from . import choose_task
from .probes import Outputs, by_detail, run_probes
from .task import TaskContext, TaskOptions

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
    names: list[str] | None = None,
) -> Iterator[Prediction]:
    """Each sample's outputs, or those of `names`, with up to `count` results or a summary."""
    threads = thread_count(threads)
    net = Net(graph, min(threads, MAX_THREADS) if len(samples) == 1 else 1)
    probes = run_probes(samples, by_detail(samples), partial(net.run, outputs=names))
    task = choose_task(TaskContext(graph, samples, probes, options))
    known = {probe.position: probe.outputs for probe in probes}

    def run(sample: Sample) -> Prediction:
        outputs = known.get(sample.position) or net.run(sample.inputs, names)
        return Prediction(sample.name, outputs, task.describe(sample, outputs, count))

    return map_samples(run, samples, threads)


def array_paths(target: Path, samples: Samples, outputs: list[str]) -> list[dict[str, Path]]:
    """Where each sample's outputs go: in one .npy, or in a folder as SAMPLE.OUTPUT.npy."""
    if target.suffix.lower() == ".npy":
        if len(samples) * len(outputs) > 1:
            raise DataError(
                f"{target}: one .npy cannot hold {counted(len(outputs), 'output')} of "
                f"{counted(len(samples), 'sample')}. Name a folder."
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
