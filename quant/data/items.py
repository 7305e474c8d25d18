"""What Python programs hold: data sets, loaders, (input, label) pairs, tensors and pictures.

PyTorch is never imported: its objects are known by their methods.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image

from ...runtime.errors import DataError
from ...runtime.images import upright_pixels
from ...runtime.layer import Array
from .sources import InputSpec

# Where data sets keep the input of a model that has only one.
_USUAL_KEYS = ("pixel_values", "input_ids", "image", "img")
_CHANNEL_COUNTS = (1, 3, 4)


def numbered_items(source: Any, wanted: Container[int] | None = None) -> Iterator[tuple[int, Any]]:
    """Like `enumerate`, for the `wanted` positions. A Dataset is asked for no others."""
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise DataError(f"data must be a path or an iterable, not {type(source).__name__}")
    if isinstance(source, Sized) and not isinstance(source, Iterable):
        dataset: Any = source
        return ((n, dataset[n]) for n in range(len(source)) if wanted is None or n in wanted)
    return ((n, item) for n, item in enumerate(source) if wanted is None or n in wanted)


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def without_label(item: Any, inputs: Sequence[str]) -> Any:
    """The input of an (input, label) pair. For several inputs, the leading values by name."""
    is_list_of_pairs = isinstance(item, list) and all(isinstance(x, tuple) for x in item)
    if is_list_of_pairs and len(inputs) == 1:
        return [without_label(pair, inputs) for pair in item]
    if not _holds_fields(item, len(inputs)):
        return item
    if len(inputs) == 1:
        return item[0]
    if isinstance(item[0], Mapping) or _holds_fields(item[0], len(inputs)):
        return without_label(item[0], inputs)
    return dict(zip(inputs, item, strict=False))


def _holds_fields(item: Any, input_count: int) -> bool:
    """Whether a tuple or a list is like (input, label), rather than a batch or an array's rows."""
    if not isinstance(item, tuple | list) or not item or isinstance(item[0], Number):
        return False
    kinds = {(type(x), getattr(x, "ndim", None)) for x in item}
    if input_count > 1 or (len(kinds) > 1 and not isinstance(item[-1], Image.Image)):
        return True
    # Two of a kind: (noisy, clean) from a Dataset, the same as a list of tensors from a
    # DataLoader, or (pictures, targets) from a loader that stacks nothing.
    first = item[0]
    if isinstance(first, tuple | list) and first:
        return len(item) == 2 and _is_object(first[0])
    return len(item) == 2 and (is_tensor(first) or (isinstance(item, tuple) and _is_object(first)))


def _is_object(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, Image.Image | np.ndarray)


def by_input(item: Mapping[str, Any], inputs: Sequence[str]) -> Mapping[str, Any]:
    """A data set's usual key may stand for the name of a model's only input."""
    usual = [key for key in _USUAL_KEYS if key in item]
    if len(inputs) == 1 and inputs[0] not in item and usual:
        return {inputs[0]: item[usual[0]]}
    return item


def as_array(value: Any, name: str) -> Array:
    if is_tensor(value):
        value = value.detach().cpu()
        # NumPy has no bfloat16. Integers stay integers, so that token ids are exact.
        value = (value.float() if value.is_floating_point() else value).numpy()
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise DataError(f"{name}: not an array: {error}") from None


def batch_parts(value: Any) -> Sequence[Any]:
    """The members of a batch that was not stacked, as they may differ in size; or the one value."""
    if isinstance(value, tuple | list) and value and all(map(_is_object, value)):
        shapes = {getattr(member, "shape", None) for member in value}
        if len(shapes) > 1 or not isinstance(value[0], np.ndarray):
            return value
    return [value]


def as_pictures(value: Any, spec: InputSpec, name: str) -> Array | None:
    """A picture or a batch of them as uint8 (n, h, w, 3 or 4). None for a finished input."""
    if isinstance(value, Image.Image):
        try:
            return upright_pixels(value, alpha=spec.image_preprocessing.channels == 4)[None]
        except (OSError, ValueError) as error:
            raise DataError(f"{name}: cannot read this picture: {error}") from None
    array = as_array(value, name)
    if array.dtype != np.uint8 or array.ndim not in (3, 4) or not array.size:
        return None
    stack = array.reshape(-1, *array.shape[-3:])
    if is_tensor(value) and stack.shape[1] in _CHANNEL_COUNTS and spec.rank in (None, 3):
        # torchvision decodes pictures with their channels first.
        stack = stack.transpose(0, 2, 3, 1)
    elif not _are_frames(stack, spec):
        return None
    return stack.repeat(3, axis=3) if stack.shape[3] == 1 else stack


def _are_frames(stack: Array, spec: InputSpec) -> bool:
    """Whether bytes are (h, w, c) pictures. A model may also take just such bytes as they are."""
    _, height, _, channels = stack.shape
    if channels not in _CHANNEL_COUNTS or height in _CHANNEL_COUNTS or spec.rank not in (None, 3):
        return False
    stated = (spec.preprocessing.shape or ())[::-1] or spec.model_shape or ()
    if len(stated) == 3:
        return stated[0] in _CHANNEL_COUNTS
    return spec.preprocessing.states_values
