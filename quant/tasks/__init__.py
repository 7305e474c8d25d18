"""The kinds of model that `compare` and `run` understand."""

from ...runtime.errors import DataError, choose
from .base import Setup, Task
from .classification import Classification
from .detection import Detection
from .embedding import Embedding
from .image import ImageToImage
from .segmentation import Segmentation
from .text import Text

# When the user names no task, it is the first that suits the model.
TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (Detection, Embedding, Classification, Segmentation, ImageToImage, Text, Task)
}


def choose_task(setup: Setup) -> Task:
    name = choose("the task", setup.reading.task, ["auto", *TASKS])
    kind = TASKS.get(name) or next(task for task in TASKS.values() if task.suits(setup))
    if kind is Task and setup.labels is not None:
        raise DataError(
            f"labels need a task, and the outputs ({setup.shapes}) tell none: give --task"
        )
    return kind(setup)
