"""Checks for the layers whose int8 form comes from their weights alone."""

import numpy as np

from ncnnq.runtime import read_ncnn
from ncnnq.runtime.formats import encode_ncnn
from ncnnq.runtime.formats.weights import TAG_INT8
from ncnnq.runtime.layers.blocks import pack
from support.graphs import check_against_wheel, fill_weights, graph_of


def check_float_and_int8(layer, *arrays):
    check_against_wheel(layer, *arrays)
    check_against_wheel(as_int8(layer), *arrays)


def check_block_quantized(layer, term, *arrays):
    """Any bytes give what they give in the wheel, and both layouts survive reading."""
    layer.int8_scale_term = term
    rng = np.random.default_rng(0)
    bits = layer.block_format.bits
    for matrix in layer.matrices():
        levels = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), matrix.shape).clip(-127)
        layer.weights[matrix.name] = pack(levels.astype(np.int8), bits)
        shape = layer.block_format.scale_shape(matrix.shape)
        scales = rng.uniform(2, 4, shape) * rng.choice([-1, 1], shape) * 2**bits
        layer.weights[matrix.scales.name] = scales.astype(np.float32)
    check_against_wheel(layer, *arrays)
    files = {}
    for tagged in (False, True):
        layer.tags_blocks = tagged
        files[tagged] = encode_ncnn(graph_of(layer))
        assert encode_ncnn(read_ncnn(*files[tagged])) == files[tagged]
    assert files[True][1].replace(TAG_INT8.to_bytes(4, "little"), b"") == files[False][1]
    assert len(files[True][1]) == len(files[False][1]) + 4 * len(layer.matrices())


def as_int8(layer):
    fill_weights([layer])
    return layer.to_int8(layer.weight_scales())
