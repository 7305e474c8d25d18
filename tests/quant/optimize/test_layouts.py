import pytest

from support.optimizing import CHANNELS, conv, layer, optimized, scalar


def permute(order):
    return layer("Permute", order_type=order)


def crop(start, stop, output, source="y"):
    return layer("Crop", [source], output, starts=[start], ends=[stop], axes=[0])


@pytest.mark.parametrize("first", range(1, 6))
@pytest.mark.parametrize("second", range(1, 6))
def test_two_permutes_are_one_or_none(first, second):
    result = optimized(conv(), permute(first), permute(second))
    undone = (first, second) in [(1, 1), (2, 2), (3, 4), (4, 3), (5, 5)]
    assert result == ("Convolution" if undone else "Convolution Permute")


@pytest.mark.parametrize("axis", [0, 1, -2])
def test_a_softmax_between_permutes_takes_another_axis(axis):
    assert optimized(permute(3), layer("Softmax", axis=axis, fixbug0=1), permute(4)) == "Softmax"


def test_permutes_cancel_across_a_function_of_each_value():
    assert optimized(permute(1), layer("TanH"), permute(1)) == "TanH"
    assert optimized(permute(1), scalar("MAX", 0.5), permute(1), shapes=[(3, 5)]) == "BinaryOp"


def test_permutes_stay_around_what_is_seen_or_minds_the_order():
    assert optimized(permute(1), permute(1), keep=["blob0"]) == "Permute Permute"
    assert optimized(permute(1), conv(kernel_w=2), permute(1)).count("Permute") == 2
    across_packs = layer("Softmax", axis=2, fixbug0=1)
    assert optimized(permute(5), across_packs, permute(5)) == "Permute Softmax Permute"
    softmax = layer("Softmax", axis=3, fixbug0=1)
    assert optimized(permute(1), softmax, permute(1), shapes=[(2, 3, 4, 5)]).count("Permute") == 2


def test_only_the_last_of_several_reshapes_counts():
    steps = (layer("Flatten"), layer("Reshape", w=2, h=-1), layer("Reshape", w=-1, h=CHANNELS))
    assert optimized(*steps) == "Reshape"


def test_a_reshape_that_copies_a_size_needs_the_one_before():
    steps = (layer("Reshape", w=2, h=-1), layer("Reshape", w=0, h=2, c=-1))
    assert optimized(*steps) == "Reshape Reshape"


def test_a_reshape_to_the_same_shape_goes():
    rows = (layer("Reshape", w=-1, h=CHANNELS), layer("TanH"))
    assert optimized(*rows, layer("Reshape", w=-1, h=CHANNELS)) == "Reshape TanH"


REJOIN = {"rewrite": "slices rejoined"}


def test_a_concat_reads_a_sliced_blob_whole():
    rest = (layer("TanH", ["b"]), layer("Concat", ["a", "b", "."]))
    result = optimized(conv(output="y"), crop(0, 1, "a"), crop(1, 99, "b"), *rest, **REJOIN)
    assert result == "Convolution Crop TanH Concat"
    cut = layer("Slice", slices=[-233, -233])
    cut.outputs = ["a", "b"]
    rest = (layer("TanH", ["b"]), layer("Concat", ["a", "b", "."]))
    assert optimized(conv(), cut, *rest, **REJOIN) == "Convolution Crop TanH Concat"


@pytest.mark.parametrize(("cuts", "order"), [((0, 2, 4), "ba"), ((0, 2, 3), "ab")])
def test_parts_in_another_order_or_with_a_gap_stay(cuts, order):
    parts = (crop(*cuts[:2], "a"), crop(*cuts[1:], "b"), layer("Concat", list(order)))
    assert optimized(conv(output="y"), *parts, **REJOIN) == "Convolution Crop Crop Concat"
