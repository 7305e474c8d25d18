"""Checks for the layers whose int8 form comes from their weights alone."""

import numpy as np
import pytest

from ncnnq.quant.plan.weight_only import to_int8, weight_scale_rows
from ncnnq.runtime import read_ncnn, write_ncnn
from ncnnq.runtime.errors import ModelError
from ncnnq.runtime.execution.reference import run_layer
from ncnnq.runtime.formats import encode_ncnn
from support.graphs import check_against_wheel, fill_weights, graph_of, noise
from support.wheel import load_wheel


def check_float_and_int8(layer, *arrays):
    check_against_wheel(layer, *arrays)
    check_against_wheel(as_int8(layer), *arrays)


def check_block_quantized(layer, term, folder):
    """The wheel reads exactly the bytes that we write, and any bytes survive our reading."""
    layer.int8_scale_term = term
    param, weights = folder / "model.param", folder / "model.bin"
    write_ncnn(graph_of(layer), param)
    load_wheel(param)
    content = np.random.default_rng(0).bytes(weights.stat().st_size)
    assert encode_ncnn(read_ncnn(param, content), fp16=True)[1] == content
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(AssertionError):
        load_wheel(param)
    with pytest.raises(ModelError, match="but not run"):
        run_layer(layer, [noise((2, 70))])


def as_int8(layer):
    fill_weights([layer])
    return to_int8(layer, weight_scale_rows(layer))
