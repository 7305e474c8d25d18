"""The kinds of model that `compare` and `run` understand."""

from ...runtime.errors import DataError, choose
from .classification import Classification
from .detection import Detection
from .embedding import Embedding
from .image import ImageToImage
from .language import Language
from .segmentation import Segmentation
from .task import Task, TaskContext
from .text import Text

# When the user names no task, it is the first that suits the model.
_KINDS = (Language, Detection, Embedding, Classification, Segmentation, ImageToImage, Text, Task)
TASKS = {task.name: task for task in _KINDS}


def choose_task(context: TaskContext) -> Task:
    name = choose("the task", context.options.task, ["auto", *TASKS])
    kind = TASKS.get(name) or next(task for task in TASKS.values() if task.suits(context))
    if kind is Task and context.labels is not None:
        raise DataError(f"the outputs ({context.shapes}) tell no task for the labels: give --task")
    return kind(context)
