import pytest

from support.optimizing import CHANNELS, batch_norm, binary, conv, layer, optimized

WIDE = 64
WIDE_IMAGES = [(WIDE, 5, 6), (WIDE, 3, 3)]


def test_groups_that_ncnn_cannot_run_in_int8_are_split():
    def split(*after, outputs=WIDE, **options):
        form = {"channels": WIDE, "num_output": outputs, "kernel_w": 3, "bias_term": 1}
        grouped = conv("ConvolutionDepthWise", group=2, activation_type=1, **form)
        options = {"for_int8": True, "rewrite": "grouped convolutions split"} | options
        return optimized(grouped, *after, shapes=WIDE_IMAGES, **options)

    assert split() == "Slice Convolution Convolution Concat"
    assert split(outputs=72) == split(outputs=16) == split(for_int8=False) == "ConvolutionDepthWise"
    assert split(whole=["layer0"]) == split(scaled=["layer0"]) == "ConvolutionDepthWise"
    assert split(conv(channels=WIDE)) == "ConvolutionDepthWise Convolution"


def test_linear_convolutions_in_a_row_merge_where_that_is_less_work():
    def merged(*steps, **options):
        return len(optimized(*steps, rewrite="convolutions in a row merged", **options).split())

    first = {"kernel_w": 3, "pad_left": 1, "stride_w": 2, "bias_term": 1}
    assert merged(conv(**first), conv(bias_term=1, activation_type=1)) == 1
    assert merged(conv(**first), conv(), whole=["layer0"]) == 2
    assert merged(conv(activation_type=1), conv()) == merged(conv(), conv(pad_left=1)) == 2
    assert merged(conv(num_output=1), conv(channels=1)) == 2


def pyramid(*readers, order=("up", "skip"), resize_type=1, **options):
    small = conv(num_output=WIDE, output="small")
    up = layer("Interp", output="up", resize_type=resize_type, height_scale=2, width_scale=2)
    skip = conv("Deconvolution", inputs=["x"], output="skip", kernel_w=2, stride_w=2)
    steps = (small, up, skip, layer("Concat", list(order), "both"), *readers)
    return optimized(*steps, rewrite="convolution moved before upsampling", **options)


@pytest.mark.parametrize("order", [("up", "skip"), ("skip", "up"), ("skip", "up", "skip"), ("up",)])
@pytest.mark.parametrize("resize_type", [1, 2, 3])
def test_a_convolution_mixes_enlarged_channels_while_they_are_small(order, resize_type):
    form = {"channels": WIDE + CHANNELS * (len(order) - 1), "inputs": ["both"], "bias_term": 1}
    readers = (conv(activation_type=1, **form), conv(**form))
    assert pyramid(*readers, order=order, resize_type=resize_type).count("Convolution Interp") == 2


def test_upsampling_stays_before_a_window_or_a_blob_that_is_seen():
    assert "BinaryOp" not in pyramid(conv(channels=WIDE + CHANNELS, kernel_w=3))
    assert "BinaryOp" not in pyramid(conv(channels=WIDE + CHANNELS), keep=["both"])
    assert "BinaryOp" not in pyramid(conv(channels=WIDE + CHANNELS, num_output=2 * WIDE))


def head(outputs, **params):
    form = {"channels": WIDE, "kernel_w": 3, "pad_left": 1, "inputs": ["x"]}
    return conv(num_output=outputs, **form | params)


def test_heads_of_one_blob_share_a_convolution():
    def merged(*heads, **options):
        rewrite = "sibling convolutions merged"
        return optimized(*heads, shapes=WIDE_IMAGES, rewrite=rewrite, **options)

    result = merged(head(2, activation_type=4), head(20, bias_term=1), head(8))
    assert result == "Convolution Crop Sigmoid Crop Crop"
    assert "Crop" not in merged(head(2), head(4, stride_w=2), head(4, pad_left=0))
    assert "Crop" not in merged(head(2), head(4), whole=["layer1"])
    assert "Crop" not in merged(head(128), head(128))


PARALLEL = {"rewrite": "parallel branches merged"}


@pytest.mark.parametrize("group", [1, 2, CHANNELS])
def test_a_repvgg_block_is_one_convolution(group):
    form = {"inputs": ["x"], "group": group}
    steps = [
        *(conv("ConvolutionDepthWise", kernel_w=3, pad_left=1, **form), batch_norm(output="a")),
        *(conv("ConvolutionDepthWise", bias_term=1, **form), binary("ADD", ".", "a", output="b")),
        *(batch_norm(inputs=["x"]), binary("ADD", "b", "."), binary("ADD", ".", "x")),
    ]
    assert optimized(*steps, layer("ReLU"), **PARALLEL) == "ConvolutionDepthWise"


def test_only_branches_with_the_same_centre_merge():
    def added(other, **params):
        main = conv(kernel_w=3, pad_left=1, output="a", **params)
        return optimized(main, conv(inputs=["x"], **other), binary("ADD", "a", "."), **PARALLEL)

    assert added({"stride_w": 2}, stride_w=2) == "Convolution"
    assert added({"kernel_h": 3, "pad_top": 1}) == "Convolution"
    assert "BinaryOp" in added({"activation_type": 1})
    assert "BinaryOp" in added({"kernel_w": 3, "pad_left": 2, "pad_right": 0, "pad_bottom": 0})
    assert "BinaryOp" in added({"kernel_w": 3, "pad_left": 2, "dilation_w": 2})


def test_a_shortcut_stays_exact_for_int8():
    steps = (conv(kernel_w=3, pad_left=1), binary("ADD", ".", "x"))
    assert optimized(*steps, for_int8=True, **PARALLEL) == "Convolution BinaryOp"


def test_scale_becomes_batch_norm():
    scale = layer("Scale", scale_data_size=CHANNELS, bias_term=1)
    assert optimized(scale, rewrite="Scale made BatchNorm") == "BatchNorm"
