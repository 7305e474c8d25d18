"""What a weighted layer sees of the samples: each channel's extremes, and some whole windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...runtime.layer import Array
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.geometry import resolve_pads
from ...runtime.layers.primitives import window_counts
from ...runtime.layers.weighted import Quantizable

# A covariance needs several windows for each of its columns, up to the width of a GPTQ block.
_ROWS_PER_COLUMN, _WIDEST_COVARIANCE = 8, 640
_FEWEST_ROWS, _FEWEST_VALUES, _MOST_VALUES = 512, 2**16, 2**23
_MOST_VALUES_IN_ALL = 2**28


@dataclass(frozen=True)
class Observation:
    """A layer's input as it was recorded, and the map that the graph has put on it since."""

    windows: Array  # (rows, taps, channels)
    highs: Array  # (samples, channels)
    lows: Array
    pixels: float  # per sample and channel
    gain: Array | float = 1
    offset: float = 0

    @classmethod
    def joined(cls, parts: Sequence["Observation"]) -> "Observation":
        return cls(
            np.concatenate([part.windows for part in parts]),
            np.concatenate([part.highs for part in parts]),
            np.concatenate([part.lows for part in parts]),
            float(np.mean([part.pixels for part in parts])),
        )

    @property
    def channels(self) -> int:
        return self.highs.shape[1]

    def mapped(self, gain: Array, offset: float) -> "Observation":
        return replace(self, gain=gain.astype(np.float32), offset=offset)

    def rows(self, groups: int, most: int | None = None) -> Array:
        """The mapped windows as (groups, rows, width), in the order of a filter's weights."""
        windows = self.windows[:: math.ceil(len(self.windows) / most) if most else 1]
        values = windows * self.gain + np.float32(self.offset)
        count, taps, _ = values.shape
        return (
            values.reshape(count, taps, groups, -1).transpose(2, 0, 3, 1).reshape(groups, count, -1)
        )


def rows_wanted(layers: Sequence[Quantizable]) -> list[int]:
    """How many windows each layer needs for its covariance, within a bound on the memory."""
    sizes = [layer.num_input * math.prod(layer.kernel) for layer in layers]
    counts = []
    for layer, size in zip(layers, sizes, strict=True):
        width = min(size // layer.groups, _WIDEST_COVARIANCE)
        count = max(_ROWS_PER_COLUMN * width, _FEWEST_ROWS, _FEWEST_VALUES // size)
        counts.append(min(count, _MOST_VALUES // size + 1))
    share = min(_MOST_VALUES_IN_ALL / max(float(np.dot(counts, sizes)), 1), 1)
    return [math.ceil(count * share) for count in counts]


def observe(layer: Quantizable, x: Array, count: int, rng: np.random.Generator) -> Observation:
    """The extremes of the layer's input `x`, and at most `count` of its windows."""
    if isinstance(layer, Convolution):
        shape = (-1, 1, 1) if x.shape == (layer.num_input,) else (layer.num_input, -1, x.shape[-1])
        image = x.reshape(shape).transpose(1, 2, 0)
        windows = _windows(layer, image, count, rng)
    elif layer.channel_axis(x.shape) == 0:
        image = x.reshape(len(x), -1).T[:, None]
        windows = image.swapaxes(0, 1).copy()
    else:
        image = x[:, None]
        windows = image[_choose(len(x), count, rng)]
    # Whole rows first: NumPy is slow along a short inner axis.
    highs, lows = image.max(axis=0).max(axis=0), image.min(axis=0).min(axis=0)
    return Observation(windows, highs[None], lows[None], image.size // len(highs))


def _choose(total: int, count: int, rng: np.random.Generator) -> Array:
    """One of each `count` equal stretches of `total` positions, or all of them."""
    if count >= total:
        return np.arange(total)
    return ((np.arange(count) + rng.random(count)) * (total / count)).astype(int).clip(0, total - 1)


def _windows(layer: Convolution, image: Array, count: int, rng: np.random.Generator) -> Array:
    height, width, channels = image.shape
    geometry = (layer.kernel, layer.stride, layer.dilation)
    (top, bottom), (left, right) = resolve_pads(layer.pads, (height, width), *geometry)
    down, across = window_counts((top + height + bottom, left + width + right), *geometry)
    y, x = np.divmod(_choose(down * across, count, rng), across)
    y = (y * layer.stride_h - top)[:, None] + np.arange(layer.kernel_h) * layer.dilation_h
    x = (x * layer.stride_w - left)[:, None] + np.arange(layer.kernel_w) * layer.dilation_w
    y, x = y[:, :, None], x[:, None]
    windows = image[y % height, x % width]
    if top or bottom or left or right:
        windows[(y < 0) | (y >= height) | (x < 0) | (x >= width)] = 0
    return windows.reshape(len(windows), -1, channels)
