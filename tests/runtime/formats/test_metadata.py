import json

import numpy as np
import onnx
import pytest
import yaml

from ncnnq.runtime import ModelError, load_graph, write_ncnn
from ncnnq.runtime.formats.metadata import Metadata, read_metadata
from ncnnq.runtime.formats.metadata.ultralytics import metadata_yaml
from ncnnq.runtime.preprocess import Preprocessing
from support.exports import POSE, save_ultralytics_onnx
from support.onnx_models import parse
from support.pipeline import small_model

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
WHITE = (1 - np.array(IMAGENET["image_mean"])) / IMAGENET["image_std"]


@pytest.fixture
def model(tmp_path):
    write_ncnn(small_model(), tmp_path / "model.ncnn.param")
    return tmp_path / "model.ncnn.param"


def white(settings):
    return settings.for_images((3, 4, 4)).apply(np.full((300, 300, 3), 255, np.uint8))[:, 2, 2]


def test_ultralytics_says_the_same_in_onnx_and_in_a_folder(model, tmp_path):
    exported = save_ultralytics_onnx(tmp_path / "pose.onnx", POSE)
    inside = read_metadata(load_graph(exported).path)
    assert inside.preprocessing == Preprocessing((48, 32, 3), (), (1 / 255,), resize="letterbox")
    assert (inside.task, inside.keypoint_shape) == ("pose", (17, 3))
    assert inside.names == ("no", "007", "鱼")
    (tmp_path / "metadata.yaml").write_bytes(metadata_yaml(exported))
    assert yaml.safe_load(metadata_yaml(model)) == POSE
    beside = read_metadata(load_graph(tmp_path).copy().path)
    assert vars(beside) == vars(inside) | {"origin": str(tmp_path / "metadata.yaml")}


@pytest.mark.parametrize(
    ("changes", "resize", "end_to_end"),
    [
        ({"task": "classify"}, "crop", False),
        ({"task": "detect", "head": "RTDETRDecoder"}, "stretch", False),
        ({"task": "detect", "end2end": True}, "letterbox", True),
        ({"task": "detect", "args": {"nms": True, "opset": None}}, "letterbox", True),
    ],
)
def test_ultralytics_variants(model, changes, resize, end_to_end):
    model.with_name("metadata.yaml").write_text(yaml.safe_dump(POSE | changes))
    found = read_metadata(model)
    assert (found.preprocessing.resize, found.end_to_end) == (resize, end_to_end)


@pytest.mark.parametrize(
    ("config", "shape", "fraction", "value"),
    [
        ({"size": 224, "crop_pct": 0.875, **IMAGENET}, (224, 224), 0.875, WHITE),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.875, **IMAGENET}, (384, 384), None, WHITE),
        (
            {"size": {"height": 8, "width": 6}, "image_mean": 0.5, "image_std": 0.25},
            (6, 8),
            None,
            2,
        ),
        (
            {"size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 224, **IMAGENET},
            (224, 224),
            0.875,
            WHITE,
        ),
        ({"size": 64, "do_normalize": False, **IMAGENET}, (64, 64), None, 1),
        ({"size": 64, "do_normalize": False, "do_rescale": False}, (64, 64), None, 255),
        ({"size": 64, "do_flip_channel_order": True}, (64, 64), None, 1),
    ],
)
def test_image_processors(model, config, shape, fraction, value):
    model.with_name("preprocessor_config.json").write_text(json.dumps(config))
    settings = read_metadata(model).preprocessing
    assert settings.shape == shape
    assert (settings.crop_fraction if settings.resize == "crop" else None) == fraction
    np.testing.assert_allclose(white(settings), value, rtol=1e-5)


def test_timm(model):
    data = {"input_size": [3, 20, 30], "crop_pct": 0.9}
    data |= {"mean": IMAGENET["image_mean"], "std": IMAGENET["image_std"]}
    config = {"num_classes": 2, "label_names": ["a", "b"], "pretrained_cfg": data}
    model.with_name("config.json").write_text(json.dumps(config))
    found = read_metadata(model)
    assert (found.task, found.names) == ("classification", ("a", "b"))
    assert (found.preprocessing.shape, found.preprocessing.crop_fraction) == ((30, 20, 3), 0.9)
    np.testing.assert_allclose(white(found.preprocessing), WHITE, rtol=1e-5)


def test_a_hub_folder_names_the_classes_and_fixes_a_size_that_cannot_stay_free(tmp_path):
    (tmp_path / "onnx").mkdir()
    path = tmp_path / "onnx/model.onnx"
    body = "x = Shape(pixel_values) y = ReduceProd(x) z = Cast<to=1>(y) out = Div(pixel_values, z)"
    onnx.save(parse("(float[1,C,H,W] pixel_values) => (float[1,C,H,W] out)", body), path)
    with pytest.raises(ModelError):
        load_graph(path)
    config = {"architectures": ["ViTForImageClassification"], "id2label": {"1": "b", "0": "a"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 8, **IMAGENET}))
    graph = load_graph(path)
    assert graph.producer("pixel_values").shape == (3, 8, 8)
    found = read_metadata(graph.path)
    assert (found.task, found.names) == ("classification", ("a", "b"))


@pytest.mark.parametrize(
    ("name", "text", "faulty"),
    [
        ("config.json", '{"learning_rate": 1}', False),
        ("config.json", "[1, // two", True),
        ("preprocessor_config.json", '{"size": 224}', False),
        ("preprocessor_config.json", '{"feature_size": 80, "do_normalize": false}', False),
        ("metadata.yaml", "title: [my notes", True),
        ("metadata.yaml", "task: detect\nnames: {99999999999: x}", True),
    ],
)
def test_other_files_of_those_names_say_nothing(model, name, text, faulty):
    model.with_name(name).write_text(text)
    found = read_metadata(model)
    assert found == Metadata(fault=found.fault)
    assert bool(found.fault) == faulty


def test_a_folder_must_hold_one_model(model):
    model.with_name("model.pnnx.param").touch()
    assert load_graph(model.parent).path == model
    model.with_name("other.param").touch()
    with pytest.raises(ModelError, match=r"it has model\.ncnn\.param, other\.param"):
        load_graph(model.parent)


def test_a_torch_operator_points_to_the_pnnx_file(model):
    model.write_text("7767517\n2 2\nInput in0 0 1 in0\ntorch.topk top 1 1 in0 out0\n")
    model.with_name("model.pnnx.param").touch()
    with pytest.raises(ModelError, match=r":4: torch\.topk is a PyTorch .* Give \S+model\.pnnx\."):
        load_graph(model)
