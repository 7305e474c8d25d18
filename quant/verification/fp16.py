"""Phones and GPUs hold blobs and constants in fp16. Where that ruins a model, it is masked."""

import bisect
from typing import NamedTuple

import numpy as np

from ...runtime.compatibility.rule import Off
from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer
from ...runtime.layers.arithmetic import BinaryOp
from ...runtime.layers.primitives import round_to_float16
from ...runtime.layers.wiring import Input, Split
from ...runtime.shapes import id_blobs
from ..data.samples import Samples
from .check import Checker

# In a stream, errors take some steps to build up.
_SAMPLES, _STEPS = 4, 16
# fp16 flips some roundings, which can move the score of a few samples by a few dB. A greater
# loss, to a score that is no longer good, means overflow or underflow.
_RUIN_DB, _GOOD_DB = 6.0, 25.0


class Guarded(NamedTuple):
    graph: Graph
    # The scores on a few samples: as on a PC, and as on a phone.
    fp32_db: float
    fp16_db: float


def guard_fp16(graph: Graph, checker: Checker, samples: Samples) -> Guarded:
    """The model, with fp16 off for as few of its first layers as it takes."""
    few = samples[: _STEPS if samples.carry else _SAMPLES]
    scores = checker.scores({"fp32": graph, "fp16": as_on_phones(graph)}, few)
    fp32_db, fp16_db = scores["fp32"].overall_db, scores["fp16"].overall_db
    enough = min(fp32_db - _RUIN_DB, _GOOD_DB)
    if fp16_db >= enough:
        return Guarded(graph, fp32_db, fp16_db)

    def score(count: int) -> float:
        return checker.score(as_on_phones(_without_fp16(graph, count)), few).overall_db

    count = bisect.bisect_left(range(len(graph)), True, key=lambda n: score(n) >= enough)
    return Guarded(_without_fp16(graph, count), fp32_db, score(count))


def _without_fp16(graph: Graph, count: int) -> Graph:
    """ncnn does not convert fp16 for a masked layer, so the mask has to start at the inputs."""
    graph = graph.copy()
    for layer in list(graph)[:count]:
        if not isinstance(layer, Input):
            layer.feature_mask |= Off.FP16
    return graph


class RoundToHalf(Layer):
    """What storing a float blob in fp16 does to it."""

    traced = True

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        # The copy is free, and keeps this out of other kernels, which would be compiled anew.
        return x if x.dtype == np.int8 else round_to_float16(np.concatenate([x]))


def as_on_phones(graph: Graph) -> Graph:
    """A copy that holds in fp16 what ncnn on ARM does by default. Its sums stay float32."""
    layers: list[Layer] = []
    # An empty cache has to reach its layer as it is.
    exact = {*id_blobs(graph), *graph.cache_names}
    rounded: set[str] = set()
    for original in graph:
        layer = original.copy()
        if layer.feature_mask & Off.FP16_STORAGE or not layer.traced or isinstance(layer, Split):
            layers.append(layer)
            continue
        for index, blob in enumerate(layer.inputs):
            if blob not in rounded and blob not in exact:
                # No blob's name has a space in it.
                layer.inputs[index] = name = f"{blob} for {layer.outputs[0]} {index}"
                layers.append(RoundToHalf(name, [blob], [name]))
        _round_constants(layer)
        layers.append(layer)
        if layer.inputs:
            layer.outputs = [f"{blob} exact" for blob in original.outputs]
            layers += [RoundToHalf(blob, [f"{blob} exact"], [blob]) for blob in original.outputs]
            rounded.update(original.outputs)
    return Graph(layers)


def _round_constants(layer: Layer) -> None:
    names = ["input_scale"] if layer.is_int8 else layer.output_terms or ()
    with np.errstate(over="ignore"):
        for name in layer.weights.keys() & names:
            layer.weights[name] = layer.weights[name].astype(np.float16).astype(np.float32)
        if isinstance(layer, BinaryOp):
            layer.b = float(np.float16(layer.b))
