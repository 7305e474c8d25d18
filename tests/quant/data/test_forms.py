"""Data as users hold it. PyTorch is stood in for by objects that behave like its own."""

import pickle
import sys

import numpy as np
import pytest
from PIL import Image

from ncnnq.quant import open_samples
from ncnnq.runtime import DataError, Graph, NcnnqError
from ncnnq.runtime.formats.param import read_param
from ncnnq.runtime.layers.wiring import Input
from support.graphs import graph_of
from support.pipeline import RAW, arrays, conv, pixels, save_pictures, small_model

MODEL = small_model()
SHAPELESS = graph_of(conv("only", "data", 3, 4))
PAIR = Graph([Input("left", [], ["left"], w=16, h=12, c=3), Input("right", [], ["right"], w=5)])
TEXT = read_param(b"7767517\n2 2\nInput i 0 1 ids\nEmbed e 1 1 ids out 0=2 1=4 3=8")
X = np.stack(arrays(4))
PICTURES = [pixels(seed=seed) for seed in range(4)]


class Tensor:
    """Like one on a GPU that needs a gradient, it refuses np.asarray."""

    def __init__(self, array):
        self.array = np.asarray(array)
        self.ndim, self.shape = self.array.ndim, self.array.shape

    def __array__(self, dtype=None, copy=None):
        raise TypeError("use detach() and cpu() first")

    def __iter__(self):
        return map(Tensor, self.array)

    def detach(self):
        return self

    cpu = detach

    def is_floating_point(self):
        return self.array.dtype.kind == "f"

    def float(self):
        return Tensor(self.array.astype(np.float32))

    def numpy(self):
        return self.array


class Dataset:
    """It has no __iter__, and never raises IndexError."""

    def __init__(self, item, count=4):
        self.item, self.count, self.asked = item, count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.asked.append(index)
        return self.item(index % 4)


class Loader:
    batch_size = 2

    def __init__(self, batch, count=2):
        self.batch, self.count = batch, count

    def __len__(self):
        return self.count

    def __iter__(self):
        return (self.batch(slice(n % 2 * 2, n % 2 * 2 + 2)) for n in range(self.count))


def stacked(samples, name="data"):
    return np.stack([sample[name] for sample in samples])


@pytest.mark.parametrize("model", [MODEL, SHAPELESS])
@pytest.mark.parametrize(
    "data",
    [
        Tensor(X),
        [Tensor(x) for x in X],
        [(x, 7) for x in X],
        [(x, x + 1) for x in X],
        [x.tolist() for x in X],
        [list(X[:2]), list(X[2:])],
        Dataset(lambda n: (Tensor(X[n]), n)),
        Dataset(lambda n: (Tensor(X[n]), {"boxes": []}, "a.jpg")),
        Dataset(lambda n: {"pixel_values": Tensor(X[n]), "label": n}),
        Loader(lambda rows: [Tensor(X[rows]), Tensor([0, 1])]),
        Loader(lambda rows: [Tensor(X[rows]), Tensor(X[rows] + 1)]),
        Loader(lambda rows: [Tensor(X[rows])]),
        Loader(lambda rows: [(Tensor(x), 0) for x in X[rows]]),
        Loader(lambda rows: (tuple(map(Tensor, X[rows])), ({}, {}))),
    ],
)
def test_finished_inputs_are_used_as_they_are(model, data):
    np.testing.assert_array_equal(stacked(open_samples(data, model, "imagenet")), X, strict=True)


@pytest.mark.parametrize(
    "item",
    [
        lambda n: (Tensor(X[n]), Tensor(np.eye(5)[n]), "label"),
        lambda n: ((X[n], np.eye(5)[n]), 3),
        lambda n: ({"left": X[n], "right": np.eye(5)[n]}, 3),
        lambda n: {"left": X[n], "right": np.eye(5)[n], "labels": 3},
    ],
)
def test_items_for_several_inputs(item):
    samples = open_samples(Dataset(item), PAIR)
    np.testing.assert_array_equal(stacked(samples, "left"), X)
    np.testing.assert_array_equal(stacked(samples, "right"), np.eye(4, 5))


@pytest.mark.parametrize("model", [MODEL, SHAPELESS])
@pytest.mark.parametrize(
    "data",
    [
        PICTURES,
        np.stack(PICTURES),
        [np.stack(PICTURES)],
        [Image.fromarray(x) for x in PICTURES],
        [[Image.fromarray(x) for x in PICTURES]],
        Dataset(lambda n: (Image.fromarray(PICTURES[n]), n)),
        Dataset(lambda n: {"image": Image.fromarray(PICTURES[n]), "label": n}),
        Loader(lambda rows: {"img": Tensor(np.stack(PICTURES)[rows].transpose(0, 3, 1, 2))}),
    ],
)
def test_pictures_in_memory_equal_their_files(tmp_path, model, data):
    files = open_samples(save_pictures(tmp_path), model, "imagenet")
    samples = pickle.loads(pickle.dumps(open_samples(data, model, "imagenet")))
    np.testing.assert_array_equal(stacked(samples), stacked(files))
    assert samples.preprocessing == files.preprocessing
    assert samples.rows[3]["data"].placement == files.rows[3]["data"].placement


@pytest.mark.parametrize("data", [PICTURES[0], Image.fromarray(PICTURES[0])])
def test_one_picture_needs_its_preprocessing_too(data):
    assert len(open_samples(data, MODEL, "yolo")) == 1
    with pytest.raises(DataError, match="--norm 1 "):
        open_samples(data, MODEL)


def test_a_model_that_takes_channels_last_gets_its_bytes_unchanged():
    model = Graph([Input("data", [], ["data"], c=14, h=20, w=3)])
    np.testing.assert_array_equal(stacked(open_samples(PICTURES, model, RAW)), PICTURES)


def test_token_ids_are_exact_or_refused():
    ids = [[101, 2**24 - 1, 102], [5, 6]]
    for data in (ids, [(row, 0) for row in ids], [{"input_ids": Tensor([row])} for row in ids]):
        assert [sample["ids"].tolist() for sample in open_samples(data, TEXT)] == ids
    with pytest.raises(DataError, match="sample 0: token ids must be within"):
        open_samples([[2**24 + 1]], TEXT)[0]


def test_empty_arrays_are_samples(tmp_path):
    model = Graph([Input("a", [], ["x"], w=5), Input("b", [], ["past"])])
    item = {"x": np.ones(5), "past": np.zeros((2, 0, 8))}
    np.savez(tmp_path / "all.npz", **item)
    np.save(tmp_path / "past.npy", item["past"])
    apart = {"x": [item["x"]], "past": tmp_path / "past.npy"}
    for data in ([item], iter([item]), tmp_path / "all.npz", apart):
        assert [sample["past"].shape for sample in open_samples(data, model)] == [(2, 0, 8)]


def test_a_kv_cache_needs_no_data():
    model = read_param(
        b"7767517\n3 6\nInput i 0 1 x 0=4 1=2\nInput kv 0 2 k v\n"
        b"MultiHeadAttention a 3 3 x k v y k2 v2 0=4 1=1 2=16 7=1"
    )
    x, cache = np.ones((2, 4)), np.ones((1, 3, 4))
    samples = open_samples([x, {"x": x, "k": cache, "v": cache}], model)
    assert [list(sample) for sample in samples] == [["x"], ["x", "k", "v"]]


def test_the_other_inputs_show_that_vectors_are_stacked(tmp_path):
    model = graph_of(Input("a", [], ["frame"]), conv("c", "state", 2, 4))
    frames, states = np.arange(16 * 32).reshape(16, 32), np.ones((16, 2, 1, 8))
    np.savez(tmp_path / "stacks.npz", frame=frames, state=states)
    for data in (tmp_path / "stacks.npz", [{"frame": frames, "state": states}]):
        np.testing.assert_array_equal(stacked(open_samples(data, model), "frame"), frames)


def greys(count):
    """Frames whose brightness is their number, with a white top left quarter."""
    frames = np.tile(np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1), (1, 32, 48, 3))
    frames[:, :16, :24] = 255
    return frames


def save_video(path, frames, key_interval=100, rotation=0):
    av = pytest.importorskip("av", reason="the extra `video` is not installed")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 25, {"g": str(key_interval), "qmax": "2"})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return path


def frame_numbers(samples):
    return [int(name.rpartition("[")[2].rstrip("]")) for name in samples.names]


@pytest.mark.parametrize(
    ("name", "key_interval", "count"), [("a.mp4", 100, 200), ("a.avi", 100, 200), ("a.mkv", 3, 80)]
)
def test_frames_are_spread_over_a_video(tmp_path, name, key_interval, count):
    save_video(tmp_path / name, greys(240), key_interval)
    samples = open_samples(tmp_path, MODEL, RAW)
    numbers = frame_numbers(samples)
    assert len(set(numbers)) == count
    assert np.diff([0, *numbers, 240]).max() <= 3
    np.testing.assert_allclose(stacked(samples)[:, 0, -1, -1], numbers, atol=4)


def test_a_phones_video_is_turned_upright(tmp_path):
    on_its_side = np.ascontiguousarray(np.rot90(greys(3), axes=(1, 2)))
    samples = open_samples(save_video(tmp_path / "a.mp4", on_its_side, rotation=-90), MODEL, RAW)
    assert samples.rows[0]["data"].placement.source == (48, 32)
    assert samples[0]["data"][0, 0, 0] > 240


def test_a_damaged_video_or_a_missing_library_is_named(tmp_path, monkeypatch):
    path = save_video(tmp_path / "a.mp4", greys(3))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(DataError, match=r"a\.mp4: .*video"):
        open_samples(path, MODEL, RAW)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(NcnnqError, match=r"a\.mp4: .*ncnnq\[video\]"):
        open_samples(path, MODEL, RAW)


def test_a_gif_gives_its_frames_unless_it_lies_among_photos(tmp_path):
    first, *others = map(Image.fromarray, greys(6))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=others)
    samples = open_samples(tmp_path / "clip.gif", MODEL, RAW)
    assert stacked(samples)[:, 0, -1, -1].tolist() == frame_numbers(samples) == list(range(6))
    save_pictures(tmp_path, 2)
    assert len(open_samples(tmp_path, MODEL, RAW)) == 3


def test_a_subset_has_the_rare_pictures_whatever_the_order(tmp_path):
    paths = [tmp_path / f"{number:02}.jpg" for number in range(36)]
    rare = {3: "red", 4: "blue", 5: "white"}
    for number, path in enumerate(paths):
        Image.new("RGB", (64, 64), rare.get(number, (number, 90, 90))).save(path)
    samples = open_samples(paths, MODEL, RAW, most=12)
    assert len(set(samples.names)) == 12
    assert {paths[number] for number in rare} <= samples.files
    assert samples.notes == ["Using a varied subset of 12 of the 36 samples."]
    shuffled = np.random.default_rng(0).permutation(paths).tolist()
    assert open_samples(shuffled, MODEL, RAW, most=12).names == samples.names


def test_only_a_spread_of_a_large_data_set_is_loaded():
    dataset = Dataset(lambda n: (X[n], n), 1_000_000)
    assert len(open_samples(dataset, MODEL, most=4)) == 4
    assert dataset.asked == [125_000, 375_000, 625_000, 875_000]
    samples = open_samples(
        Loader(lambda rows: [Tensor(X[rows]), Tensor([0, 1])], 50), MODEL, most=4
    )
    assert (len(samples), samples.notes) == (4, ["Using 2 of the 50 batches, evenly spread."])


@pytest.mark.parametrize(
    "text",
    [
        "train: images/train\nval: images/val\ntest:\nnames: [no, yes]",
        "train: ../images/train\nval: ../images/val\nnc: 1\nnames: {0: a}",
        "path: /moved/away\ntrain: [images\\train]\nval: val.txt  # a list",
        "path: ../set\ntrain: images/train\nvalidation: images/val",
    ],
)
def test_a_yolo_data_yaml(tmp_path, text):
    train = save_pictures(tmp_path / "set/images/train", 2)
    val = save_pictures(tmp_path / "set/images/val", 1)
    (tmp_path / "set/val.txt").write_text("./images/val/0.png")
    (tmp_path / "set/data.yaml").write_text(text)
    for split, expected in {"train": train, "val": val}.items():
        samples = open_samples(tmp_path / "set/data.yaml", MODEL, RAW, split=split)
        assert {file.resolve() for file in samples.files} == set(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: [a]", "no entry `train:`"),
        ("train: gone", "the `train` pictures are not at .*gone"),
        ("train: [a\nval: b", "line 2"),
        ("train: {a: b}", r"\$\.train"),
    ],
)
def test_a_faulty_data_yaml(tmp_path, text, message):
    (tmp_path / "data.yaml").write_text(text)
    with pytest.raises(DataError, match=rf"data\.yaml: .*{message}"):
        open_samples(tmp_path / "data.yaml", MODEL, RAW)
