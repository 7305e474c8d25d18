"""A small image model, pictures for it, and a way to run commands."""

import numpy as np
from PIL import Image
from typer.testing import CliRunner

from ncnnq.quant.plan.decisions import FloatLayer
from ncnnq.quant.plan.plan import make_plan
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.activations import Activation
from ncnnq.runtime.layers.convolution import Convolution, ConvolutionDepthWise, InnerProduct
from ncnnq.runtime.layers.wiring import Input
from ncnnq.runtime.preprocess import Preprocessing
from support.graphs import graph_of, noise

SHAPE = (3, 12, 16)
RAW = Preprocessing(norm=(1,))


def conv(name, source, inputs, outputs, kernel=1, kind=Convolution, **params):
    """A convolution whose output blob has its name."""
    size = outputs * inputs * kernel**2 // params.get("group", 1)
    settings = {"bias_term": 1, "kernel_w": kernel, "pad_left": kernel // 2} | params
    return kind(name, [source], [name], num_output=outputs, weight_data_size=size, **settings)


def small_model():
    """data -> first -> depthwise -> last -> fc, for inputs of SHAPE only."""
    return graph_of(
        Input("data", [], ["data"], c=SHAPE[0], h=SHAPE[1], w=SHAPE[2]),
        conv("first", "data", 3, 8, 3, activation_type=Activation.RELU),
        conv("depthwise", "first", 8, 8, 3, ConvolutionDepthWise, group=8),
        conv("last", "depthwise", 8, 4),
        InnerProduct("fc", ["last"], ["out"], num_output=5, weight_data_size=5 * 4 * 12 * 16),
    )


def layer_named(graph, name):
    return next(layer for layer in graph if layer.name == name)


def arrays(count, shape=SHAPE):
    return [noise(shape, seed) * (1 + seed % 5) for seed in range(count)]


def pixels(width=20, height=14, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def save_pictures(folder, count=4):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{seed}.png" for seed in range(count)]
    for seed, path in enumerate(paths):
        Image.fromarray(pixels(seed=seed)).save(path)
    return paths


def invoke(app, *arguments):
    """Run a command. An exception that would be a traceback fails the test."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def sqnr(actual, expected):
    return 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())


def keeping_float(plan, names, reason="asked"):
    return make_plan(plan.graph, plan.layers | dict.fromkeys(names, FloatLayer(reason)))


def gemm_model():
    """For inputs of (8, 16). In int8 it needs ncnn 20241226."""
    params = {"transB": 1, "constantB": 1, "constantN": 32, "constantK": 16}
    return graph_of(
        Input("x", [], ["x"], h=8, w=16), layer_type("Gemm")("g", ["x"], ["y"], **params)
    )
