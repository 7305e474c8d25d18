"""Small ONNX models, with onnxruntime as their oracle."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from ncnnq.runtime.formats.onnx import import_onnx
from support.graphs import noise
from support.wheel import assert_close, run_wheel

SIGNED = np.int8(0)


def parse(signature, body, opset=13, **constants):
    """A model from ONNX's text form. A tuple is the shape of seeded weights, a list is int64."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> model {signature} {{ {body} }}'
    )
    for seed, (name, value) in enumerate(constants.items()):
        if isinstance(value, tuple):
            value = noise(value, seed) / np.float32(np.prod(value[1:]) ** 0.5)
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    for item in model.graph.output:
        item.type.tensor_type.ClearField("shape")
    return model


def run_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [item.name for item in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def as_fed(imported, name, x):
    """An ONNX input in the layout that the importer's notes call for."""
    is_nhwc = any(f"input {name} is NHWC" in note for note in imported.notes)
    return np.moveaxis(x, -1, -3) if is_nhwc else x


def check_import(model, *shapes, tolerance=1e-4, **options):
    """The imported `model` gives in stock ncnn what onnxruntime does, at each shape of `x`."""
    imported = import_onnx(model, **options)
    graph = imported.graph
    stated = tuple(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim)
    for shape in shapes or [stated]:
        x = noise(shape, 99)
        expected = run_onnxruntime(model, {"x": x})
        assert graph.output_names == list(expected)
        for name, actual in run_wheel(graph, {"x": as_fed(imported, "x", x[0])}).items():
            assert_close(np.squeeze(actual), np.squeeze(expected[name]), tolerance)
    return graph


def check_feeds(model, *samples, tolerance=1e-4, **options):
    """Like `check_import`, for named inputs with a batch of one. Ids are fed as int32."""
    graph = import_onnx(model, **options).graph
    for sample in samples:
        blobs = {}
        for name in graph.input_names:
            is_ids = any(layer.type_name == "Embed" for layer in graph.readers(name))
            blobs[name] = sample[name][0].astype(np.int32 if is_ids else np.float32)
        actual = run_wheel(graph, blobs)
        expected = run_onnxruntime(model, sample)
        assert list(actual) == list(expected)
        for name, y in expected.items():
            assert_close(np.squeeze(actual[name]), np.squeeze(y).astype(np.float32), tolerance)
    return graph


def kinds(graph):
    """How many layers of each type follow the inputs."""
    return Counter(layer.type_name for layer in graph if layer.type_name != "Input")


def qdq_model(zero=SIGNED, step=0.03, channels=4, groups=1):
    """Conv, Relu and Gemm in QDQ form. The arguments are those of the Conv, which is named c."""
    body = f"""
        xq = QuantizeLinear(x, step, zero) xd = DequantizeLinear(xq, step, zero)
        wd = DequantizeLinear<axis=0>(w, w_steps)
        c = Conv<group={groups}>(xd, wd, bias) r = Relu(c) f = Flatten(r)
        fq = QuantizeLinear(f, f_step, signed) fd = DequantizeLinear(fq, f_step, signed)
        vq = QuantizeLinear(v, v_step, signed) vd = DequantizeLinear(vq, v_step, signed)
        y = Gemm(fd, vd)"""
    weight = np.random.default_rng(0).integers(-127, 128, (8, channels // groups, 3, 3), np.int8)
    constants = {"w": weight, "w_steps": np.linspace(1e-3, 2e-3, 8, dtype=np.float32)}
    constants |= {"bias": (8,), "f_step": 0.04, "signed": SIGNED, "v": (72, 5), "v_step": 0.02}
    signature = f"(float[1,{channels},5,5] x) => (float y)"
    return parse(signature, body, step=step, zero=zero, **constants)
