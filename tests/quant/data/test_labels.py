import pytest

from ncnnq.quant import compare, open_samples
from ncnnq.quant.data.labels import read_labels, read_names
from ncnnq.runtime import DataError
from support.comparing import task_for
from support.graphs import noise
from support.pipeline import RAW, arrays, save_pictures, small_model

MODEL = small_model()
NAMES = ["a cat.png", "dog, 2.png", "鱼.png"]


@pytest.fixture
def files(tmp_path):
    saved = save_pictures(tmp_path / "val", 3)
    return [path.rename(path.with_name(name)) for path, name in zip(saved, NAMES, strict=True)]


def classes(files, labels, count=5, **options):
    """`labels` is a folder, or the text of a file."""
    if isinstance(labels, str):
        path = files[0].parents[1] / "labels.txt"
        path.write_bytes(labels.encode())
        labels = path
    outputs = {"out": noise((count,))}
    return task_for(outputs, data=files, preprocessing="imagenet", labels=labels, **options).truth


@pytest.mark.parametrize(
    "text",
    [
        "a cat.png 4\ndog, 2.png 0\n鱼.png 2\n",
        "\ufeff鱼.png 2\r\n\r\ndog, 2.png\t0  \r\n# note\r\na cat.png   4 # sure",
        'file,label\n"a cat.png","4"\n"dog, 2.png","0"\n"鱼.png","2"\n,\n',
        "My labels\nfile;label;\na cat.png;4;\ndog, 2.png; 0;\n鱼.png;2.0;\n",
        "D:\\sets\\val\\A CAT.PNG 4\n./val/dog, 2.png 0\nval/鱼.jpg 2\ntrain/鱼.png 3\nother.png 1",
        '"a cat" 4\n"dog, 2" 0\n鱼 2\n',
        "4\n0\n2\n",
        ',Label,note,Image\n0,4,"a, b",a cat.png\n1,0,,"dog, 2.png"\n2,2,,鱼.png\n',
    ],
)
def test_lists_as_people_save_them(files, text):
    assert classes(files, text) == [4, 0, 2]


def test_labels_by_name(files):
    names = ["n01440764 tench", "great white shark", "c"]
    text = "a cat.png great white shark\ndog, 2.png n01440764\n鱼.png 2"
    assert classes(files, text, 3, names=names) == [1, 0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a cat.png 4\n鱼.png 2", r"no label for 1 of the 3 samples: .*dog, 2.png"),
        ("a cat.png 4\ndog, 2.png 5\n鱼.png 2", r"labels.txt:2: there is no class 5"),
        ("a cat.png -1\ndog, 2.png 0\n鱼.png 2", r"labels.txt:1: there is no class -1"),
        ("a cat.png cat\ndog, 2.png 0\n鱼.png 2", r"labels.txt:1: .*--names"),
        ("a cat.png 1.000\ndog, 2.png 0\n鱼.png 2", r"labels.txt:1: .*not one class number"),
        ("a cat.png 1 2\ndog, 2.png 0\n鱼.png 2", r"labels.txt:1: .*not one class number"),
        ("a cat.png\ndog, 2.png\n鱼.png", r"labels.txt:1: .*FILE LABEL"),
        (
            "a cat.png 4\ndog, 2.png 0\n鱼.png 2\n鱼.png 1",
            r"two labels: '2' at .*:3 and '1' at .*:4",
        ),
        ("file,label\na cat.png,1,5", ":2: it has more columns"),
        ("4\n0", "2 labels without file names, for 3 samples"),
        ("", "no label for 3"),
        ("a cat.png 4\0", "UTF-8"),
    ],
)
def test_doubtful_lists_are_refused(files, text, message):
    with pytest.raises(DataError, match=message):
        classes(files, text)


def test_class_folders(tmp_path):
    def pictures(root, *folders):
        return [save_pictures(tmp_path / root / folder, 1)[0] for folder in folders]

    named = pictures("named", "dog", "cat/young", "eel")
    assert classes(named, tmp_path / "named", 3) == [1, 0, 2]
    assert classes(named, tmp_path / "named", 4, names=["eel", "x", "dog", "cat"]) == [2, 3, 0]
    assert classes(pictures("numbered", "10", "2"), tmp_path / "numbered", 12) == [10, 2]
    with pytest.raises(DataError, match="3 class folders do not tell"):
        classes(named, tmp_path / "named", 1000)
    with pytest.raises(DataError, match="no class folder"):
        classes(named, tmp_path / "numbered", 3)


def test_equal_file_names_are_told_apart_by_their_folders(tmp_path):
    files = [save_pictures(tmp_path / folder, 1)[0] for folder in "ab"]
    assert classes(files, "b/0.png 1\na/0.png 3") == [3, 1]


def test_a_label_that_two_samples_could_claim_is_refused(tmp_path):
    files = [save_pictures(tmp_path / folder, 1)[0] for folder in "ab"]
    with pytest.raises(DataError, match="no label for 1"):
        classes(files, "a/0.png 3")


def test_text_keeps_its_separators(files, tmp_path):
    path = tmp_path / "labels.txt"
    path.write_text('a cat.png\t1, 2 # 3\ndog, 2.png "a, b"\n鱼.png\t"hi"', encoding="utf-8")
    labels = read_labels(path, open_samples(files, MODEL, RAW), free_text=True)
    assert [label.text for label in labels] == ["1, 2 # 3", "a, b", '"hi"']


def test_skipped_files_do_not_shift_the_labels(files, tmp_path):
    files[0].write_bytes(b"broken")
    with pytest.raises(DataError, match="skipped"):
        compare(MODEL, MODEL, files, RAW, labels=[1, 2], skip_bad=True)


def test_arrays_take_labels_in_order_only(tmp_path):
    (tmp_path / "labels.txt").write_text("0.png 1")
    with pytest.raises(DataError, match="each sample needs a file"):
        compare(MODEL, MODEL, arrays(1), labels=tmp_path / "labels.txt")


def test_names_keep_their_places(tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffa \r\n \r\n#\r\n\u3000\r   \r\n".encode())
    assert read_names(tmp_path / "names.txt") == ["a", " ", "#", "\u3000"]
