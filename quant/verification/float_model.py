"""Signs, in the float model itself, that its samples are not what it was made for."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...runtime.errors import DataError, ModelError
from ...runtime.execution.remembering import RememberingNet
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.threads import ordered_map
from ..analysis.histogram import Histogram

_FEWEST_CLASSES, _FEWEST_PICTURES = 10, 8
_ADVICE = "Check the preprocessing: mean, norm and channel order must be those of training."


def check_float_model(
    net: RememberingNet,
    outputs: Sequence[str],
    inputs: Sequence[Mapping[str, Array]],
    histograms: Mapping[str, Histogram],
    are_varied_pictures: bool,
    threads: int | None,
) -> Iterator[str]:
    """Warnings. It refuses a model whose outputs could not tell a good int8 model from a bad."""
    if not outputs:
        raise ModelError("no output of this model can be computed from its inputs, to be checked")
    dead = [name for name, histogram in histograms.items() if not histogram.peak]
    results = list(ordered_map(lambda sample: net.run(sample, outputs), inputs, threads))
    is_silent = not any(np.any(x) for result in results for x in result.values())
    if is_silent or (_all_alike(results) and not _all_alike(inputs)):
        cause = f", and the input of layer {dead[0]} is always zero" if dead else ""
        raise DataError(
            f"the float model's outputs never change on these samples{cause}. {_ADVICE}"
        )
    if dead:
        yield f"The input of {', '.join(dead[:4])} is zero on every sample. {_ADVICE}"
    scores = [result[outputs[0]].squeeze() for result in results]
    classifies = len(outputs) == 1 and all(
        x.ndim == 1 and x.size >= _FEWEST_CLASSES for x in scores
    )
    if classifies and are_varied_pictures and len(scores) >= _FEWEST_PICTURES:
        picks = {int(x.argmax()) for x in scores}
        if len(picks) == 1:
            yield f"The float model picks class {picks.pop()} for every picture. {_ADVICE}"


def _all_alike(samples: Sequence[Mapping[str, Array]]) -> bool:
    return all(np.array_equal(x, samples[0][name]) for item in samples for name, x in item.items())


def blind_layers(graph: Graph, inputs: Sequence[Mapping[str, Array]]) -> dict[str, str]:
    """By layer name, an input that was always zero, although the layer's range depends on it."""
    zeros = [name for name in inputs[0] if not any(np.any(sample[name]) for sample in inputs)]
    causes, constant, found = {name: name for name in zeros}, set(zeros), {}
    for layer in graph:
        if constant.issuperset(layer.inputs) and layer.outputs[0] not in inputs[0]:
            constant.update(layer.outputs)
        if not (cause := next((causes[x] for x in layer.inputs if x in causes), None)):
            continue
        if layer.needs_calibration:
            found[layer.name] = cause
        if not layer.has_int8_form or layer.outputs[0] in constant:
            causes |= dict.fromkeys(layer.outputs, cause)
    return found
