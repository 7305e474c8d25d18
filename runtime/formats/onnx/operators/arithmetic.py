"""Element-wise operators, activations and reductions. Booleans are the floats 0 and 1."""

import functools
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from ....layer import FLOAT_MAX, Array
from ....layers.weighted import per_channel
from ... import builder as ncnn
from ...builder import Operand, Value, apply, binary, equal, greater, negation, unary
from ...builder.core import FP16_WHOLE_NUMBERS
from ..registry import operator, require
from ..source import FLOAT_TYPES, WIDE_INTEGERS


def _layer(kind: str, x: Value) -> Value:
    return apply(kind, x)


def _chain(name: str, *operands: Operand) -> Operand:
    if name in ("add", "max", "min"):
        # Start with a tensor that is computed, so that each step has one.
        operands = tuple(sorted(operands, key=lambda x: not isinstance(x, Value)))
    return functools.reduce(functools.partial(binary, name), operands)


def _reduction(
    name: str,
    x: Value,
    axes: Sequence[int] = (),
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    if not axes and noop_with_empty_axes:
        x, axes, keepdims = ncnn.unsqueeze(x, [0]), [0], 0
    axes = axes or range(x.ndim)
    if name != "log_sum_exp":
        return ncnn.reduce(name, x, axes, bool(keepdims))
    # ncnn's own form overflows from 89 on.
    peak = ncnn.reduce("max", x, axes)
    total = ncnn.reduce("log_sum", unary("exp", binary("sub", x, peak)), axes)
    y = binary("add", total, peak)
    return y if keepdims else ncnn.squeeze(y, axes)


for _name in (
    *("Abs", "Neg", "Floor", "Ceil", "Round", "Sign", "Sqrt", "Exp", "Log", "Reciprocal"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
):
    operator(_name)(functools.partial(unary, _name))
for _name in ("Sigmoid", "TanH", "Erf", "Mish"):
    operator(_name.capitalize())(functools.partial(_layer, _name))
for _name in ("Add", "Sub", "Mul", "Pow", "Max", "Min"):
    operator(_name)(functools.partial(_chain, _name.lower()))
for _name, _same in {"Sum": "add", "And": "min", "Or": "max"}.items():
    operator(_name)(functools.partial(_chain, _same))
for _name in ("Sum", "Mean", "Max", "Min", "Prod", "L2"):
    operator(f"Reduce{_name}")(functools.partial(_reduction, _name.lower()))
for _name, _same in {
    "L1": "asum",
    "SumSquare": "sumsq",
    "LogSum": "log_sum",
    "LogSumExp": "log_sum_exp",
}.items():
    operator(f"Reduce{_name}")(functools.partial(_reduction, _same))


@operator("Div")
def divide(a: Operand, b: Operand, *, types: Sequence[str]) -> Value:
    if types[0] != "int":
        return binary("div", a, b)
    # Half a unit away from zero, so that an inexact quotient is not cut to the number below.
    if isinstance(a, Value):
        a = binary("add", a, ncnn.clip(a, -0.5, 0.5))
    else:
        a = a + np.clip(a, -0.5, 0.5)
    return unary("trunc", binary("div", a, b))


@operator("Mean")
def mean(*operands: Operand) -> Value:
    return binary("div", _chain("add", *operands), len(operands))


@operator("Relu")
def relu(x: Value) -> Value:
    return ncnn.clip(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return apply("ReLU", x, slope=alpha)


@operator("PRelu")
def prelu(x: Value, slope: Operand) -> Value:
    return ncnn.prelu(x, slope)


@operator("Clip")
def clip(x: Value, min: float = -FLOAT_MAX, max: float = FLOAT_MAX) -> Value:
    return ncnn.clip(x, min, max)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return apply("ELU", x, alpha=alpha)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return apply("CELU", x, alpha=alpha)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return apply("SELU", x, alpha=alpha, lambda_=gamma)


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return apply("GELU", x, fast_gelu=int(approximate == "tanh"))


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if alpha <= 0:
        return ncnn.clip(binary("add", binary("mul", x, alpha), beta), 0, 1)
    return apply("HardSigmoid", x, alpha=alpha, beta=beta)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return apply("HardSwish", x, alpha=1 / 6, beta=0.5)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return binary("div", apply("Swish", binary("mul", x, alpha)), alpha)


operator("Softplus")(ncnn.softplus)
operator("Softsign")(ncnn.softsign)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return apply("Shrink", x, bias=bias, lambd=lambd)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return binary("mul", x, apply("Threshold", x, threshold=alpha))


@operator("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return ncnn.softmax(x, axis)


@operator("Softmax")
def flat_softmax(x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, the axes from `axis` on count as one."""
    rows = ncnn.reshape(x, (*x.shape[: x.axis(axis)], -1))
    return ncnn.reshape(ncnn.softmax(rows, -1), x.shape)


@operator("LogSoftmax", since=13)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    return ncnn.log_softmax(x, [axis])


@operator("LogSoftmax")
def flat_log_softmax(x: Value, *, axis: int = 1) -> Value:
    return ncnn.log_softmax(x, range(x.axis(axis), x.ndim))


@operator("CumSum")
def cumulative_sum(x: Value, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Value:
    axis = x.axis(axis)
    x = ncnn.flip(x, axis) if reverse else x
    if exclusive:
        shift = [(int(other == axis), 0) for other in range(x.ndim)]
        x = ncnn.crop(ncnn.pad(x, shift), axis, 0, -1)
    x = ncnn.cumulative_sum(x, axis)
    return ncnn.flip(x, axis) if reverse else x


@operator("Cast")
def cast(
    x: Value, *, to: int, saturate: int = 1, round_mode: str = "up", types: Sequence[str]
) -> Value:
    if to == TensorProto.BOOL:
        return x if types[0] == "bool" else greater(unary("abs", x), 0)
    if to in WIDE_INTEGERS:
        return unary("trunc", x) if types[0] == "float" else x
    require(to in FLOAT_TYPES, "cast to this type")
    return x


@operator("CastLike")
def cast_like(x: Operand, like: Operand, *, saturate: int = 1, types: Sequence[str]) -> Operand:
    require(
        types[1] == "float" and (isinstance(like, Value) or np.asarray(like).dtype == np.float32),
        "cast to this type",
    )
    return x if isinstance(x, Value) else np.asarray(x, np.float32)


operator("Greater")(greater)
operator("Equal")(equal)
operator("Not")(negation)
operator("Where")(ncnn.where)


@operator("Less")
def less(a: Operand, b: Operand) -> Value:
    return greater(b, a)


@operator("GreaterOrEqual")
def greater_or_equal(a: Operand, b: Operand) -> Value:
    return negation(less(a, b))


@operator("LessOrEqual")
def less_or_equal(a: Operand, b: Operand) -> Value:
    return negation(greater(a, b))


def _position(
    extreme: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    """ncnn's builds leave its ArgMax layer out, so rank the positions that hold the extreme."""
    axis = x.axis(axis)
    size = int(x.shape[axis])
    hits = equal(x, ncnn.reduce(extreme, x, [axis]))

    def chosen(hits: Value, numbers: Array) -> Value:
        count = int(numbers.max()) + 1
        ranks = numbers + 1 if select_last_index else count - numbers
        best = ncnn.reduce("max", binary("mul", hits, per_channel(ranks, x.ndim - axis)), [axis])
        return binary("sub", best, 1) if select_last_index else binary("sub", count, best)

    if size <= FP16_WHOLE_NUMBERS:
        y = chosen(hits, np.arange(size))
        return y if keepdims else ncnn.squeeze(y, [axis])
    # Find the block, and then the place in it. Only Reduction adds them in float32 on a phone.
    blocks, places = np.divmod(np.arange(size), FP16_WHOLE_NUMBERS)
    block = chosen(hits, blocks)
    place = chosen(binary("mul", hits, equal(block, per_channel(blocks, x.ndim - axis))), places)
    parts = ncnn.concat([block, binary("div", place, FP16_WHOLE_NUMBERS)], axis)
    return ncnn.reduce("sum", parts, [axis], bool(keepdims), FP16_WHOLE_NUMBERS)


operator("ArgMax")(functools.partial(_position, "max"))
operator("ArgMin")(functools.partial(_position, "min"))


@operator("DequantizeLinear")
def dequantize(
    x: Value, scale: Array, zero: Array | None = None, *, axis: int = 1, output_dtype: int = 0
) -> Value:
    """Of a model's integer input. The other forms are gone before the conversion starts."""
    rank = x.ndim - x.axis(axis) if scale.size > 1 else 1
    if zero is not None:
        x = binary("sub", x, per_channel(zero.astype(np.float32), rank))
    return binary("mul", x, per_channel(scale.astype(np.float32), rank))
