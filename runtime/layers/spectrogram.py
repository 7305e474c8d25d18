"""The short-time Fourier transform and its inverse. A complex value is a last axis of 2."""

import math
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..layer import Array, Int, Layer, register
from .axes import require_choice, require_positive, require_size

_PAD_MODES: tuple[Literal["constant", "edge", "reflect"], ...] = ("constant", "edge", "reflect")


def _as_pairs(values: Array) -> Array:
    return np.stack([values.real, values.imag], axis=-1)


class _Framed(Layer):
    # The constant term of each `window_type`: flat, Hann and Hamming.
    WINDOW_LEVELS = (1.0, 0.5, 0.54)

    n_fft = Int(0)
    hoplen = Int(2)
    winlen = Int(3, follows="n_fft")
    window_type = Int(4)
    center = Int(5, 1)
    normalized = Int(7)

    @property
    def hop(self) -> int:
        return self.hoplen or self.n_fft // 4

    def check(self) -> None:
        require_positive(self, "n_fft", "hop", "winlen")
        require_choice(self, "window_type", len(self.WINDOW_LEVELS))
        require_choice(self, "center", 2)
        require_choice(self, "normalized", 3)
        if self.winlen > self.n_fft:
            raise self.error(f"its window of {self.winlen} is longer than n_fft {self.n_fft}")

    def window(self) -> Array:
        level, spare = self.WINDOW_LEVELS[self.window_type], self.n_fft - self.winlen
        shape = level - (1 - level) * np.cos(2 * np.pi * np.arange(self.winlen) / self.winlen)
        return np.pad(shape, (spare // 2, spare - spare // 2))

    def norm(self) -> float:
        """What the spectrum is divided by."""
        return math.sqrt((1, self.n_fft, np.square(self.window()).sum())[self.normalized])


@register
class Spectrogram(_Framed):
    """From samples to (frequencies, frames). `power` 0 is complex; 1 and 2 raise the modulus."""

    power = Int(1)
    pad_type = Int(6, 2)
    onesided = Int(8, 1)

    def check(self) -> None:
        super().check()
        require_choice(self, "power", 3)
        require_choice(self, "pad_type", 3)

    def forward(self, *inputs: Array) -> Array:
        if inputs[0].size != inputs[0].shape[-1]:
            raise self.error(f"it takes one row of samples, but its input is {inputs[0].shape}")
        samples = inputs[0].reshape(-1)
        require_size(self, (self.n_fft, len(samples) // self.hop + 1, 2))
        if self.center:
            samples = np.pad(samples, self.n_fft // 2, _PAD_MODES[self.pad_type])
        frames = sliding_window_view(samples, self.n_fft)[:: self.hop] * self.window()
        spectrum = (np.fft.rfft if self.onesided else np.fft.fft)(frames).T / self.norm()
        return np.abs(spectrum) ** self.power if self.power else _as_pairs(spectrum)


@register
class InverseSpectrogram(_Framed):
    """`returns` picks the complex samples, their real parts or their imaginary parts."""

    returns = Int(1)

    def check(self) -> None:
        super().check()
        require_choice(self, "returns", 3)

    def forward(self, *inputs: Array) -> Array:
        x, size = inputs[0], self.n_fft
        if x.ndim != 3 or x.shape[2] != 2 or len(x) not in (size, size // 2 + 1):
            raise self.error(f"it takes ({size // 2 + 1}, frames, 2), but its input is {x.shape}")
        spectrum = (x[..., 0] + 1j * x[..., 1]).T * self.norm()
        mirrored = spectrum[:, size - len(x) : 0 : -1].conj()
        frames = np.fft.ifft(np.concatenate([spectrum, mirrored], axis=1)) * self.window()
        length = (len(frames) - 1) * self.hop + size
        require_size(self, (length, 2))
        places = np.arange(len(frames))[:, None] * self.hop + np.arange(size)
        samples, overlap = np.zeros(length, complex), np.zeros(length)
        np.add.at(samples, places, frames)
        np.add.at(overlap, places, np.broadcast_to(np.square(self.window()), places.shape))
        samples /= np.where(overlap == 0, 1, overlap)
        margin = size // 2 if self.center else 0
        pairs = _as_pairs(samples[margin : length - margin])
        return pairs[:, self.returns - 1] if self.returns else pairs
