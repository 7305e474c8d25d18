from ncnnq.quant import compare, quantize
from support.graphs import noise
from support.optimizing import chain, conv


def test_layers_that_the_optimizer_pads_or_splits_are_measured_against_their_like():
    graph = chain(
        conv(num_output=30, kernel_w=3, activation_type=1),
        conv(channels=30, num_output=3, kernel_w=5, pad_left=2),
    )
    samples = [noise((4, 12, 12), seed) for seed in range(8)]
    int8 = quantize(graph, samples, method="minmax", all_int8=True, threads=1).graph
    layers = compare(graph, int8, samples, layers=True, threads=1).analysis.layers
    names = {x.name: x.float_name for x in layers}
    assert names == {"layer0": "layer0", "layer1": "layer1", "layer1_sum": "layer1"}
    assert min(x.own_sqnr_db for x in layers) > 25
