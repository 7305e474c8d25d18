"""The ncnn wheel as an oracle."""

import tempfile
from pathlib import Path

import ncnn
import numpy as np

from ncnnq.runtime import write_ncnn


class _Focus(ncnn.Layer):
    def __init__(self):
        super().__init__()
        self.one_blob_only = True

    def forward(self, bottom, top, opt):
        x = np.array(bottom)
        y = np.concatenate([x[:, ::2, ::2], x[:, 1::2, ::2], x[:, ::2, 1::2], x[:, 1::2, 1::2]])
        top.clone_from(ncnn.Mat(y), opt.blob_allocator)
        return 0


# The wheel does not own custom layers, so they are kept alive here.
_custom_layers = []


def _new_focus():
    _custom_layers.append(_Focus())
    return _custom_layers[-1]


def load_wheel(param, *, winograd=False, packing=True):
    """Stock ncnn in full float32, with the .bin beside `param`."""
    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.use_vulkan_compute = False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    net.opt.use_winograd_convolution = winograd
    net.opt.use_packing_layout = packing
    if "YoloV5Focus" in Path(param).read_text(encoding="utf-8"):
        net.register_custom_layer("YoloV5Focus", _new_focus, lambda layer: None)
    assert net.load_param(str(param)) == 0
    assert net.load_model(str(Path(param).with_suffix(".bin"))) == 0
    return net


def extract(net, inputs, outputs):
    arrays = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
    with net.create_extractor() as extractor:
        extractor.set_light_mode(False)
        for name, array in arrays.items():
            extractor.input(name, ncnn.Mat(array).clone())
        results = {}
        for name in outputs:
            status, mat = extractor.extract(name)
            assert status == 0, f"ncnn cannot compute {name}"
            results[name] = np.zeros(0, np.float32) if mat.empty() else np.array(mat)
        return results


def run_wheel(graph, inputs, outputs=None, **options):
    """Write `graph` and run it in stock ncnn."""
    with tempfile.TemporaryDirectory() as folder:
        param = Path(folder) / "model.param"
        write_ncnn(graph, param)
        return extract(load_wheel(param, **options), inputs, outputs or graph.output_names)


def assert_close(actual, expected, tolerance=1e-3):
    """Equal shapes, and no difference above `tolerance` of the largest expected value."""
    assert actual.shape == expected.shape
    peak = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * peak)
