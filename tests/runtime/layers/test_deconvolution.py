import pytest

from support.layers import check, check_refused

GEOMETRIES = [
    {},
    {"stride_w": 2, "pad_left": 1, "output_pad_right": 1},
    {"stride_w": 4, "stride_h": 1, "dilation_h": 2, "activation_type": 1},
    {"stride_w": 2, "pad_left": 1, "pad_right": 0, "pad_top": 2, "output_pad_bottom": 3},
    {"stride_w": 2, "pad_left": -233, "output_w": 12, "output_h": 9},
    {"stride_w": 2, "pad_left": -234, "output_w": 12, "output_h": 9},
    {"dilation_w": 2, "activation_type": 3, "activation_params": (-0.5, 0.5)},
]
# The type, its input and output channels, and its groups.
FORMS = [
    ("Deconvolution", 3, 8, 1),
    ("DeconvolutionDepthWise", 8, 8, 8),
    ("DeconvolutionDepthWise", 4, 6, 2),
]


def grouping(name, groups):
    return {} if name == "Deconvolution" else {"group": groups}


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize(("name", "inputs", "outputs", "groups"), FORMS)
def test_matches_the_wheel(name, inputs, outputs, groups, geometry):
    weights = {"num_output": outputs, "weight_data_size": inputs * outputs * 6 // groups}
    params = {"kernel_w": 3, "kernel_h": 2, "bias_term": len(geometry) % 2, **geometry}
    check(name, (inputs, 5, 6), **weights, **params, **grouping(name, groups))


@pytest.mark.parametrize(("name", "inputs", "outputs", "groups"), FORMS)
def test_weights_as_inputs(name, inputs, outputs, groups):
    blobs = [(inputs, 5, 6), (inputs, outputs // groups, 2, 3), (outputs,)]
    check(name, *blobs, dynamic_weight=1, bias_term=1, stride_w=2, **grouping(name, groups))


def test_refusals():
    params = {"num_output": 2, "kernel_w": 1, "weight_data_size": 6}
    check_refused("3 channels, but its input is (4, 2, 2)", "Deconvolution", (4, 2, 2), **params)
    check_refused("cannot cut", "Deconvolution", (3, 2, 2), pad_left=1, **params)
    check_refused("no SAME_UPPER", "Deconvolution", (3, 2, 2), output_w=2, **params)
    check_refused("past the limit", "Deconvolution", (3, 2, 2), stride_w=10**6, **params)
