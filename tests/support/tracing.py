"""Compiling a plain function of arrays, as the engine compiles layers."""

import numpy as np
import pytest

from ncnnq.runtime.compiler.executable import Executable
from ncnnq.runtime.compiler.trace import Signature
from ncnnq.runtime.kernels.target import current_target, host_targets

every_target = pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)


def compile_function(function, *arrays, target=None):
    tensors = [
        Signature(a.shape, tuple(range(a.ndim)), a.dtype == np.int8).tensor() for a in arrays
    ]
    results = function(*tensors)
    views = [result.traced for result in (results if isinstance(results, list) else [results])]
    return Executable([t.traced.node for t in tensors], views, target or current_target())


def run_compiled(function, *arrays, target=None, threads=2):
    """A list of results. It fails if the function does not trace."""
    executable = compile_function(function, *arrays, target=target)
    return executable.run([np.ascontiguousarray(a, np.float32) for a in arrays], threads)


def check_compiled(function, *arrays, target=None, tolerance=1e-5):
    """The compiled function gives what NumPy gives: integers exactly, floats nearly."""
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    expected = expected if isinstance(expected, list) else [expected]
    for actual, wanted in zip(
        run_compiled(function, *arrays, target=target), expected, strict=True
    ):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "i":
            np.testing.assert_array_equal(actual, wanted)
        else:
            np.testing.assert_allclose(actual, wanted, 0, tolerance * np.abs(wanted).max())
