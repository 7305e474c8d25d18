"""ONNX's own test cases for single nodes, converted and run in stock ncnn."""

import functools
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from ncnnq.runtime import NcnnqError, Net
from ncnnq.runtime.formats.onnx import OPERATORS, import_onnx
from support.onnx_models import as_fed
from support.wheel import run_wheel

# How many leading inputs are data. The others are weights or settings, and are bound as constants.
_DATA_INPUTS = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "MatMul", "GridSample", "And", "Or"), 2),
    **dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "CastLike"), 2),
    **dict.fromkeys(("Concat", "Einsum", "Max", "Min", "Sum", "Mean", "Where", "Attention"), 3),
}


@functools.cache
def cases_by_operator():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    found = defaultdict(list)
    for case in cases:
        nodes = case.model.graph.node
        if len(nodes) == 1 and "_expanded" not in case.name and nodes[0].op_type in OPERATORS:
            found[nodes[0].op_type].append(case)
    return found


def _array(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


@functools.cache
def refusals(name):
    return [refusal_of(case) for case in cases_by_operator()[name]]


def refusal_of(case):
    """Why the case is refused, or None if it passes. A wrong result fails an assertion."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, expected = (list(map(_array, items)) for items in case.data_sets[0])
    named = list(zip((item.name for item in model.graph.input), inputs, strict=True))
    count = _DATA_INPUTS.get(model.graph.node[0].op_type, 1)
    for name, array in named[count:]:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    try:
        imported = import_onnx(model)
    except NcnnqError as error:
        return str(error)
    graph, data = imported.graph, dict(named[:count])
    if any(np.size(data[name]) == 0 for name in graph.input_names):
        # A stated size of 0 is read as one that varies, so the refusal comes with the data.
        with pytest.raises(NcnnqError) as refusal:
            Net(graph).run(data)
        return str(refusal.value)
    samples = len(inputs[0]) if any("takes batches" in note for note in imported.notes) else 1
    runs = []
    for index in range(samples):
        blobs = {}
        for name in graph.input_names:
            x = np.asarray(data[name][index] if samples > 1 else data[name]).astype(np.float32)
            blobs[name] = as_fed(imported, name, x).reshape(graph.producer(name).shape)
        runs.append(run_wheel(graph, blobs))
    for item, wanted in zip(model.graph.output, expected, strict=True):
        actual = np.stack([run[item.name] for run in runs])
        assert np.squeeze(actual).shape == np.squeeze(wanted).shape, case.name
        # ncnn computes in float32, where the case has rounded to a narrower float.
        tolerance = {"float16": 2e-3, "bfloat16": 2e-2}.get(wanted.dtype.name, case.rtol)
        wanted = np.asarray(wanted).astype(np.float32)
        peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-2)
        np.testing.assert_allclose(
            actual.reshape(wanted.shape), wanted, 0, tolerance * peak, err_msg=case.name
        )
    return None
