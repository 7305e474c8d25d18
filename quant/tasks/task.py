"""What a task is: how one kind of model's outputs are read, scored and drawn."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from ...runtime.errors import DataError, ModelError
from ...runtime.files import StrPath
from ...runtime.formats.metadata import Metadata, read_metadata
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.preprocess.settings import Placement
from ..data.labels import read_names
from ..data.samples import Samples
from ..data.sources import Frame, ImageFile, first_picture
from ..parallel.mapping import Sample
from .metrics import Counts, Metric, Notice, Verdict, graded
from .pictures import input_picture
from .probes import Outputs, Probe, Size, input_size

Labels = StrPath | Sequence[Any] | None

# The score from which a box counts, unless the user gives another.
CONFIDENCE = 0.25


class TaskOptions:
    """What the user says about a model's outputs."""

    def __init__(
        self,
        task: str = "auto",
        names: StrPath | Sequence[str] | None = None,
        decoder: Any = None,
        anchors: Sequence[float] | None = None,
        confidence: float = CONFIDENCE,
    ) -> None:
        if not 0 < confidence < 1:
            raise DataError(f"the confidence must be between 0 and 1, not {confidence}")
        self.task, self.decoder, self.confidence = task, decoder, confidence
        self.names = read_names(names) if isinstance(names, str | os.PathLike) else [*(names or ())]
        self.anchors: list[float] = [] if anchors is None else np.ravel(anchors).tolist()


class TaskContext(NamedTuple):
    """What a task is made from."""

    graph: Graph
    samples: Samples
    probes: Sequence[Probe]
    options: TaskOptions
    labels: Labels = None

    @property
    def outputs(self) -> Outputs:
        """Those of one sample, for their shapes."""
        return self.probes[0].outputs

    @property
    def size(self) -> Size:
        return self.probes[0].size

    def values(self, name: str) -> list[Array]:
        """An output in each of the probed samples."""
        return [probe.outputs[name] for probe in self.probes]

    @property
    def metadata(self) -> Metadata:
        return read_metadata(self.graph.path)

    @property
    def model_names(self) -> list[str]:
        """The class names that the model states, if an output has one score or plane for each."""
        names = self.metadata.names
        counts = {max(x.shape) if x.squeeze().ndim < 2 else len(x) for x in self.outputs.values()}
        return list(names) if len(names) in counts else []

    @property
    def shapes(self) -> str:
        return ", ".join(f"{name} {array.shape}" for name, array in self.outputs.items())

    @property
    def labels_path(self) -> StrPath:
        if not isinstance(self.labels, str | os.PathLike):
            raise DataError("for this task, the labels must be given as a path")
        return self.labels

    def first_output(self, fits: Callable[[Array], bool], needs: str) -> str:
        for name, array in self.outputs.items():
            if fits(array):
                return name
        raise ModelError(f"this task needs {needs}, but the model gives {self.shapes}")


class SampleScore(NamedTuple):
    """What one sample showed. The report draws those with the most harm."""

    counts: Counts
    harm: float = 0
    note: str = ""


class Panel(NamedTuple):
    title: str
    picture: Image.Image | None = None
    lines: Sequence[str] = ()


class Task:
    """Any model: only the outputs' values are compared. Subclasses know what they mean."""

    name: ClassVar[str] = "outputs"
    details = ""

    def __init__(self, context: TaskContext) -> None:
        self.options, self.preprocessing = context.options, context.samples.preprocessing
        self.names = self.options.names
        # A task travels to Dask's workers, so it holds no frame's pixels.
        pictures = map(first_picture, context.samples.rows)
        self._places = [x.placement if isinstance(x, Frame) else x for x in pictures]

    @classmethod
    def suits(cls, context: TaskContext) -> bool:
        """Whether to choose this task for a model when the user names none."""
        return True

    def class_name(self, index: int) -> str:
        return self.names[index] if 0 <= index < len(self.names) else f"class {index}"

    def observe(self, sample: Sample, expected: Outputs, actual: Outputs) -> SampleScore:
        return SampleScore({})

    def metrics(self, counts: Counts) -> list[Metric]:
        return []

    def notices(self, counts: Counts) -> Iterable[Notice]:
        return ()

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        sqnr = metrics["sqnr_db"]
        error = 10 ** (-(sqnr.value or 0) / 20)
        sentence = (
            f"The int8 model's outputs are off by {error:.1%} of their size (an SQNR of {{}})."
        )
        return graded(sqnr, 20, 12, sentence)

    def describe(self, sample: Sample, outputs: Outputs, count: int | None) -> list[str]:
        """One model's result in words, with at most `count` entries or the usual number."""
        return [f"{name}: {_describe_array(array)}" for name, array in outputs.items()]

    def draw(self, sample: Sample, expected: Outputs, actual: Outputs) -> list[Panel]:
        return [
            Panel("input", self.picture(sample)),
            Panel("float", lines=self.describe(sample, expected, 5)),
            Panel("int8", lines=self.describe(sample, actual, 5)),
        ]

    def picture(self, sample: Sample) -> Image.Image | None:
        return input_picture(sample.inputs, self.preprocessing)

    def placement(self, sample: Sample) -> Placement:
        """Where the sample's picture lies in the input. An array is its own picture."""
        place = self._places[sample.position]
        if isinstance(place, ImageFile):
            return place.placement
        size = input_size(sample.inputs)
        return place or Placement(size, size, size, (0, 0))


def _describe_array(array: Array) -> str:
    shape = "x".join(map(str, array.shape))
    if not array.size:
        return shape
    return f"{shape}, from {array.min():.4g} to {array.max():.4g}, mean {array.mean():.4g}"


def are_shares(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)
