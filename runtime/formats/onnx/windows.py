"""ONNX's ways to state the border of a convolution or a pooling."""

from collections.abc import Sequence

from ...layers.geometry import SAME_LOWER, SAME_UPPER

Pairs = list[tuple[int, int]]


def pairs(pads: Sequence[int]) -> Pairs:
    """ONNX lists all the starts and then all the ends."""
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def border(auto_pad: str, pads: Sequence[int] | None, rank: int) -> Pairs | int:
    """(before, after) for each axis, or ncnn's code for a SAME mode."""
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        return SAME_UPPER if auto_pad == "SAME_UPPER" else SAME_LOWER
    return pairs(pads if pads and auto_pad != "VALID" else [0] * 2 * rank)


def transposed_border(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    output_padding: Sequence[int],
    auto_pad: str,
    output_shape: Sequence[int] | None,
) -> Pairs:
    """What a ConvTranspose cuts off to give `output_shape`, or else the input size times stride."""
    cuts = []
    for axis, (size, step) in enumerate(zip(sizes, strides, strict=True)):
        total = dilations[axis] * (kernel[axis] - 1) + 1 + output_padding[axis] - step
        if output_shape:
            total += int(size) * step - output_shape[axis - len(sizes)]
        before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
        cuts.append((before, total - before))
    return cuts
