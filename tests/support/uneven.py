"""Small models with very uneven channels, and smooth inputs: what makes int8 hard in practice."""

import numpy as np

from ncnnq.runtime import Net
from ncnnq.runtime.layers.activations import Activation
from ncnnq.runtime.layers.convolution import ConvolutionDepthWise
from ncnnq.runtime.layers.elementwise import Swish
from support.graphs import graph_of, noise
from support.pipeline import conv, sqnr
from support.wheel import run_wheel

RELU = {"activation_type": Activation.RELU}


def smooth_images(count, shape=(3, 12, 12), seed=0):
    """Neighbouring pixels are alike, as in photographs."""
    walks = (noise(shape, 1000 * seed + n).cumsum(axis=1).cumsum(axis=2) for n in range(count))
    return [walk / 6 for walk in walks]


def make_uneven(producer, depthwise):
    """Spread the channels between two layers over three decades."""
    gains = np.geomspace(0.03, 30, producer.num_output, dtype=np.float32)
    producer.weights["weight"] = producer.weights["weight"] * gains[:, None, None, None]
    producer.weights["bias"] = producer.weights["bias"] * gains
    depthwise.weights["weight"] = depthwise.weights["weight"] / gains[:, None, None, None]


def uneven_model(swish=False):
    """data -> stem -> expand -> (Swish) -> depthwise -> project -> head, with ReLU elsewhere."""
    expand = conv("expand", "stem", 16, 16, **({} if swish else RELU))
    source = "swish" if swish else "expand"
    depthwise = conv("depthwise", source, 16, 16, 3, ConvolutionDepthWise, group=16, **RELU)
    graph = graph_of(
        conv("stem", "data", 3, 16, 3, **RELU),
        expand,
        *([Swish("swish", ["expand"], ["swish"])] if swish else []),
        depthwise,
        conv("project", "depthwise", 16, 32, **RELU),
        conv("head", "project", 32, 16, 3),
    )
    make_uneven(expand, depthwise)
    return graph


def wheel_sqnr(float_graph, int8_graph, images=None, blob=None):
    """On unseen inputs, with the int8 model run by stock ncnn as it is by default."""
    blob = blob or float_graph.output_names[0]
    net, name = Net(float_graph, threads=1), float_graph.input_names[0]
    feeds = [{name: x} for x in images or smooth_images(4, seed=1)]
    expected = [net.run(feed, [blob])[blob] for feed in feeds]
    actual = [run_wheel(int8_graph, feed, [blob], winograd=True)[blob] for feed in feeds]
    return sqnr(np.array(actual, np.float64), np.array(expected, np.float64))
