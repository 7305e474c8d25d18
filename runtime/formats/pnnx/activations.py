"""PNNX's activations."""

from collections.abc import Callable

from ...layer import FLOAT_MAX, Array
from ...layers.weighted import per_channel
from .. import builder as ops
from ..builder import Value
from .registry import operator, require


def _plain(kind: str, **params: float) -> Callable[[Value], Value]:
    return lambda x: ops.apply(kind, x, (), **params)


operator("nn.ReLU", "F.relu")(_plain("ReLU"))
operator("nn.ReLU6", "F.relu6")(_plain("Clip", min=0, max=6))
operator("nn.Sigmoid", "F.sigmoid")(_plain("Sigmoid"))
operator("nn.Tanh", "F.tanh")(_plain("TanH"))
operator("nn.SiLU", "F.silu")(_plain("Swish"))
operator("nn.Mish", "F.mish")(_plain("Mish"))
operator("nn.SELU", "F.selu")(_plain("SELU"))
operator("nn.Softsign", "F.softsign")(ops.softsign)
operator("nn.Hardsigmoid", "F.hardsigmoid")(_plain("HardSigmoid", alpha=1 / 6, beta=0.5))
operator("nn.Hardswish", "F.hardswish")(_plain("HardSwish", alpha=1 / 6, beta=0.5))


@operator("nn.LeakyReLU", "F.leaky_relu")
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return ops.apply("ReLU", x, slope=negative_slope)


@operator("nn.PReLU", "F.prelu")
def prelu(x: Value, weight: Array) -> Value:
    return ops.prelu(x, per_channel(weight, x.ndim - 1))


@operator("nn.ELU", "F.elu")
def elu(x: Value, alpha: float = 1.0) -> Value:
    return ops.apply("ELU", x, alpha=alpha)


@operator("nn.CELU", "F.celu")
def celu(x: Value, alpha: float = 1.0) -> Value:
    return ops.apply("CELU", x, alpha=alpha)


@operator("nn.GELU", "F.gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    return ops.apply("GELU", x, fast_gelu=approximate == "tanh")


@operator("nn.Hardtanh", "F.hardtanh")
def hardtanh(x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    return ops.clip(x, min_val, max_val)


@operator("torch.clamp")
def clamp(x: Value, min: float | None = None, max: float | None = None) -> Value:
    return ops.clip(x, -FLOAT_MAX if min is None else min, FLOAT_MAX if max is None else max)


@operator("nn.Softplus", "F.softplus")
def softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    # Past 15, the curve and PyTorch's straight line are the same in float32.
    require(threshold >= 15, "a softplus with a low threshold")
    return ops.binary("div", ops.softplus(ops.binary("mul", x, beta)), beta)


@operator("nn.LogSigmoid", "F.logsigmoid")
def log_sigmoid(x: Value) -> Value:
    return ops.unary("neg", softplus(ops.unary("neg", x)))


@operator("nn.Softmax", "nn.Softmax2d", "F.softmax")
def softmax(x: Value, dim: int = -3) -> Value:
    return ops.softmax(x, dim)


@operator("nn.LogSoftmax", "F.log_softmax")
def log_softmax(x: Value, dim: int) -> Value:
    return ops.log_softmax(x, [dim])


@operator("nn.GLU", "F.glu")
def glu(x: Value, dim: int = -1) -> Value:
    values, gates = ops.split(x, dim, [x.shape[dim] // 2] * 2)
    return ops.binary("mul", values, ops.apply("Sigmoid", gates))
