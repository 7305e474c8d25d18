import json

import pytest

from ncnnq.quant.record import Record, read_record, record_path, saved_preprocessing
from ncnnq.runtime import DataError
from ncnnq.runtime.preprocess import PRESETS

RECORD = Record(1, {"图": PRESETS["ppocr"]}, "auto", float_layers={"conv": "a reason"})


def test_it_is_found_beside_the_model_however_an_editor_saved_it(tmp_path):
    model = tmp_path / "net.v2.param"
    assert saved_preprocessing(model) == {}
    text = RECORD.to_json().replace("\n", "\r\n").replace('"method"', '"new": 1, "method"')
    (tmp_path / "net.v2.ncnnq.json").write_bytes(text.encode("utf-8-sig"))
    assert saved_preprocessing(model) == RECORD.preprocessing
    assert read_record(record_path(model)) == RECORD


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 2}, "value 2.*version"),
        ({"version": 1}, "missing.*`preprocessing`"),
        ({"version": 1, "preprocessing": {"x": {"pixel": "XYZ"}}}, "pixel must be"),
        ([], "cannot use"),
    ],
)
def test_a_damaged_record_is_named(tmp_path, content, message):
    (tmp_path / "m.ncnnq.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match=rf"m\.ncnnq\.json.*{message}"):
        saved_preprocessing(tmp_path / "m.param")
