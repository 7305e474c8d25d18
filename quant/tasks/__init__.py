"""The kinds of model that `compare` and `run` understand."""

from ...runtime.errors import DataError, choose
from .classification import Classification
from .detection.decoders import find_decoder
from .detection.extras import Instances, Pose, RotatedBoxes
from .detection.objects import Detection
from .embedding import Embedding
from .image import ImageToImage
from .language import Language
from .segmentation import Segmentation
from .task import Task, TaskContext
from .text import Text

# A model that is no detector has the first of these that suits it.
_BY_SHAPE = (Embedding, Classification, Segmentation, ImageToImage, Text, Task)
TASKS = {
    task.name: task for task in (Detection, Pose, Instances, RotatedBoxes, Language, *_BY_SHAPE)
}


def choose_task(context: TaskContext) -> Task:
    name = choose("the task", context.options.task, ["auto", *TASKS])
    kind = TASKS.get(name) or _guess(context)
    if kind is Task and context.labels is not None:
        raise DataError(f"the outputs ({context.shapes}) tell no task for the labels: give --task")
    task = kind(context)
    if task.names and task.names == list(context.metadata.names):
        task.details += ", named in the model's metadata"
    return task


def _guess(context: TaskContext) -> type[Task]:
    """What the model says of itself, unless its head was cut off; or else what its outputs fit."""
    if Language.suits(context):
        return Language
    options = context.options
    if (decoder := find_decoder(context)) or options.decoder or options.anchors:
        return TASKS.get(decoder.extra if decoder else "", Detection)
    if context.metadata.task in (Classification.name, Segmentation.name) and context.model_names:
        return TASKS[context.metadata.task]
    return next(task for task in _BY_SHAPE if task.suits(context))
