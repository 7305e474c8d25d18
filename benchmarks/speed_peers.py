"""int8 inference against onnxruntime and OpenVINO, each quantized by its own tools."""

import contextlib
import functools
import io
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter
from sequence_models import CASES
from speed_inference import THREADS
from speed_models import Model, Settings, load_model, model_folder, print_head, print_row

from ncnnq.quant.analysis.timing import interleaved_medians
from ncnnq.runtime import Graph, Net

Run = Callable[[], object]
Feed = dict[str, np.ndarray]
MODELS = ("resnet50", "mobilenetv2", "yolo11n")


def resnet_as_onnx(graph: Graph) -> onnx.ModelProto:
    """The corpus has ResNet-50 only in ncnn's format."""
    nodes, weights = [], []
    for layer in graph:
        inputs, output = [graph.origin(blob) for blob in layer.inputs], layer.outputs[0]
        for name, array in layer.weights.items():
            weights.append(numpy_helper.from_array(array, f"{layer.name}.{name}"))
            inputs.append(weights[-1].name)
        match layer.type_name:
            case "Convolution":
                steps = [("Conv", {"strides": layer.stride, "pads": [layer.pad_left] * 4})]
                steps += [("Relu", {})] * layer.activation_type
            case "Pooling" if layer.global_pooling:
                steps = [("GlobalAveragePool", {}), ("Flatten", {})]
            case "Pooling":
                steps = [("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4})]
            case "Eltwise":
                steps = [("Add", {})]
            case "InnerProduct":
                steps = [("Gemm", {"transB": 1})]
            case other:
                steps = {"BinaryOp": [("Add", {})], "ReLU": [("Relu", {})]}.get(other, [])
        for index, (operator, attributes) in enumerate(steps, 1 - len(steps)):
            result = f"{output}.{operator}" if index else output
            nodes.append(helper.make_node(operator, inputs, [result], **attributes))
            inputs = [result]
    ends = [
        [helper.make_tensor_value_info(names[0], onnx.TensorProto.FLOAT, shape)]
        for names, shape in ((graph.input_names, (1, 3, 224, 224)), (graph.output_names, (1, 1000)))
    ]
    body = helper.make_graph(nodes, "resnet", *ends, weights)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def _reads_tokens(feed: Feed) -> bool:
    return any(x.dtype == np.int64 for x in feed.values())


def onnxruntime_runs(path: Path, feed: Feed, threads: int) -> Iterator[Run]:
    import onnxruntime
    from onnxruntime import quantization as q
    from onnxruntime.transformers.optimizer import optimize_model

    onnxruntime.disable_telemetry_events()

    class Reader(q.CalibrationDataReader):
        def __init__(self) -> None:
            self.pending = [feed]

        def get_next(self) -> dict[str, np.ndarray] | None:
            return self.pending.pop() if self.pending else None

    def static(form: q.QuantFormat, source: Path, result: Path) -> None:
        settings = {"per_channel": True, "activation_type": q.QuantType.QUInt8}
        q.quantize_static(source, result, Reader(), form, **settings)

    def fused_and_dynamic(source: Path, result: Path) -> None:
        """What its guide advises for transformers."""
        optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(result))
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        q.quantize_dynamic(result, result, extra_options=options)

    ways = [functools.partial(static, x) for x in (q.QuantFormat.QDQ, q.QuantFormat.QOperator)]
    for way in [q.quantize_dynamic, fused_and_dynamic] if _reads_tokens(feed) else ways:
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "int8.onnx")
            way(path, result)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 3
            # Or its threads would spin on into the next contender's turn.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            yield functools.partial(onnxruntime.InferenceSession(result, options).run, None, feed)


def openvino_runs(path: Path, feed: Feed, threads: int) -> Iterator[Run]:
    # OpenVINO and NNCF send usage statistics unless this is set.
    os.environ["CI"] = "true"
    import nncf
    import openvino

    nncf.disable_logging()
    core = openvino.Core()
    for preset in nncf.QuantizationPreset:
        with contextlib.redirect_stdout(io.StringIO()):
            model = core.read_model(path)
            model.reshape({name: x.shape for name, x in feed.items()})
            kind = nncf.ModelType.TRANSFORMER if _reads_tokens(feed) else None
            data = nncf.Dataset([feed])
            model = nncf.quantize(model, data, preset=preset, subset_size=1, model_type=kind)
        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        request = core.compile_model(model, "CPU", options).create_infer_request()
        yield functools.partial(request.infer, feed, share_inputs=True, share_outputs=True)


def _race(model: Model, path: Path, threads: int, seconds: float) -> list[float]:
    inputs = model.inputs()
    contenders = {("ncnnq", 0): functools.partial(Net(model.int8, threads).run, inputs)}
    ends = zip(onnx.load(path).graph.input, inputs.values(), strict=False)
    feed = {
        end.name: x[None].astype(helper.tensor_dtype_to_np_dtype(end.type.tensor_type.elem_type))
        for end, x in ends
    }
    for peer in (onnxruntime_runs, openvino_runs):
        runs = peer(path, feed, threads)
        contenders |= {(peer.__name__, index): run for index, run in enumerate(runs)}
    times = interleaved_medians(contenders, seconds)
    peers = dict.fromkeys(name for name, _ in times)
    return [min(time for (name, _), time in times.items() if name == peer) for peer in peers]


def other_runtimes(settings: Settings) -> None:
    logging.disable(logging.WARNING)
    print_head("int8 ms, 1 thread / 2 threads", "ncnnq", "onnxruntime", "OpenVINO")
    for name in (*MODELS, *(["minilm"] if settings.transformers else [])):
        model = load_model(settings, name)
        with tempfile.TemporaryDirectory() as folder:
            given, path = model_folder(settings.corpus, name) / "model.onnx", Path(folder, "m.onnx")
            given = settings.transformers / CASES[name].model if name in CASES else given
            exported = onnx.load(given) if given.exists() else resnet_as_onnx(model.float)
            # Scales per channel came with opset 13.
            onnx.save(version_converter.convert_version(exported, 17), path)
            times = [_race(model, path, threads, settings.seconds) for threads in THREADS]
        print_row(
            name, *(" / ".join(f"{t * 1e3:.2f}" for t in row) for row in zip(*times, strict=True))
        )
