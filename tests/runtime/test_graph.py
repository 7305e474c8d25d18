import pytest

from ncnnq.runtime import ModelError
from ncnnq.runtime.layer import layer_type
from support.graphs import graph_of

ReLU, BinaryOp = layer_type("ReLU"), layer_type("BinaryOp")


@pytest.fixture
def graph():
    return graph_of(ReLU("relu", ["x"], ["a"]), BinaryOp("add", ["a", "a"], ["y"]))


def test_splits_give_each_blob_one_consumer(graph):
    split = graph.with_splits()
    assert [layer.type_name for layer in split] == ["Input", "ReLU", "Split", "BinaryOp"]
    assert [split.origin(blob) for blob in split.producer("y").inputs] == ["a", "a"]
    assert [layer.name for layer in split.readers("a")] == ["add", "add"]
    assert (len(graph), split.output_names) == (3, ["y"])


def test_edits_keep_the_look_ups_right(graph):
    relu = graph.producer("a")
    with pytest.raises(ModelError, match="still in use"):
        graph.remove(relu)
    graph.redirect("a", "x")
    graph.remove(relu)
    graph.rename_blob("x", "data")
    assert relu not in graph
    assert graph.blob_names == ["data", "y"]
    assert graph.consumers("data") == [graph.producer("y")] * 2
    assert graph.unused_name("add") == "add_1"
