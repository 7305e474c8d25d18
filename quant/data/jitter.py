"""Noticing pictures that are too alike, and making varied copies of them.

Scales that fit grey, dull or near-identical pictures clip ordinary ones.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.layer import Array
from ...runtime.preprocess import Preprocessing
from .samples import Samples
from .sources import LazyInput

# In pixel values. Photographs have a spread of about 55, and of about 17 between their channels.
_LEAST_CONTRAST, _LEAST_COLOUR = 30, 4
# The share of its pixels that one photograph has in other colours than the next is about 0.6.
_LEAST_VARIETY = 0.35
_MOST_PATCHES = 32


def _pixels(x: Array, settings: Preprocessing) -> Array:
    return x / _per_channel(settings.norm, 1, x) + _per_channel(settings.mean, 0, x)


def _per_channel(values: Sequence[float], default: float, x: Array) -> Array:
    return np.resize(np.array(values or default, np.float32), (len(x), 1, 1))


def narrowness(
    inputs: Sequence[Mapping[str, Array]], preprocessing: Mapping[str, Preprocessing]
) -> str | None:
    """In what way the pictures among `inputs` are all alike, if they are."""
    for name, settings in preprocessing.items():
        pictures = [_pixels(sample[name][:3, ::4, ::4], settings) for sample in inputs]
        if np.median([x.std() for x in pictures]) < _LEAST_CONTRAST:
            return "low in contrast"
        if (
            len(pictures[0]) == 3
            and np.median([x.std(axis=0).mean() for x in pictures]) < _LEAST_COLOUR
        ):
            return "grey"
        pairs = itertools.combinations(map(_colour_shares, pictures), 2)
        if np.median([np.abs(a - b).sum() / 2 for a, b in pairs] or 0) < _LEAST_VARIETY:
            return "much alike"
    return None


def _colour_shares(picture: Array) -> Array:
    steps = 4 if len(picture) == 3 else 16
    levels = (picture * (steps / 256)).astype(int).clip(0, steps - 1).reshape(len(picture), -1)
    bins = np.ravel_multi_index(tuple(levels), (steps,) * len(picture))
    return np.bincount(bins, minlength=steps**3) / levels.shape[1]


def with_jitter(samples: Samples, count: int, seed: int) -> Samples:
    """The samples, with `count` varied copies of them in between."""
    settings, rows = samples.preprocessing, []
    for number in range(count):
        row = dict(samples.rows[number * len(samples) // count])
        row |= {name: Jittered(row[name], x, (seed, number)) for name, x in settings.items()}
        rows.append(row)
    places = [(n + 0.5) / len(part) for part in (samples.rows, rows) for n in range(len(part))]
    mixed = [*samples.rows, *rows]
    return Samples([mixed[index] for index in np.argsort(places, kind="stable")], samples.skipped)


@dataclass(frozen=True)
class Jittered:
    """A collage of views of one picture, each in other colours and with another contrast."""

    source: LazyInput
    settings: Preprocessing
    seed: tuple[int, int]
    path: None = None

    @property
    def name(self) -> str:
        return f"a varied copy of {self.source.name}"

    def load(self) -> Array:
        x, rng = self.source.load(), np.random.default_rng(self.seed)
        pixels = _pixels(x, self.settings)
        picture, (_, height, width) = pixels[:3].copy(), x.shape
        pixels[:3] = _recoloured(_view(picture, height, width, rng), rng)
        # Ever smaller patches, as objects in a scene are.
        for size in 0.7 / np.sqrt(np.arange(1, rng.integers(1, _MOST_PATCHES))):
            down, across = np.ceil(size * rng.uniform(0.2, 1, 2) * (height, width)).astype(int)
            top, left = rng.integers((height - down + 1, width - across + 1))
            rows, columns = np.linspace(-1, 1, down)[:, None], np.linspace(-1, 1, across)
            inside = rows**2 + columns**2 <= rng.choice((1, 2))
            patch = _recoloured(_view(picture, down, across, rng), rng)
            np.copyto(pixels[:3, top : top + down, left : left + across], patch, where=inside)
        mean, norm = self.settings.mean, self.settings.norm
        return (pixels - _per_channel(mean, 0, x)) * _per_channel(norm, 1, x)


def _view(pixels: Array, height: int, width: int, rng: np.random.Generator) -> Array:
    """Zoomed, turned and moved. The picture is mirrored beyond its edges."""
    turn = 2 ** rng.uniform(-0.7, 1.3) * np.exp(1j * rng.choice((0, rng.uniform(0, 2 * np.pi))))
    places = (np.arange(width) + 1j * np.arange(height)[:, None]) * turn
    indices = []
    for along, size in zip((places.imag, places.real), pixels.shape[1:], strict=True):
        index = (along + rng.integers(2 * size)).astype(int) % (2 * size)
        indices.append(np.minimum(index, 2 * size - 1 - index))
    return pixels[:, indices[0], indices[1]]


def _recoloured(pixels: Array, rng: np.random.Generator) -> Array:
    detail = (pixels - pixels.mean(axis=(1, 2), keepdims=True)) / (pixels.std() + 1)
    tint = rng.normal(size=(2, len(pixels), 1, 1)) * rng.uniform(0, 1)
    contrast = rng.uniform(35, 90) * (1 + 0.3 * tint[0])
    return (detail * contrast + rng.uniform(50, 200) + 50 * tint[1]).clip(0, 255)
