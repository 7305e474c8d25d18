import numpy as np
import pytest

from ncnnq.runtime import Net
from ncnnq.runtime.errors import ModelError
from ncnnq.runtime.layers.casts import Cast, Dequantize, NumberType, Quantize, Requantize
from support.graphs import graph_of, noise
from support.wheel import assert_close, run_wheel

SHAPES = [((7,), 1), ((3, 7), 1), ((3, 7), 3), ((3, 2, 7), 3), ((3, 2, 2, 7), 3)]


def check(x, *layers):
    graph = graph_of(*layers)
    expected = run_wheel(graph, {"x": x}, packing=False)["out"]
    assert_close(Net(graph).run({"x": x})["out"], expected, 1e-6)
    assert "NumPy" not in [step.kernel for step in Net(graph).profile({"x": x}, repeats=1)]


def widened(blob, type_from=NumberType.INT8):
    return Cast("widen", [blob], ["out"], type_from=type_from, type_to=NumberType.FLOAT32)


def sums(shape):
    return (noise(shape) * 60).astype(np.int32)


@pytest.mark.parametrize("shape, count", SHAPES)
def test_quantize(shape, count):
    check(noise(shape) * 70, Quantize("q", ["x"], ["y"], scale_data_size=count), widened("y"))


@pytest.mark.parametrize("shape, count", SHAPES)
@pytest.mark.parametrize("bias", [0, 1])
def test_dequantize(shape, count, bias):
    layer = Dequantize("d", ["x"], ["out"], scale_data_size=count, bias_data_size=bias * count)
    check(sums(shape), layer)


@pytest.mark.parametrize("shape, count", SHAPES)
@pytest.mark.parametrize("activation, params", [(0, []), (1, []), (2, [0.1]), (3, [-9, 30])])
def test_requantize(shape, count, activation, params):
    layer = Requantize("r", ["x"], ["y"], activation_type=activation, activation_params=params)
    layer.scale_in_data_size = layer.scale_out_data_size = layer.bias_data_size = count
    check(sums(shape), layer, widened("y"))


@pytest.mark.parametrize("through", [NumberType.FLOAT32, NumberType.FLOAT16, NumberType.BFLOAT16])
def test_cast(through):
    narrow = Cast("narrow", ["x"], ["y"], type_from=NumberType.FLOAT32, type_to=through)
    check(noise((3, 4, 8)), narrow, widened("y", through))


def test_rounding_to_fp16_is_exact_at_ties_and_at_the_ends_of_its_range():
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.concatenate([halves, (halves[1:] + halves[:-1]) / 2, np.float32([65519, 65520, 3e38])])
    x = np.concatenate([x, -x, np.nextafter(x, np.float32(0)), np.float32([np.nan])])
    graph = graph_of(Cast("cast", ["x"], ["out"], type_from=1, type_to=2))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(Net(graph).run({"x": x})["out"], x.astype(np.float16))


def test_a_cast_that_ncnn_lacks_is_refused():
    graph = graph_of(Cast("cast", ["x"], ["out"], type_from=2, type_to=4))
    with pytest.raises(ModelError, match="cannot cast"):
        Net(graph).run({"x": noise(3)})
