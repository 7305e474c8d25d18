import base64
import io
from html.parser import HTMLParser

import pytest
from PIL import Image

from ncnnq.quant import compare
from ncnnq.quant.reports.columns import format_table
from ncnnq.runtime.preprocess import Preprocessing
from support.comparing import to_int8
from support.graphs import graph_of
from support.pipeline import conv, layer_named, save_pictures, small_model

SETTINGS = Preprocessing((16, 12), norm=1 / 255)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def pictures(self, kind):
        start = f"data:image/{kind};base64,"
        sources = [value for key, value in self.attributes if key == "src"]
        return [base64.b64decode(x.removeprefix(start)) for x in sources if x.startswith(start)]


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    graph, files = small_model(), save_pictures(tmp_path / "a' onload='x&amp;", 2)
    names = ["<script>", '"><iframe>', "{{7*7}}$x^$"]
    for old, new in zip(("first", "last", "fc"), names, strict=True):
        layer_named(graph, old).name = new
    graph.rename_blob("out", "<object>")
    int8 = to_int8(graph, files, SETTINGS)
    options = {"names": ["<embed>"] * 5, "titles": ("<form>", "<video>"), "layers": True}
    page = Page(compare(graph, int8, files, SETTINGS, **options).to_html())

    assert not {"script", "iframe", "object", "embed", "form", "video"} & set(page.tags)
    assert all(name in page.text for name in [*names, "<object>", "<embed>", "<video>"])
    assert not any(key.startswith("on") for key, _ in page.attributes)
    links = [value for key, value in page.attributes if key in ("src", "href")]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert "url(" not in page.text
    assert [len(page.pictures(kind)) for kind in ("svg+xml", "png", "jpeg")] == [1, 4, 2]
    sections = ["Error along the network", "Layers to blame", "Worst samples", "Each layer's input"]
    assert page.text.index("picks the float model's class") < min(map(page.text.index, sections))


def corner_box(outputs, size):
    return [(-5, 2, 9, 99, 0.9, 0), (0, 0, 4, 4, 0.9, outputs["out"].sum() * 1e6 % 997 // 1)]


@pytest.mark.parametrize(
    ("options", "pictures"),
    [
        ({"task": "image"}, 4),
        ({"task": "segmentation"}, 3),
        ({"decoder": corner_box}, 2),
        ({"task": "embedding"}, 1),
        ({"task": "outputs"}, 1),
    ],
)
def test_each_task_draws_its_results(tmp_path, options, pictures):
    graph, files = graph_of(conv("out", "data", 3, 3)), save_pictures(tmp_path, 1)
    result = compare(graph, to_int8(graph, files, SETTINGS), files, SETTINGS, **options)
    drawn = Page(result.to_html()).pictures("jpeg")
    assert [Image.open(io.BytesIO(x)).size for x in drawn] == [(480, 360)] * pictures


def test_text_tables_keep_names_whole_and_aligned():
    long = "[bold]:smile:" + "x" * 300
    lines = format_table(("name", "n"), [(long, "1"), ("层", "22")], "<>").splitlines()
    assert lines[1:] == [f"{long}   1", f"层{' ' * len(long)}22"]
