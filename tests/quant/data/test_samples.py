import pickle
import tracemalloc

import numpy as np
import pytest

from ncnnq.quant import open_samples
from ncnnq.runtime import DataError, Graph
from ncnnq.runtime.layers.wiring import Input
from ncnnq.runtime.preprocess import Preprocessing
from support.graphs import graph_of
from support.pipeline import RAW, SHAPE, arrays, conv, save_pictures, small_model

MODEL = small_model()
SHAPELESS = graph_of(conv("only", "data", 3, 4))
PAIR = Graph([Input("left", [], ["left"], w=16, h=12, c=3), Input("right", [], ["right"], w=5)])
X = arrays(3)


def assert_holds(samples, expected, name="data"):
    assert len(samples) == len(expected)
    for sample, array in zip(samples, expected, strict=True):
        np.testing.assert_array_equal(sample[name], np.float32(array), strict=True)


@pytest.mark.parametrize(
    "text",
    [
        "{0}\n{1}\n",
        "{0}\r\n\r\n{1}",
        "# pictures\n\t{0}  \n#{2}\n{1} # the second\n",
        '"{0}"\n"{1}"\n',
        "{0} 17\n{1}\t3\n",
        "my 图片, 2/0.png\nmy 图片, 2\\1.png\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lists_as_people_write_them(tmp_path, text, encoding):
    paths = save_pictures(tmp_path / "my 图片, 2")
    (tmp_path / "list.txt").write_bytes(text.format(*paths).encode(encoding))
    assert open_samples(tmp_path / "list.txt", MODEL, RAW).names == list(map(str, paths[:2]))


def test_list_paths_start_from_the_working_folder_first(tmp_path, monkeypatch):
    save_pictures(tmp_path, 1)
    save_pictures(tmp_path / "lists", 2)
    (tmp_path / "lists/list.txt").write_text("0.png\n1.png\n")
    monkeypatch.chdir(tmp_path)
    samples = open_samples("lists/list.txt", MODEL, RAW)
    assert [samples.path(n).as_posix() for n in range(2)] == ["0.png", "lists/1.png"]


def test_a_folder_gives_its_images_only(tmp_path):
    first, second = save_pictures(tmp_path / "cats", 2)
    second = second.rename(tmp_path / "top.PNG")
    save_pictures(tmp_path / ".thumbnails")
    for stray in ("._0.png", "Thumbs.db", "notes.txt", "labels.npy"):
        (tmp_path / stray).write_text("stray")
    assert open_samples(tmp_path, MODEL, RAW).names == [str(first), str(second)]


@pytest.mark.parametrize("content", ["", "\n# nothing\n"])
def test_an_empty_list(tmp_path, content):
    (tmp_path / "list.txt").write_text(content)
    with pytest.raises(DataError, match=r"list\.txt: this list names no files"):
        open_samples(tmp_path / "list.txt", MODEL, RAW)


def test_missing_and_corrupt_files_are_listed_together_or_skipped(tmp_path):
    paths = save_pictures(tmp_path)
    paths[0].unlink()
    paths[2].write_text("damaged")
    with pytest.raises(DataError, match=r"(?s)2 file.*0\.png: no such.*2\.png.*--skip-bad"):
        open_samples(paths, MODEL, RAW)
    samples = open_samples({"left": paths, "right": np.eye(4, 5)}, PAIR, RAW, skip_bad=True)
    assert_holds(samples, np.eye(4, 5)[[1, 3]], "right")
    assert len(samples.skipped) == 2
    with pytest.raises(DataError, match="No sample is left"):
        open_samples(paths[:1], MODEL, RAW, skip_bad=True)


@pytest.mark.parametrize("model", [MODEL, SHAPELESS])
@pytest.mark.parametrize(
    "form",
    [np.float64, np.float16, np.asfortranarray, lambda x: x[None], lambda x: x.astype(">f4")],
)
def test_npy_forms(tmp_path, model, form):
    values = X[0].astype(np.float16).astype(np.float32)
    np.save(tmp_path / "x.npy", form(values))
    assert_holds(open_samples(tmp_path, model), [values])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", lambda path: np.save(path, X)),
        ("x.npz", lambda path: np.savez(path, *X)),
        ("x.npz", lambda path: np.savez_compressed(path, data=X, labels=[1, 2, 3])),
        ("x.npz", lambda path: np.savez(path, images=np.asfortranarray(X))),
    ],
)
def test_many_samples_in_one_file(tmp_path, name, save):
    save(tmp_path / name)
    samples = open_samples(tmp_path / name, SHAPELESS)
    assert_holds(samples, X)
    assert len(set(samples.names)) == len(X)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}], object), "not a readable array"),
        (np.array(["text"]), "expected numbers"),
        (np.zeros((12, 16, 3)), r"its shape is \(12, 16, 3\).*\(3, 12, 16\)"),
    ],
)
@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_unusable_arrays_are_named(tmp_path, array, message, name, save):
    save(tmp_path / name, array)
    with pytest.raises(DataError, match=f"{name}: {message}"):
        open_samples(tmp_path / name, MODEL, Preprocessing(SHAPE[::-1]))[0]


def test_damaged_array_files_never_crash(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", X)
    np.savez_compressed(tmp_path / "x.npz", data=X)
    refused = 0
    for path in sorted(tmp_path.iterdir()):
        content = path.read_bytes()
        for _ in range(60):
            damaged = bytearray(content[: rng.choice([len(content), 60, 900])])
            damaged[rng.integers(min(128, len(damaged)))] = rng.integers(256)
            path.write_bytes(damaged)
            try:
                list(open_samples(path, MODEL))
            except DataError as error:
                assert path.name in str(error)
                refused += 1
    assert refused > 60


def test_python_forms():
    frozen = np.broadcast_to(X[0][:, :1], SHAPE)
    assert_holds(open_samples([frozen, X[1][:, ::-1]], MODEL), [frozen, X[1][:, ::-1]])
    assert_holds(open_samples(X[0], MODEL), X[:1])
    for data in (np.stack(X), [np.stack(X)], {"data": X}, ({"data": x} for x in X)):
        assert_holds(open_samples(data, MODEL), X)


def test_a_function_gets_each_path_or_item(tmp_path):
    paths = save_pictures(tmp_path, 3)
    samples = open_samples(tmp_path, MODEL, lambda path: X[int(path.stem)])
    assert_holds(samples, X)
    assert samples.path(2) == paths[2]
    assert_holds(open_samples(["a", "bc"], MODEL, lambda word: {"data": X[len(word)]}), X[1:])


def test_a_generator_is_kept_on_disk_and_travels_whole():
    tracemalloc.start()
    samples = open_samples((np.full((3, 128, 128), n, "f4") for n in range(60)), SHAPELESS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 * samples[0]["data"].nbytes
    packed = pickle.dumps(samples[58:])
    del samples
    assert [sample["data"].max() for sample in pickle.loads(packed)] == [58, 59]


def test_a_source_for_each_input(tmp_path):
    paths = save_pictures(tmp_path, 2)
    samples = open_samples({"left": tmp_path, "right": "zeros"}, PAIR, "yolo")
    assert_holds(samples, np.zeros((2, 5)), "right")
    assert samples.preprocessing["left"].shape == (16, 12, 3)
    assert samples.names == list(map(str, paths))


def test_one_npz_for_all_inputs(tmp_path):
    np.savez(tmp_path / "x.npz", left=X, right=np.eye(3, 5))
    samples = open_samples(tmp_path / "x.npz", PAIR)
    assert_holds(samples, X, "left")
    assert_holds(samples, np.eye(3, 5), "right")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X, "the model has 2"),
        ({"left": X}, "nothing for the input right"),
        ({"left": X, "rigth": "zeros"}, "did you mean right"),
        ({"left": X, "right": np.eye(2, 5)}, "left has 3, right has 2"),
        ([], "no samples"),
        (7, "not int"),
    ],
)
def test_data_that_does_not_fit_the_inputs(data, message):
    with pytest.raises(DataError, match=message):
        open_samples(data, PAIR)


def test_the_canonical_order_ignores_the_given_one(tmp_path):
    paths = save_pictures(tmp_path)
    assert open_samples(paths[::-1], MODEL, RAW).canonical().names == list(map(str, paths))
