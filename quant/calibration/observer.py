"""What a weighted layer sees of the samples: each channel's extremes, and some whole windows."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...runtime.kernels.calling import address_of, call
from ...runtime.kernels.observing import Observe, Windows
from ...runtime.layer import Array, Shape
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.geometry import resolve_pads
from ...runtime.layers.primitives import INT8_MAX, window_counts
from ...runtime.layers.weighted import Quantizable

# A covariance needs several windows for each of its columns, up to the width of a GPTQ block.
_ROWS_PER_COLUMN, _WIDEST_COVARIANCE = 8, 640
_FEWEST_ROWS, _FEWEST_VALUES, _MOST_VALUES = 512, 2**16, 2**23
_MOST_VALUES_IN_ALL = 2**28
_VALUES_IN_CACHE = 2**16


@dataclass(frozen=True)
class Observation:
    """A layer's input as it was recorded, and the map that the graph has put on it since."""

    windows: Array  # (rows, taps, channels)
    highs: Array  # (samples, channels)
    lows: Array
    pixels: float  # per sample and channel
    gain: Array | float = 1
    offset: float = 0

    @property
    def channels(self) -> int:
        return self.highs.shape[1]

    def mapped(self, gain: Array, offset: float) -> "Observation":
        return replace(self, gain=gain.astype(np.float32), offset=offset)

    def rows(self, groups: int, most: int | None = None) -> Array:
        """The mapped windows as (groups, rows, width), in the order of a filter's weights."""
        windows = self.windows[:: math.ceil(len(self.windows) / most) if most else 1]
        return self._mapped_rows(windows, groups)

    def mean_row(self, groups: int, scale: float | None = None) -> Array:
        """The mean of all `rows` as (groups, width). With a `scale`, of what int8 makes of them."""
        total = np.zeros(self.windows.shape[1:])
        step = _VALUES_IN_CACHE // total.size + 1
        for start in range(0, len(self.windows), step):
            values = self.windows[start : start + step]
            if scale:
                values = values * np.float32(self.gain * scale) + np.float32(self.offset * scale)
                # Ties are too rare to move a mean.
                np.rint(values.clip(-INT8_MAX, INT8_MAX, out=values), out=values)
            total += values.sum(axis=0)
        mapping = replace(self, gain=1 / scale, offset=0) if scale else self
        return mapping._mapped_rows(total[None] / len(self.windows), groups)[:, 0]

    def _mapped_rows(self, windows: Array, groups: int) -> Array:
        count, taps, channels = windows.shape
        by_group = windows.reshape(count, taps, groups, -1).transpose(2, 0, 3, 1)
        gain = np.broadcast_to(np.asarray(self.gain, np.float32), channels)
        values = np.multiply(by_group, gain.reshape(groups, 1, -1, 1), order="C")
        if self.offset:
            values += np.float32(self.offset)
        return values.reshape(groups, count, -1)


def rows_wanted(layers: Sequence[Quantizable]) -> list[int]:
    """How many windows each layer needs for its covariance, within a bound on the memory."""
    sizes = list(map(_window_size, layers))
    counts = []
    for layer, size in zip(layers, sizes, strict=True):
        width = min(size // layer.groups, _WIDEST_COVARIANCE)
        count = max(_ROWS_PER_COLUMN * width, _FEWEST_ROWS, _FEWEST_VALUES // size)
        counts.append(min(count, _MOST_VALUES // size + 1))
    share = min(_MOST_VALUES_IN_ALL / max(float(np.dot(counts, sizes)), 1), 1)
    return [math.ceil(count * share) for count in counts]


class Glimpse(NamedTuple):
    """What all layers saw of one sample. The extremes lie end to end."""

    geometries: list[Windows]
    windows: list[Array]
    highs: Array
    lows: Array


class Observer:
    """Observes the inputs of `layers` in `sample_count` samples. Threads may share one."""

    def __init__(self, layers: Sequence[Quantizable], sample_count: int) -> None:
        self._layers, self._sample_count = layers, sample_count
        self._counts = [math.ceil(x / max(sample_count, 1)) for x in rows_wanted(layers)]
        self._geometries: dict[tuple[int, Shape], Windows] = {}
        # Each sample's windows go straight to their place, as all of them may take a gigabyte.
        self._rows = [
            np.empty((sample_count * count, _window_size(layer)), np.float32)
            for layer, count in zip(layers, self._counts, strict=True)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Observer, (self._layers, self._sample_count)

    def observe(self, number: int, inputs: Sequence[Array]) -> Glimpse:
        """Each layer's float32 input in the sample with this number."""
        table, images, geometries, windows = [], [], [], []
        for index, x in enumerate(inputs):
            layer, count = self._layers[index], self._counts[index]
            images.append(image := _as_image(layer, x))
            if not (geometry := self._geometries.get((index, x.shape))):
                geometry = self._geometries[index, x.shape] = _checked_windows(layer, x, count)
            geometries.append(geometry)
            windows.append(self._rows[index][number * count :][: geometry.copies])
            table.append([address_of(image), address_of(windows[-1]), *image.strides, *geometry])
        highs, lows = np.empty((2, sum(x.channels for x in geometries)), np.float32)
        chosen = _choose(geometries, np.random.default_rng(number))
        call(Observe(), np.array(table, np.int64), chosen, highs, lows, units=len(table))
        return Glimpse(geometries, windows, highs, lows)

    def joined(self, glimpses: Sequence[Glimpse]) -> list[Observation]:
        """From the glimpses of all samples, in order. They may come from another machine."""
        highs, lows = np.stack([x.highs for x in glimpses]), np.stack([x.lows for x in glimpses])
        observations, start = [], 0
        for index, rows in enumerate(self._rows):
            pieces = [glimpse.windows[index] for glimpse in glimpses]
            # NumPy does not copy a piece that is in its place already.
            windows = np.concatenate(pieces, out=rows[: sum(map(len, pieces))])
            seen = [glimpse.geometries[index] for glimpse in glimpses]
            own = slice(start, start := start + seen[0].channels)
            pixels = statistics.fmean(x.height * x.width for x in seen)
            windows = windows.reshape(len(windows), -1, seen[0].channels)
            observations.append(Observation(windows, highs[:, own], lows[:, own], pixels))
        return observations


def _window_size(layer: Quantizable) -> int:
    return layer.num_input * math.prod(layer.kernel)


def _as_image(layer: Quantizable, x: Array) -> Array:
    """As (height, width, channels)."""
    if isinstance(layer, Convolution):
        if x.ndim < 3:
            is_pixel = x.shape == (layer.num_input,)
            x = x.reshape((-1, 1, 1) if is_pixel else (layer.num_input, -1, x.shape[-1]))
        return x.reshape(len(x), -1, x.shape[-1]).transpose(1, 2, 0)
    return x.reshape(len(x), -1).T[None] if layer.channel_axis(x.shape) == 0 else x[None]


def _checked_windows(layer: Quantizable, x: Array, most: int) -> Windows:
    """The kernel copies whatever this says, and a last layer may not have run on `x`."""
    found = _windows(layer, x, most)
    if found.kernel_h * found.kernel_w * found.channels != _window_size(layer):
        raise layer.error(f"its weights do not fit its input {x.shape}")
    return found


def _windows(layer: Quantizable, x: Array, most: int) -> Windows:
    height, width, channels = _as_image(layer, x).shape
    if not isinstance(layer, Convolution):
        if layer.channel_axis(x.shape) == 0:
            return Windows(height, width, channels, height, width)
        return Windows(height, width, channels, 1, 1, across=width, copies=min(most, width))
    geometry = (layer.kernel, layer.stride, layer.dilation)
    (top, bottom), (left, right) = resolve_pads(layer.pads, (height, width), *geometry)
    down, across = window_counts((top + height + bottom, left + width + right), *geometry)
    sizes = height, width, channels, *itertools.chain(*geometry)
    return Windows._make([*sizes, top, left, down, across, min(most, down * across)])


def _choose(geometries: Sequence[Windows], rng: np.random.Generator) -> Array:
    """For each image, one window of each of as many equal stretches as there are copies."""
    counts = np.array([x.copies for x in geometries])
    stretch = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    totals = np.repeat([x.down * x.across for x in geometries], counts)
    first, end = (n * totals // np.repeat(counts, counts) for n in (stretch, stretch + 1))
    return rng.integers(first, end)
