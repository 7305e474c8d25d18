"""What holds for every registered type, and for a user's own."""

import re
import runpy

import ncnn
import numpy as np
import pytest

from ncnnq.runtime import ModelError, Net, read_ncnn, write_ncnn
from ncnnq.runtime.formats import encode_ncnn
from ncnnq.runtime.layer import LAYER_TYPES
from support.corpus import ROOT
from support.graphs import graph_of, noise
from support.layers import make
from support.wheel import load_wheel

BUILT_IN = sorted(LAYER_TYPES)
FILTERS = {"num_output": 2, "kernel_w": 1, "weight_data_size": 6, "bias_term": 1}
BINS = {"pooled_width": 2, "pooled_height": 3}
ANCHORS = {"num_box": 1, "biases": (1.5, 2.5)}
# What a type needs, beyond its defaults, to be valid.
REQUIRED = {
    **{name: FILTERS for name in BUILT_IN if "conv" in name.lower()},
    **{name: {"kernel_w": 2} for name in ["Pooling", "Pooling1D", "Pooling3D", "Unfold"]},
    **{name: {"channels": 3} for name in ["BatchNorm", "InstanceNorm", "GroupNorm"]},
    **{name: {"affine_size": 3} for name in ["LayerNorm", "RMSNorm"]},
    **{name: {"scale_data_size": 3} for name in ["Scale", "Normalize"]},
    **dict.fromkeys(["ROIPooling", "ROIAlign"], BINS),
    **{name: {"n_fft": 8} for name in ["Spectrogram", "InverseSpectrogram"]},
    **{name: {"num_output": 2, "weight_data_size": 24} for name in ["RNN", "GRU", "LSTM"]},
    "Bias": {"bias_data_size": 3},
    "BinaryOp": {"with_scalar": 1, "b": 1 / 3},
    "Crop": {"starts_expr": "1", "ends_expr": "-(0w,1)", "axes_expr": "-1"},
    "DetectionOutput": {"num_class": 3},
    "Einsum": {"equation": tuple(b"ij->i")},
    "Embed": {"num_output": 2, "input_dim": 3, "weight_data_size": 6},
    "Fold": {"kernel_w": 2, "output_w": 4},
    "InnerProduct": {"num_output": 2, "weight_data_size": 6},
    "Gemm": {"constantB": 1, "constantN": 2, "constantK": 3},
    "Interp": {"resize_type": 1},
    "Cast": {"type_from": 1, "type_to": 1},
    "MemoryData": {"w": 3, "h": 2},
    "MultiHeadAttention": {"embed_dim": 4, "weight_data_size": 16},
    "Padding": {"per_channel_pad_data_size": 3},
    "PReLU": {"num_slope": 3},
    "PriorBox": {"min_sizes": (30.0,)},
    "PSROIPooling": {"output_dim": 2},
    "Reshape": {"w": -1},
    "Slice": {"slices": (-233,)},
    "ExpandDims": {"axes": (0,)},
    "YoloDetectionOutput": ANCHORS,
    "Yolov3DetectionOutput": {**ANCHORS, "mask": (0.0,), "anchors_scale": (32.0,)},
}


def test_every_type_of_the_wheel_is_registered():
    indices = {ncnn.layer_to_index(name) for name in BUILT_IN if name != "YoloV5Focus"}
    assert indices == set(range(len(indices)))
    assert ncnn.create_layer(len(indices)) is None


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_type_survives_writing_and_reading(name, tmp_path):
    inputs = {"Noop": 1, "SDPA": 3}.get(name, LAYER_TYPES[name].input_count[0])
    layer = make(name, inputs, **REQUIRED.get(name, {}))
    graph = graph_of(layer)
    if name not in ("ArgMax", "SPP"):
        write_ncnn(graph, tmp_path / "model.param")
        load_wheel(tmp_path / "model.param")
    # Keys of a later ncnn, one of each kind.
    free = (key for key in range(29, -1, -1) if key not in layer.declared_params)
    layer.params.update(zip(free, [7, 0.375, (1, 2), (0.5, -3.0), "+(0w,1)"], strict=False))
    files = encode_ncnn(graph)
    twin = read_ncnn(*files).producer("out0")
    assert (type(twin), twin.inputs, twin.params) == (type(layer), layer.inputs, layer.params)
    np.testing.assert_equal(twin.weights, layer.weights)
    assert encode_ncnn(read_ncnn(*files)) == files


def test_a_layer_that_cannot_run_blocks_only_its_own_blobs():
    relu = LAYER_TYPES["ReLU"]("relu", ["in0"], ["positive"])
    net, inputs = Net(graph_of(make("SPP"), relu)), {"in0": noise((2, 3, 3))}
    assert net.run(inputs, ["positive"])["positive"].min() == 0
    with pytest.raises(ModelError, match=r"tried \(SPP\)"):
        net.run(inputs)


def test_the_table_in_the_docs_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "layer_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["current_page"]()


def test_the_example_in_the_docs(monkeypatch):
    page = (ROOT / "docs" / "layers.md").read_text(encoding="utf-8")
    # This takes the name out of the registry again after the test.
    monkeypatch.setitem(LAYER_TYPES, "ClippedGain", None)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"__name__": "gain"})
    line = re.search(r"`(ClippedGain .*?)`", page)[1]
    gain, x = np.array([1, 2, 3], np.float32), noise((3, 4, 5))
    graph = read_ncnn(f"7767517\n2 2\nInput in0 0 1 in0\n{line}".encode(), gain.tobytes())
    net = Net(read_ncnn(*encode_ncnn(graph)))
    np.testing.assert_allclose(net.run({"in0": x})["out0"], np.minimum(x * gain[:, None, None], 4))
    assert "NumPy" not in [step.kernel for step in net.profile({"in0": x})]
