import pytest

from ncnnq.quant.optimize import Options
from support.optimizing import binary, chain, checked, conv, global_pool, layer


def widths(*layers, keep=(), **options):
    """The outputs of each convolution but the last, once optimized."""
    result = checked(chain(*layers), keep=keep, options=Options(**options))
    return [x.num_output for x in result if "Convolution" in x.type_name][:-1]


def pointwise(channels, outputs, **params):
    return conv(channels=channels, num_output=outputs, bias_term=1, activation_type=1, **params)


def depthwise(channels):
    form = {"kernel_w": 3, "pad_left": 1, "bias_term": 1, "group": channels}
    return conv("ConvolutionDepthWise", channels=channels, num_output=channels, **form)


@pytest.mark.parametrize(("count", "padded"), [(58, 64), (116, 120), (20, 24), (24, 24), (3, 3)])
def test_a_bottleneck_is_padded_where_that_adds_little(count, padded):
    between = (layer("Sigmoid"), depthwise(count), layer("PReLU", num_slope=count))
    assert widths(pointwise(4, count), *between, pointwise(count, 4)) == [padded] * 2


def test_a_residual_stream_and_a_concat_are_padded_as_a_whole():
    steps = [
        *(pointwise(4, 14, output="a"), pointwise(14, 14), binary("ADD", ".", "a", output="b")),
        *(layer("Pooling", kernel_w=3, pad_left=1, output="c"), pointwise(4, 21, inputs=["x"])),
        *(layer("Concat", ["b", ".", "c"]), pointwise(49, 4)),
    ]
    assert widths(*steps) == [16, 16, 24]


@pytest.mark.parametrize("cut", ["Slice", "Crop"])
@pytest.mark.parametrize(("half", "padded"), [(58, 64), (60, 64), (116, 120)])
def test_a_shufflenet_stage_is_padded(cut, half, padded):
    steps = [pointwise(4, half, output="kept0"), pointwise(4, half, inputs=["x"])]
    for unit in range(1, 5):
        both, kept, used = (f"{name}{unit}" for name in ("both", "kept", "used"))
        steps.append(layer("Concat", [f"kept{unit - 1}", "."]))
        steps.append(layer("ShuffleChannel", output=both, group=2))
        if cut == "Slice":
            steps.append(layer("Slice", slices=[-233, -233]))
            steps[-1].outputs = [kept, used]
        else:
            steps.append(layer("Crop", [both], kept, starts=[0], ends=[half], axes=[0]))
            steps.append(layer("Crop", [both], used, starts=[half], ends=[2 * half], axes=[0]))
        steps.append(pointwise(half, half, inputs=[used]))
    steps += [layer("Concat", ["kept4", "."]), pointwise(2 * half, 4)]
    assert widths(*steps) == [padded] * 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: [layer("Softmax")],
        lambda: [layer("LRN", local_size=3)],
        lambda: [layer("Crop", starts=[1], ends=[-1], axes=[1])],
        lambda: [global_pool(), binary("MUL", "blob0", ".")],
        lambda: [pointwise(14, 1), binary("MUL", "blob0", ".")],
    ],
)
def test_channels_that_another_layer_counts_stay(make):
    assert widths(pointwise(4, 14), *make(), pointwise(14, 4))[0] == 14


def test_channels_that_are_seen_or_have_stored_scales_stay():
    assert widths(pointwise(4, 14), pointwise(14, 4), keep=["blob0"]) == [14]
    assert widths(pointwise(4, 14), pointwise(14, 4), scaled=["layer1"]) == [14]
