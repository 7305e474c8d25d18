"""The kernel that stock ncnn picks for a convolution on a CPU, and the work in and around it."""

import math
from typing import NamedTuple

from ...runtime.compatibility.rule import Off
from ...runtime.layer import Shape
from ...runtime.layers.activations import Activation
from ...runtime.layers.convolution import Convolution
from .work import Cpu, Work, int8_pack, precision

# Float kernels written for one shape, as (input pack, output pack, kernel size, stride).
_TUNED_ON_X86 = {(8, 8, 3, 1), (8, 1, 3, 1), (1, 8, 3, 1), (1, 8, 3, 2), (1, 4, 3, 1), (1, 4, 3, 2)}
_TUNED_ON_ARM = {
    *((8, 8, size, stride) for size in (3, 5) for stride in (1, 2)),
    *((1, 8, 3, 1), (1, 8, 3, 2), (1, 8, 7, 2), (1, 4, 3, 1), (1, 4, 3, 2), (4, 4, 3, 1)),
}
# From these input and output channels on, ARM leaves its stride-2 kernel of each size for GEMM.
_WIDE_ON_ARM = {3: (64, 128), 5: (16, 88)}


class _Problem(NamedTuple):
    """One group of a convolution. `size` and `stride` are 0 unless it is square and undilated."""

    channels: int
    filters: int
    height: int
    width: int
    taps: int
    size: int
    stride: int

    @property
    def pixels(self) -> int:
        return self.height * self.width


def count_convolution(
    work: Work, cpu: Cpu, layer: Convolution, source: Shape, output: Shape, takes_int8: bool
) -> None:
    channels, filters, groups = layer.num_input, layer.num_output, layer.groups
    kernel, stride, values = layer.kernel, layer.stride, math.prod(source)
    is_square = kernel[0] == kernel[1] and stride[0] == stride[1] and layer.dilation == (1, 1)
    height, width = output[1:] if len(output) == 3 else (1, 1)
    problem = _Problem(
        channels // groups,
        filters // groups,
        height,
        width,
        taps=math.prod(kernel),
        size=kernel[0] if is_square else 0,
        stride=stride[0] if is_square else 0,
    )
    if layer.is_int8 and not takes_int8:
        work.add(f"quantize_by{cpu.pack(channels)}", values=values, channels=channels)
        work.add("quantize", calls=1)
    if layer.is_padded:
        pack = int8_pack(channels) if layer.is_int8 else cpu.pack(channels)
        rows = values // source[-1]
        work.add(f"pad_{precision(layer)}_by{pack}", values=values, rows=rows, channels=channels)
        work.add("pad", calls=1)
    if groups == 1:
        _count_dense(work, cpu, layer, problem)
    elif groups == channels == filters:
        _count_depthwise(work, cpu, layer, problem)
    else:
        # Each group is a Convolution of its own, on a copy that is packed to suit it.
        group = Work()
        _count_dense(group, cpu, layer, problem)
        work.add_repeated(group, groups)
        repacked = values if cpu.pack(problem.channels) < cpu.pack(channels) else 0
        repacked += math.prod(output) if cpu.pack(problem.filters) < cpu.pack(filters) else 0
        work.add(f"repack_{precision(layer)}", values=repacked)
    if _lacks_fp16(cpu, layer):
        work.add("repack_float", values=values + math.prod(output))


def _lacks_fp16(cpu: Cpu, layer: Convolution) -> bool:
    return cpu.is_arm and bool(layer.feature_mask & (Off.FP16_ARITHMETIC | Off.FP16_STORAGE))


def _winograd_tile(cpu: Cpu, layer: Convolution, problem: _Problem) -> int:
    """The side of the output tile, or 0. With shape hints, x86 may pick another side."""
    if (problem.size, problem.stride) != (3, 1) or layer.feature_mask & Off.WINOGRAD:
        return 0
    fewer, more = sorted((problem.channels, problem.filters))
    if not cpu.is_arm:
        if more <= 8:
            return 0
        return 6 if more <= 32 and not layer.is_int8 else 4
    # A core with `sdot` never takes int8 Winograd.
    if layer.is_int8 or more < 16:
        return 0
    if more <= 128:
        return 6
    return 4 if fewer >= 16 else 2


def _float_kernel(cpu: Cpu, layer: Convolution, problem: _Problem) -> str:
    """Which of "gemm", "tuned" and "direct" runs where Winograd does not."""
    if problem.taps == 1:
        return "gemm"
    channels, filters = problem.channels, problem.filters
    shape = (cpu.pack(channels), cpu.pack(filters), problem.size, problem.stride)
    is_tuned = shape in (_TUNED_ON_ARM if cpu.is_arm else _TUNED_ON_X86)
    prefers_gemm = max(channels, filters) > 16
    if cpu.is_arm and is_tuned:
        prefers_gemm = False
        if shape[0] == 8 and problem.stride == 2:
            wide_channels, wide_filters = _WIDE_ON_ARM[problem.size]
            prefers_gemm = channels >= wide_channels and filters >= wide_filters
    if prefers_gemm and not layer.feature_mask & Off.SGEMM:
        return "gemm"
    return "tuned" if is_tuned else "direct"


def _count_dense(work: Work, cpu: Cpu, layer: Convolution, problem: _Problem) -> None:
    kind, depth = precision(layer), problem.channels * problem.taps
    values = problem.filters * problem.pixels
    work.add(f"convolution_{kind}", calls=1)
    if _lacks_fp16(cpu, layer) and not layer.is_int8:
        kernel, tile = "direct", 0
        kind = "fp32"
    else:
        tile = _winograd_tile(cpu, layer, problem)
        int8_kernel = "direct" if layer.feature_mask & Off.SGEMM else "gemm"
        kernel = int8_kernel if layer.is_int8 else _float_kernel(cpu, layer, problem)

    if tile:
        _count_winograd(work, cpu, layer, problem, tile)
    else:
        work.weight_bytes += problem.filters * depth * (1 if layer.is_int8 else cpu.float_bytes)
        if kernel == "gemm":
            _count_gemm(work, cpu, layer, problem)
        elif kernel == "tuned":
            packs = f"{cpu.pack(problem.channels)}to{cpu.pack(problem.filters)}"
            rows = problem.filters * problem.height * depth
            work.add(f"tuned_{packs}_stride{problem.stride}", products=values * depth, rows=rows)
        else:
            _count_direct(work, cpu, kind, problem)

    if layer.is_int8:
        _count_rescaling(work, cpu, layer, problem.filters, values)
    elif kernel == "direct" and not tile:
        work.add_inline_activation(layer.activation, values, cpu.pack(problem.filters))
    else:
        work.add_activation_pass(layer.activation, values)


def _input_pack(cpu: Cpu, layer: Convolution, channels: int) -> int:
    return int8_pack(channels) if layer.is_int8 else cpu.pack(channels)


def _output_pack(cpu: Cpu, layer: Convolution, filters: int) -> int:
    return int8_pack(filters) if layer.requantizes else cpu.pack(filters)


def _count_gemm(work: Work, cpu: Cpu, layer: Convolution, problem: _Problem) -> None:
    kind, depth = precision(layer), problem.channels * problem.taps
    filters, pixels = problem.filters, problem.pixels
    work.add_matrix_product(f"gemm_{kind}", filters, pixels, depth, cpu.lanes)
    if layer.is_int8:
        # The dot products take four or eight inputs at once, and the rest go in ones and twos.
        work.add("gemm_int8", spare_depth=(depth % 4).bit_count() * filters * pixels)
    packed = f"{kind}_by{_input_pack(cpu, layer, problem.channels)}"
    if (problem.size, problem.stride) == (1, 1):
        work.add(f"transpose_{packed}", values=depth * pixels)
    else:
        # A tile of pixels that spans two rows is gathered more slowly.
        work.add(f"im2col_{packed}", values=depth * pixels, rows=depth * problem.height)
        if problem.stride > 1 and not cpu.is_arm:
            # x86 loads neighbouring pixels at once, and gathers others.
            work.add(f"im2col_{packed}", strided=depth * pixels)
    work.add(f"gemm_{kind}_to{_output_pack(cpu, layer, filters)}", values=filters * pixels)


def _count_winograd(work: Work, cpu: Cpu, layer: Convolution, problem: _Problem, tile: int) -> None:
    kernel, channels, filters = f"winograd_{precision(layer)}", problem.channels, problem.filters
    tiles = math.ceil(problem.height / tile) * math.ceil(problem.width / tile)
    points = (tile + 2) ** 2
    work.add_matrix_product(kernel, filters, tiles, channels, cpu.lanes, times=points)
    work.add(f"{kernel}_from{_input_pack(cpu, layer, channels)}", points=points * tiles * channels)
    work.add(f"{kernel}_to{_output_pack(cpu, layer, filters)}", points=points * tiles * filters)
    # Larger tiles take more arithmetic for each point that they transform.
    work.add(f"{kernel}_tile{tile}", points=points * tiles * (channels + filters))
    work.weight_bytes += points * channels * filters * (2 if layer.is_int8 else cpu.float_bytes)


def _count_direct(work: Work, cpu: Cpu, kind: str, problem: _Problem) -> None:
    """It walks filters and channels in the widest packs that fit, then in narrower ones."""
    filter_packs, channel_packs = (
        count // cpu.lanes + (count % cpu.lanes).bit_count()
        for count in (problem.filters, problem.channels)
    )
    visits = filter_packs * problem.pixels
    work.add(
        f"direct_{kind}",
        products=problem.filters * problem.pixels * problem.channels * problem.taps,
        spare_filters=(problem.filters % 4).bit_count()
        * problem.pixels
        * problem.channels
        * problem.taps,
        loads=visits * problem.channels * problem.taps,
        taps=visits * channel_packs * problem.taps,
        windows=visits * channel_packs,
        stores=visits,
    )


def _count_rescaling(work: Work, cpu: Cpu, layer: Convolution, filters: int, values: int) -> None:
    """The pass that takes int32 sums to the output."""
    pack = _output_pack(cpu, layer, filters)
    if not layer.requantizes:
        work.add(f"dequantize_by{pack}", values=values, channels=filters)
        work.add_activation_pass(layer.activation, values)
    elif layer.activation == Activation.RELU:
        work.add(f"requantize_relu_by{pack}", values=values, channels=filters)
    else:
        work.add(f"requantize_by{pack}", values=values, channels=filters)
        # The pass works on whole vectors, however the blob is packed.
        work.add_inline_activation(layer.activation, values, cpu.lanes)


def _has_depthwise_kernel(cpu: Cpu, layer: Convolution, problem: _Problem, pack: int) -> bool:
    """Whether a kernel is written for its shape. The generic one is several times slower."""
    if problem.stride not in (1, 2):
        return False
    if layer.is_int8:
        is_plain = layer.activation in (Activation.NONE, Activation.RELU)
        return problem.size == 3 and is_plain and (cpu.is_arm or pack == 1)
    if _lacks_fp16(cpu, layer) or (cpu.is_arm and pack == 4):
        return False
    return problem.size == 3 or (problem.size == 5 and pack > 1)


def _count_depthwise(work: Work, cpu: Cpu, layer: Convolution, problem: _Problem) -> None:
    channels, kind = layer.num_output, precision(layer)
    pack, values = _input_pack(cpu, layer, channels), channels * problem.pixels
    work.add(f"depthwise_{kind}", calls=1, channels=channels)
    if not _has_depthwise_kernel(cpu, layer, problem, pack):
        if _lacks_fp16(cpu, layer) and not layer.is_int8:
            pack = min(pack, 4)
        kernel = f"depthwise_{kind}_by{pack}"
        work.add(kernel, products=values * problem.taps)
        if layer.requantizes:
            work.add(kernel, requantized=values)
        else:
            work.add(kernel, values=values)
        work.add_inline_activation(layer.activation, values, pack)
        return

    kernel = f"depthwise{problem.size}_stride{problem.stride}_{kind}_by{pack}"
    work.add(kernel, values=values, rows=channels * problem.height)
    if not layer.is_int8:
        work.add_activation_pass(layer.activation, values)
    elif pack == 1 and layer.requantizes:
        work.add(kernel, requantized=values)
    else:
        _count_rescaling(work, cpu, layer, channels, values)
