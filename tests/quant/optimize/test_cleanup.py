import pytest

from ncnnq.quant.optimize import optimize
from support.optimizing import binary, chain, constant, global_pool, layer, optimized, scalar

NO_OPS = [
    lambda: layer("Dropout"),
    lambda: layer("Noop"),
    lambda: layer("Split"),
    lambda: layer("Permute"),
    lambda: layer("Padding"),
    lambda: layer("Clip"),
    lambda: layer("Pooling", kernel_w=1),
    lambda: scalar("MUL", 1),
    lambda: scalar("ADD", 0),
]


@pytest.mark.parametrize("make", NO_OPS)
def test_no_ops_are_dropped_but_names_are_kept(make):
    assert optimized(make(), layer("TanH"), make(), make()) == "TanH"


def test_a_no_op_stays_between_two_names_that_must_both_exist():
    assert optimized(layer("Dropout")) == "Dropout"
    assert optimized(layer("TanH", output="y"), layer("Noop"), keep=["y"]) == "TanH Noop"


def test_a_split_may_give_an_output_and_a_kept_blob():
    split = layer("Split")
    split.outputs = ["kept", "passed", "shown"]
    layers = (layer("TanH"), split, layer("Sigmoid"), binary("ADD", ".", "passed"))
    assert optimized(*layers, keep=["kept"]) == "TanH Sigmoid BinaryOp"


@pytest.mark.parametrize(
    "params", [{"stride_w": 2}, {"pad_left": 1, "avgpool_count_include_pad": 1}]
)
def test_a_pooling_of_one_pixel_that_resizes_stays(params):
    pooling = layer("Pooling", kernel_w=1, pooling_type=1, pad_mode=1, **params)
    assert optimized(layer("TanH"), pooling) == "TanH Pooling"


@pytest.mark.parametrize("make", [lambda: layer("Flatten"), lambda: layer("Reshape", w=-1)])
def test_only_a_vector_is_already_flat(make):
    assert optimized(global_pool(), make()) == "Pooling"
    assert optimized(layer("TanH"), make()) == f"TanH {make().type_name}"


@pytest.mark.parametrize("operation", ["ADD", "SUB", "MAX", "DIV", "POW", "RSUB", "RDIV", "RPOW"])
@pytest.mark.parametrize("order", [(".", "k"), ("k", ".")])
def test_a_constant_of_one_value_is_inlined(operation, order):
    layers = (layer("Sigmoid"), constant("k", (1,)), binary(operation, *order))
    assert optimized(*layers) == "Sigmoid BinaryOp"


def test_a_constant_that_adds_axes_stays():
    layers = (global_pool(), constant("k", (1, 1, 1)), binary("ADD", ".", "k"))
    assert optimized(*layers) == "Pooling MemoryData BinaryOp"


def test_an_unread_constant_is_dropped_unless_it_is_kept():
    assert optimized(constant("k", (3,)), layer("TanH")) == "TanH"
    assert optimize(chain(constant("k", (3,)), layer("TanH")), ["k"]).has_blob("k")
