import math

import numpy as np
import pytest

from ncnnq.runtime.layers.elementwise import Unary
from support.graphs import noise
from support.layers import RANKS, check, check_refused, run

CASES = [
    *[
        (name, {})
        for name in ["ReLU", "Clip", "Sigmoid", "Swish", "Mish", "HardSigmoid", "HardSwish", "TanH"]
    ],
    *[
        (name, {})
        for name in ["AbsVal", "Softplus", "BNLL", "ELU", "CELU", "SELU", "Erf", "GELU", "Shrink"]
    ],
    *[(name, {}) for name in ["Threshold", "Dropout", "Power", "Exp"]],
    ("ReLU", {"slope": 0.1}),
    ("Clip", {"min": -0.5, "max": 2.0}),
    ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.4}),
    ("HardSwish", {"alpha": 1 / 6, "beta": 0.4}),
    ("ELU", {"alpha": 1.5}),
    ("CELU", {"alpha": 0.3}),
    ("SELU", {"alpha": 0.5, "lambda_": 2.0}),
    ("GELU", {"fast_gelu": 1}),
    ("Shrink", {"bias": 0.2, "lambd": 1.0}),
    ("Threshold", {"threshold": 0.7}),
    ("Dropout", {"scale": 0.5}),
    ("Power", {"power": 3.0, "scale": 0.5, "shift": -1.0}),
    ("Power", {"power": -0.7, "scale": 0.5, "shift": 9.0}),
    ("Exp", {"base": 2.0, "scale": 0.5, "shift": -1.0}),
    ("Log", {"shift": 20.0}),
    ("Log", {"base": 3.0, "scale": -0.5, "shift": 9.0}),
]


@pytest.mark.parametrize(("name", "params"), CASES)
def test_matches_the_wheel(name, params):
    for shape in RANKS:
        check(name, 3 * noise(shape), **params)


@pytest.mark.parametrize("op", Unary, ids=lambda op: op.name)
def test_unary_op(op):
    x = noise((4, 5, 7))
    if op in (Unary.ASIN, Unary.ACOS, Unary.ATANH, Unary.TAN, Unary.LOG1P):
        x = 0.9 * np.tanh(x)
    elif op in (Unary.SQRT, Unary.RSQRT, Unary.LOG, Unary.LOG10, Unary.ACOSH, Unary.RECIPROCAL):
        x = np.abs(x) + 1.1
    check("UnaryOp", x, op_type=op, tolerance=1e-3 if op == Unary.RSQRT else 1e-4)


def test_round_takes_halves_to_even():
    check("UnaryOp", np.arange(-8, 8, dtype=np.float32) / 2, op_type=Unary.ROUND, tolerance=0)


def test_erf_and_gelu_are_accurate_to_float32():
    x = np.linspace(-6, 6, 20001, dtype=np.float32)
    exact = np.vectorize(math.erf)
    np.testing.assert_allclose(run("Erf", x), exact(x.astype(float)), rtol=3e-7)
    gelu = x * (1 + exact(x.astype(float) / math.sqrt(2))) / 2
    np.testing.assert_allclose(run("GELU", x), gelu, rtol=2e-7, atol=3e-7)


@pytest.mark.parametrize(
    "name", ["Sigmoid", "Swish", "Mish", "Softplus", "ELU", "SELU", "GELU", "Erf", "TanH"]
)
def test_large_inputs_stay_finite(name):
    assert np.isfinite(run(name, np.array([-1e30, -500, 500, 1e30], np.float32))).all()


def test_relu_keeps_int8():
    y = run("ReLU", np.array([-127, -1, 0, 5], np.int8))
    assert y.dtype == np.int8
    assert y.tolist() == [0, 0, 0, 5]


def test_refusals():
    check_refused("must not be negative", "HardSigmoid", (4,), alpha=-1.0)
    check_refused("int8", "Sigmoid", np.zeros(4, np.int8))
    check_refused("unknown op_type 28", "UnaryOp", (4,), op_type=28)
    check_refused("base must be positive", "Log", (4,), base=-2.0)
