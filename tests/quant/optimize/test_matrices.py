import pytest

from support.optimizing import CHANNELS, binary, constant, dense, layer, optimized, scalar

# With as many rows as columns, ncnn lays a vector along the other axis.
ROWS = {"shapes": [(7, CHANNELS), (CHANNELS, CHANNELS), (1, CHANNELS)]}


def gemm(**params):
    form = {"constantB": 1, "transB": 1, "constantN": CHANNELS, "constantK": CHANNELS}
    return layer("Gemm", **form | {"constantC": 1, "constant_broadcast_type_C": 4} | params)


def norm(kind="LayerNorm"):
    return layer(kind, affine_size=CHANNELS)


def per_column(operation, shape=(1, CHANNELS)):
    return constant(operation, shape), binary(operation, ".", operation)


@pytest.mark.parametrize("activation", range(7))
def test_an_inner_product_of_rows_becomes_gemm(activation):
    first = dense(bias_term=1, activation_type=activation, activation_params=[0.2, 0.5])
    result = optimized(first, dense(), **ROWS).split()
    assert result[0] == result[-1] == "Gemm"
    assert len(result) == (3 if activation else 2)


def test_an_inner_product_that_flattens_or_has_stored_scales_stays():
    assert optimized(dense(12), shapes=[(3, 4)]) == "InnerProduct"
    assert optimized(dense(), shapes=[(CHANNELS,)]) == "InnerProduct"
    assert optimized(dense(), scaled=["layer0"], **ROWS) == "InnerProduct"


def test_no_gemm_is_made_for_a_release_that_cannot_run_it():
    assert optimized(dense(), release=20240102, **ROWS) == "InnerProduct"
    assert optimized(dense(), release=20240820, **ROWS) == "Gemm"
    assert optimized(dense(), release=20240820, for_int8=True, **ROWS) == "InnerProduct"


@pytest.mark.parametrize(
    "params",
    [{}, {"transB": 0, "alpha": 0.5, "beta": 3}, {"constant_broadcast_type_C": -1}],
)
def test_a_gemm_of_one_row_becomes_an_inner_product(params):
    row = layer("Reshape", w=CHANNELS, h=1)
    result = optimized(row, gemm(**params), layer("Flatten"), shapes=[(CHANNELS,)])
    assert "InnerProduct" in result
    assert "Gemm" not in result


@pytest.mark.parametrize("make", [gemm, lambda: gemm(transB=0, alpha=2, beta=0.5), norm])
def test_column_scales_and_shifts_fold(make):
    steps = (make(), *per_column("MUL"), *per_column("SUB"), scalar("DIV", 3))
    assert optimized(*steps, **ROWS) == steps[0].type_name


def test_a_scale_before_a_gemm_folds():
    assert optimized(scalar("MUL", 0.5), scalar("ADD", 1), gemm(), **ROWS) == "Gemm"


def test_what_a_gemm_or_a_norm_cannot_hold_stays():
    assert "BinaryOp" in optimized(gemm(), *per_column("ADD", (CHANNELS,)), **ROWS)
    assert "BinaryOp" in optimized(gemm(output_transpose=1), scalar("ADD", 1), **ROWS)
    assert optimized(norm("RMSNorm"), *per_column("MUL"), **ROWS) == "RMSNorm"
    assert "BinaryOp" in optimized(norm("RMSNorm"), *per_column("ADD"), **ROWS)
    assert "BinaryOp" in optimized(norm(), scalar("MUL", 1e6), **ROWS)
