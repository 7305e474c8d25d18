"""What an exporter or a configuration file says about a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...errors import DataError
from ...preprocess import Preprocessing

# Far above any real model, and a bound on what one stray index can make us allocate.
_MOST_CLASSES = 1_000_000


@dataclass(frozen=True)
class Metadata:
    # Where this was found, in words. It is empty if the model says nothing.
    origin: str = ""
    preprocessing: Preprocessing | None = None
    # classification, detection, segmentation, pose, instances or obb.
    task: str | None = None
    names: tuple[str, ...] = ()
    # The number of keypoints, and of values for each.
    keypoint_shape: tuple[int, int] | None = None
    # Whether the model gives final boxes, which need no NMS.
    end_to_end: bool = False
    # Why a file that might have told more could not be used.
    fault: str = ""


def class_names(names: Sequence[str] | Mapping[int, str]) -> tuple[str, ...]:
    """Names in the order of their classes, from a list or by index."""
    if not isinstance(names, Mapping):
        return tuple(names)
    if not all(0 <= index < _MOST_CLASSES for index in names):
        raise DataError(f"class numbers must be from 0 to {_MOST_CLASSES:,}")
    return tuple(names.get(index, f"class {index}") for index in range(max(names, default=-1) + 1))
