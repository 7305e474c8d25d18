"""Spelling out the layers that old ncnn releases lack, or run wrongly."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ...layer import Layer
from ...layers.elementwise import CELU, Shrink, Unary, UnaryOp
from ...layers.matrix import Gemm
from ...layers.normalization import RMSNorm
from ...layers.reduction import Softmax
from .axes import concat, reduce
from .core import Axes, Builder, Value, apply
from .dense import pointwise
from .elementwise import binary, clip, greater, unary
from .layout import arrange
from .sizes import is_fixed

# On a blob of four axes, old releases compute only a part of these, or nothing.
_UP_TO_THREE_AXES = {"Threshold", "Softplus", "ELU", "SELU", "HardSigmoid", "HardSwish"}
# erf(x) is within 3e-6 of tanh(x * (these, in rising powers of x squared)), for x up to 4.
_ERF_SERIES = (1.12835817, 0.102932908, -4.96792679e-4, -4.15151588e-4, 3.22457895e-5)


def spell_out(builder: Builder, layer: Layer) -> Value | None:
    """The layer in others, which every release has."""
    if len(layer.inputs) != 1:
        return None
    x = builder.whole(layer.inputs[0])
    match layer:
        case UnaryOp() if layer.op_type in _FUNCTIONS:
            return _FUNCTIONS[layer.op_type](x)
        case Shrink():
            above = binary("mul", greater(x, layer.lambd), binary("sub", x, layer.bias))
            below = binary("mul", greater(-layer.lambd, x), binary("add", x, layer.bias))
            return binary("add", above, below)
        case CELU() if layer.alpha > 0:
            return binary(
                "mul", apply("ELU", binary("div", x, layer.alpha), alpha=1.0), layer.alpha
            )
        case RMSNorm() if not builder.has("RMSNorm"):
            return binary("mul", _over_rms(x, layer.eps), layer.weights["gamma"])
    return _erf(x) if layer.type_name == "Erf" else None


def keep_to_three_axes(builder: Builder, layer: Layer) -> Value | None:
    """The layer on a blob whose neighbouring axes are merged."""
    is_limited = layer.type_name in _UP_TO_THREE_AXES or isinstance(layer, Softmax)
    if not is_limited or len(builder.stored[layer.inputs[0]]) < 4:
        return None
    x = builder.whole(layer.inputs[0])
    kept = layer.axis if isinstance(layer, Softmax) else None
    # Sizes that vary could not be told apart again.
    firsts = [axis for axis in range(3) if kept not in (axis, axis + 1)]
    first = min(firsts, key=lambda axis: not is_fixed(*x.shape[axis : axis + 2]))
    groups: list[Axes] = [(axis,) for axis in range(4)]
    groups[first : first + 2] = [(first, first + 1)]
    settings: dict[str, Any] = {
        layer.declared_params[key].name: value for key, value in layer.params.items()
    }
    if kept is not None:
        settings["axis"] = groups.index((kept,))
    return apply(layer.type_name, arrange(x, groups), **settings)


def softmax_off_channels(builder: Builder, layer: Layer) -> Value | None:
    """On phones, 20240102 is wrong along a first axis that it packs. So that is moved inwards."""
    if not isinstance(layer, Softmax) or layer.axis:
        return None
    x = builder.whole(layer.inputs[0])
    if x.ndim == 1 or (isinstance(x.shape[0], int) and x.shape[0] % 4):
        return None
    groups = [(1,), (0,), *((axis,) for axis in range(2, x.ndim))]
    return apply("Softmax", arrange(x, groups), axis=1, fixbug0=1)


def suits_gemm(builder: Builder) -> bool:
    """Gemm is wrong on phones before 20240410. A convolutional model gains too little by it."""
    kinds = Counter(layer.type_name for layer in builder.graph.needed_for(builder.outputs.values()))
    convolutions = sum(count for kind, count in kinds.items() if "onvolution" in kind)
    return builder.has("Gemm", constantB=1) and kinds["Gemm"] > convolutions


def gemm_as_convolution(builder: Builder, layer: Layer) -> Value | None:
    if not isinstance(layer, Gemm):
        return None
    x = builder.whole(layer.inputs[0])
    return pointwise(x, [(1,), (), (0,)], layer.weights["B"], layer.weights.get("C"))


def _sign(x: Value) -> Value:
    return binary("sub", greater(x, 0), greater(0, x))


def _hyperbolic(name: str, x: Value) -> Value:
    return binary("mul", binary(name, unary("exp", x), unary("exp", unary("neg", x))), 0.5)


def _asinh(x: Value) -> Value:
    # With m = max(|x|, 1) taken out of the root, no square overflows.
    size = unary("abs", x)
    most = binary("max", size, 1)
    ratio, unit = binary("div", size, most), unary("reciprocal", most)
    root = unary("sqrt", binary("add", unary("square", ratio), unary("square", unit)))
    total = binary("add", unary("log", most), unary("log", binary("add", ratio, root)))
    return binary("mul", total, _sign(x))


def _acosh(x: Value) -> Value:
    below, above = (unary("sqrt", binary(name, x, 1)) for name in ("sub", "add"))
    return unary("log", binary("add", x, binary("mul", below, above)))


def _atanh(x: Value) -> Value:
    return binary("mul", unary("log", binary("div", binary("add", x, 1), binary("sub", 1, x))), 0.5)


def _erf(x: Value) -> Value:
    x = clip(x, -4, 4)
    square = unary("square", x)
    total = binary("mul", square, _ERF_SERIES[-1])
    for coefficient in _ERF_SERIES[-2:0:-1]:
        total = binary("mul", binary("add", total, coefficient), square)
    return apply("TanH", binary("mul", binary("add", total, _ERF_SERIES[0]), x))


def _over_rms(x: Value, eps: float) -> Value:
    # Reduction squares in float32, where a layer of its own would overflow in fp16.
    width = int(x.shape[-1])
    rms = binary("div", reduce("l2", x, [-1]), width**0.5)
    floor = binary("add", binary("mul", rms, 0), eps**0.5)
    return binary("div", x, reduce("l2", concat([rms, floor], -1), [-1]))


_FUNCTIONS: dict[int, Callable[[Value], Value]] = {
    Unary.SIGN: _sign,
    Unary.SINH: lambda x: _hyperbolic("sub", x),
    Unary.COSH: lambda x: _hyperbolic("add", x),
    Unary.ASINH: _asinh,
    Unary.ACOSH: _acosh,
    Unary.ATANH: _atanh,
    Unary.EXPM1: lambda x: binary("sub", unary("exp", x), 1),
    Unary.LOG1P: lambda x: unary("log", binary("add", x, 1)),
}
