"""What the matrices of Gemm and attention see of the samples: some whole tokens."""

import math
from collections.abc import Mapping

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Shape
from ...runtime.layers.attention import MultiHeadAttention
from ...runtime.net import Net
from ..analysis.errors import non_finite_error
from ..data.samples import Samples
from ..data.subset import spread
from ..optimize.attention import split_attention
from ..optimize.matrices import is_linear_gemm
from ..parallel.mapping import Progress, Sample, map_samples

# By the name of a layer's matrix, the rows that it multiplies.
Tokens = dict[str, Array]

_FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES_IN_ALL = 512, 4096, 2**26
_FEWEST_SAMPLES = 32


def observe_tokens(
    graph: Graph,
    shapes: Mapping[str, Shape],
    samples: Samples,
    threads: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Tokens]:
    """By layer name. These layers need no ranges, so a part of the samples is enough."""
    graph, sources, lengths = graph.copy(), {}, []
    for layer in graph:
        if _reads_tokens(layer, shapes):
            lengths.append(shapes[layer.inputs[0]][0])
            sources[layer.name] = _expose(graph, layer)
    if not sources:
        return {}
    blobs = list(dict.fromkeys(blob for names in sources.values() for blob in names.values()))
    net = Net(graph, threads=1)
    widths = [shapes[blob][-1] for blob in blobs if blob in shapes]
    wanted = np.clip(_MOST_VALUES_IN_ALL / np.mean(widths) / len(blobs), _FEWEST_ROWS, _MOST_ROWS)
    count = max(_FEWEST_SAMPLES, math.ceil(wanted / max(np.median(lengths), 1)))
    chosen = samples.subset(spread(len(samples), count))

    def observe(sample: Sample) -> dict[str, Array]:
        found = {}
        for blob, x in net.peek(sample.inputs, blobs).items():
            if not np.isfinite(x).all():
                raise non_finite_error(graph, sample.inputs, blob)
            order = np.random.default_rng(sample.position).permutation(len(x))
            found[blob] = x[order[: math.ceil(wanted / len(chosen))]]
        return found

    parts = list(map_samples(observe, chosen, threads, progress, "tokens"))
    rows = {blob: np.concatenate([part.pop(blob) for part in parts]) for blob in blobs}
    return {name: {key: rows[blob] for key, blob in x.items()} for name, x in sources.items()}


def _reads_tokens(layer: Layer, shapes: Mapping[str, Shape]) -> bool:
    count = layer.source_count if isinstance(layer, MultiHeadAttention) else is_linear_gemm(layer)
    ranks = {len(shapes.get(blob, ())) for blob in layer.inputs[:count]}
    return ranks == {2} and layer.outputs[0] in shapes


def _expose(graph: Graph, layer: Layer) -> dict[str, str]:
    """The blob that each matrix reads. Attention is split, since its last one has none."""
    if not isinstance(layer, MultiHeadAttention):
        return {"B": graph.origin(layer.inputs[0])}
    projections, core, last = split_attention(layer, graph.unused_name, sdpa=True)
    graph.replace(layer, *projections, *core, last)
    pairs = zip(layer.matrices(), (*projections, last), strict=True)
    return {matrix.name: graph.origin(gemm.inputs[0]) for matrix, gemm in pairs}
