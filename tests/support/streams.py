"""A small recurrent model, and streaming by hand in the wheel."""

import numpy as np

from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.wiring import Input
from support.graphs import graph_of
from support.pipeline import conv
from support.wheel import run_wheel

FRAME, STATE = (32, 4, 8), (32, 4, 8)
CARRY = {"state": "next"}


def recurrent_model(memory=0.8):
    """next = heard(frame) + kept(state), where `kept` shrinks by `memory`; clean = f(next)."""
    graph = graph_of(
        Input("frame", [], ["frame"], c=FRAME[0], h=FRAME[1], w=FRAME[2]),
        Input("state", [], ["state"], c=STATE[0], h=STATE[1], w=STATE[2]),
        conv("heard", "frame", 32, 32, 3),
        conv("kept", "state", 32, 32),
        layer_type("BinaryOp")("sum", ["heard", "kept"], ["sum"]),
        layer_type("Split")("split", ["sum"], ["inner", "next"]),
        conv("clean", "inner", 32, 32, 3),
    )
    rotation, _ = np.linalg.qr(graph.producer("kept").weights["weight"][..., 0, 0])
    graph.producer("kept").weights["weight"] = np.float32(memory * rotation)[..., None, None]
    return graph


def stream_in_wheel(graph, frames):
    state, results = np.zeros(STATE, np.float32), []
    for frame in frames:
        outputs = run_wheel(graph, {"frame": frame, "state": state}, ["next", "clean"])
        state = outputs["next"]
        results.append(outputs["clean"])
    return np.array(results, np.float64)
