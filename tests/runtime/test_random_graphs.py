"""Seeded graphs of mixed layers, against stock ncnn."""

import pytest

from ncnnq.runtime import Net
from support.random_graphs import Grower
from support.wheel import assert_close, run_wheel


def check_random_graph(seed):
    grower = Grower(seed)
    graph, inputs = grower.grow(12), {"in": grower.blobs["in"]}
    # An inner blob that is asked for must survive whatever is fused around it.
    outputs = list(dict.fromkeys([*graph.output_names, grower.pick(*graph.blob_names[1:])]))
    expected = run_wheel(graph, inputs, outputs)
    net = Net(graph, threads=1 + seed % 2)
    for blob, actual in net.run(inputs, outputs).items():
        assert_close(grower.blobs[blob], expected[blob])
        assert_close(actual, expected[blob])


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(seed):
    check_random_graph(seed)
