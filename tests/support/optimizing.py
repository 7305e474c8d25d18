"""Short ways to write small graphs, and the check that every optimizer test makes."""

import math

import numpy as np

from ncnnq.quant.optimize import KERNEL_REWRITES, Options, optimize
from ncnnq.runtime.formats import encode_ncnn
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.arithmetic import Binary
from support.graphs import graph_of, noise
from support.wheel import assert_close, run_wheel

CHANNELS = 4
IMAGES = ((CHANNELS, 6, 7), (CHANNELS, CHANNELS, CHANNELS))


def layer(kind, inputs=None, output=None, weights=None, **params):
    """A layer for `chain`, which wires what is left out here."""
    return layer_type(kind)("", inputs or [], [output] if output else [], weights, **params)


def conv(kind="Convolution", *, channels=CHANNELS, **params):
    result = layer(kind, **{"num_output": CHANNELS, "kernel_w": 1} | params)
    per_filter = channels // result.groups * math.prod(result.kernel)
    result.weight_data_size = result.num_output * per_filter
    return result


def dense(size=CHANNELS, **params):
    return layer("InnerProduct", num_output=CHANNELS, weight_data_size=CHANNELS * size, **params)


def scalar(operation, value, **params):
    return layer("BinaryOp", op_type=Binary[operation], with_scalar=1, b=value, **params)


def binary(operation, *inputs, **params):
    return layer("BinaryOp", list(inputs), op_type=Binary[operation], **params)


def constant(name, shape):
    sizes = dict(zip("whc", reversed(shape), strict=False))
    return layer("MemoryData", output=name, **sizes)


def batch_norm(**params):
    return layer("BatchNorm", channels=CHANNELS, eps=1e-3, **params)


def global_pool(**params):
    return layer("Pooling", pooling_type=1, global_pooling=1, **params)


def chain(*layers):
    """Each layer reads the one before it, which "." also names. The input is x."""
    previous = "x"
    for index, step in enumerate(layers):
        step.name = f"layer{index}"
        step.outputs = step.outputs or [f"blob{index}"]
        if step.type_name != "MemoryData":
            step.inputs = [previous if blob == "." else blob for blob in step.inputs or ["."]]
            previous = step.outputs[0]
    return graph_of(*layers)


def optimized(*layers, shapes=IMAGES, keep=(), rewrite=None, **options):
    """The layer types that are left, after checking in stock ncnn that no result has changed.

    Of the rewrites for ncnn's kernels, only the one named `rewrite` runs.
    """
    options = Options(without=KERNEL_REWRITES.keys() - {rewrite}, **options)
    result = checked(chain(*layers), shapes, keep, options)
    return " ".join(x.type_name for x in result if x.type_name not in ("Input", "Split"))


def checked(graph, shapes=IMAGES, keep=(), options=None):
    """The optimized graph. Each blob that keeps its name has kept its values in stock ncnn."""
    before = encode_ncnn(graph)
    result = optimize(graph, keep, {"x": shapes[0]}, options)
    assert encode_ncnn(graph) == before
    assert result.input_names == graph.input_names
    outputs = [b for b in graph.output_names if graph.producer(b).type_name != "MemoryData"]
    assert set(result.output_names) - set(keep) == set(outputs) - set(keep)
    survivors = [blob for blob in graph.blob_names if result.has_blob(blob)]
    for shape in shapes:
        inputs = {"x": noise(shape) * 2}
        expected, actual = (run_wheel(model, inputs, survivors) for model in (graph, result))
        for blob in survivors:
            if blob in outputs or blob in keep:
                assert actual[blob].shape == expected[blob].shape
            assert np.isfinite(expected[blob]).all()
            assert_close(actual[blob].ravel(), expected[blob].ravel(), 1e-4)
    return result
