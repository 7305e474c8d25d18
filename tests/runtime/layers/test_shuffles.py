import pytest

from support.layers import check, check_refused


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("group", [1, 2, 3, 4])
def test_shuffle_channel(group, reverse):
    for shape in [(24, 3, 5), (12, 2, 3, 2)]:
        check("ShuffleChannel", shape, group=group, reverse=reverse)


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("side", [1, 2, 3])
def test_pixel_shuffle_and_reorg(side, mode):
    check("PixelShuffle", (36, 3, 5), upscale_factor=side, mode=mode)
    check("Reorg", (4, 6, 7), stride=side, mode=mode)


def test_focus():
    check("YoloV5Focus", (3, 6, 10))


def test_refusals():
    check_refused("(4, 2, 2) does not make 3 groups", "ShuffleChannel", (4, 2, 2), group=3)
    check_refused("(6, 2, 2) do not fill", "PixelShuffle", (6, 2, 2), upscale_factor=2)
    check_refused("smaller than a block", "Reorg", (6, 2, 2), stride=3)
    check_refused("stride must be positive", "Reorg", (6, 2, 2), stride=0)
