import itertools

import pytest

from ncnnq.runtime.errors import ModelError
from ncnnq.runtime.execution.reference import run_layer
from ncnnq.runtime.layers.matrix import NO_C, Einsum, Gemm, MatMul
from support.graphs import check_against_wheel, noise
from support.self_scaling import check_block_quantized, check_float_and_int8

M, N, K = 5, 12, 19
SIZES = {"constantM": M, "constantN": N, "constantK": K}


def blobs(arrays):
    return [f"in{index}" for index in range(len(arrays))]


@pytest.mark.parametrize("constant", ["", "A", "B"])
@pytest.mark.parametrize("trans_a, trans_b", list(itertools.product((0, 1), repeat=2)))
def test_gemm_operands(constant, trans_a, trans_b):
    shapes = {"A": (K, M) if trans_a else (M, K), "B": (N, K) if trans_b else (K, N)}
    arrays = [noise(shapes[name], ord(name)) for name in "AB" if name != constant]
    layer = Gemm("gemm", blobs(arrays), ["out"], transA=trans_a, transB=trans_b, **SIZES)
    layer.constantA, layer.constantB = constant == "A", constant == "B"
    check_float_and_int8(layer, *arrays)


@pytest.mark.parametrize("kind", [NO_C, 0, 1, 2, 3, 4])
def test_gemm_constant_c(kind):
    layer = Gemm("gemm", ["a"], ["out"], alpha=0.5, beta=3, constantB=1, constantC=1, **SIZES)
    layer.constant_broadcast_type_C = kind
    check_float_and_int8(layer, noise((M, K)))


@pytest.mark.parametrize("shape", [(1,), (M,), (N,), (M, 1), (M, N), (1, N)])
def test_gemm_c_from_a_blob(shape):
    layer = Gemm("gemm", ["a", "b", "c"], ["out"], alpha=2, beta=-0.5)
    check_float_and_int8(layer, noise((M, K)), noise((K, N), 1), noise(shape, 2))


@pytest.mark.parametrize("n1m, transpose", list(itertools.product((0, 1), repeat=2)))
@pytest.mark.parametrize("shape", [(M, K), (M, 1, K)])
def test_gemm_layouts(n1m, transpose, shape):
    layer = Gemm("gemm", ["a"], ["out"], constantB=1, output_N1M=n1m, **SIZES)
    layer.output_transpose = transpose
    check_float_and_int8(layer, noise(shape))


def test_gemm_row_of_zeros():
    a = noise((M, K))
    a[2] = 0
    check_float_and_int8(Gemm("gemm", ["a"], ["out"], constantB=1, **SIZES), a)


@pytest.mark.parametrize("term", [400, 411, 600, 612, 800, 810])
def test_gemm_block_quantized_weights(term):
    layer = Gemm("gemm", ["a"], ["out"], constantB=1, transB=1, constantN=7, constantK=77)
    check_block_quantized(layer, term, noise((5, 77)))


@pytest.mark.parametrize(
    "shapes", [[(M, K), (N, K)], [(2, M, K), (K, N)], [(M, K), (K, N), (M + 1,)]]
)
def test_gemm_refuses_shapes_that_do_not_fit(shapes):
    with pytest.raises(ModelError, match="layer gemm"):
        run_layer(Gemm("gemm", blobs(shapes), ["out"]), [noise(shape) for shape in shapes])


@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("a", [(K,), (M, K), (3, M, K), (2, 1, M, K)])
@pytest.mark.parametrize("b", [(K,), (K, N), (3, K, N), (1, K, N), (2, 3, K, N)])
def test_matmul(a, b, trans_b):
    right = noise(b, 1)
    right = right.swapaxes(-1, -2) if trans_b and right.ndim > 1 else right
    check_against_wheel(MatMul("matmul", ["a", "b"], ["out"], transB=trans_b), noise(a), right)


@pytest.mark.parametrize(
    "equation",
    [
        "ii",
        "ii->i",
        "ji->ij",
        "ij->i",
        "i,j->ij",
        "ij,j->i",
        "ik,kj->ij",
        "ij,ij->ij",
        "ijl,ilk->ijk",
        "imkl,jim->ijkl",
        "ik,jkl,il->ij",
        "ikm,jn->ij",
        "kik,j->ij",
    ],
)
def test_einsum(equation):
    sizes = dict(zip("ijklmn", (3, 4, 5, 2, 6, 7), strict=True))
    terms = equation.partition("->")[0].split(",")
    arrays = [noise([sizes[letter] for letter in term], seed) for seed, term in enumerate(terms)]
    layer = Einsum("einsum", blobs(arrays), ["out"], equation=equation.encode())
    check_against_wheel(layer, *arrays)


@pytest.mark.parametrize("equation", ["", "ab->a", "ij", "ij,jk->ik", "j->i", "ij->ji"])
def test_einsum_refuses_a_bad_equation(equation):
    with pytest.raises(ModelError, match="equation"):
        Einsum("einsum", ["a"], ["out"], equation=equation.encode()).validate()
