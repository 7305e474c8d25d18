import pytest

from support.layers import check, check_refused

FRAMINGS = [
    {"n_fft": 16},
    {"n_fft": 16, "hoplen": 3, "winlen": 11, "window_type": 1, "normalized": 2},
    {"n_fft": 9, "hoplen": 4, "window_type": 2, "normalized": 1, "center": 0},
]


@pytest.mark.parametrize("form", range(3))
@pytest.mark.parametrize("framing", FRAMINGS)
def test_there_and_back(framing, form):
    for onesided in (0, 1):
        check("Spectrogram", (50,), power=form, pad_type=form, onesided=onesided, **framing)
    size = framing["n_fft"]
    for frequencies in (size, size // 2 + 1)[: 1 if form == 2 else 2]:
        check("InverseSpectrogram", (frequencies, 7, 2), returns=form, **framing)


def test_refusals():
    check_refused("n_fft must be positive", "Spectrogram", (50,))
    check_refused(
        "(9, frames, 2), but its input is (5, 7, 2)", "InverseSpectrogram", (5, 7, 2), n_fft=16
    )
