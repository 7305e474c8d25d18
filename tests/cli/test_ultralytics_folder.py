import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ncnnq.cli.main import app
from ncnnq.quant import quantize
from ncnnq.runtime import DataError, load_graph, write_ncnn
from ncnnq.runtime.compatibility.remedies import mend
from ncnnq.runtime.formats.metadata import read_metadata
from ncnnq.runtime.layers.arithmetic import Scale
from support.comparing import to_int8
from support.exports import DETECT, save_ultralytics_onnx
from support.graphs import graph_of
from support.pipeline import arrays, conv, invoke, save_pictures, small_model

QUANTIZE = ("quantize", "best.onnx", "--data", "pictures", "--method", "minmax", "-o")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_pictures(tmp_path / "pictures")
    save_ultralytics_onnx("best.onnx", DETECT | {"args": {"dynamic": True}})


def test_the_folder_has_what_ultralytics_reads_and_can_be_written_again():
    for _ in range(2):
        assert invoke(app, *QUANTIZE, "q_ncnn_model/").exit_code == 0
    metadata = yaml.safe_load(Path("q_ncnn_model/metadata.yaml").read_bytes())
    assert metadata == DETECT | {"args": {"dynamic": False}}
    assert any(layer.is_int8 for layer in load_graph("q_ncnn_model"))


def test_a_plain_output_keeps_the_class_names_in_its_record():
    quantize("best.onnx", "pictures", output="q.param", method="minmax")
    assert read_metadata("q.param").names == ("no", "007", "鱼")


def test_the_float_export_is_not_replaced():
    Path("best_ncnn_model").mkdir()
    write_ncnn(small_model(), "best_ncnn_model/model.ncnn.param")
    assert "belongs to another model" in invoke(app, *QUANTIZE, "best_ncnn_model").stderr


def test_a_model_without_metadata_gets_no_folder():
    with pytest.raises(DataError, match="needs the metadata"):
        quantize(small_model(), arrays(2), output="q_ncnn_model")
    assert not Path("q_ncnn_model").exists()


def test_many_samples_are_thinned_and_it_says_so():
    notes = quantize(small_model(), arrays(501), method="minmax").record.notes
    assert "Using a varied subset of 500 of the 501 samples." in notes


def test_an_input_may_wrap_the_apps_own_memory():
    """Ultralytics feeds ncnn so. A crash would end the tests, so it runs in a child."""
    scale = Scale("scale", ["data"], ["scaled"], scale_data_size=3)
    int8 = to_int8(graph_of(scale, conv("only", "scaled", 3, 4)), arrays(2))
    write_ncnn(mend(int8), "q.param")
    program = (
        "import ncnn, numpy\n"
        "net, x = ncnn.Net(), numpy.ones((3, 12, 16), 'f4')\n"
        "net.opt.num_threads, net.opt.use_vulkan_compute = 1, False\n"
        "net.load_param('q.param'), net.load_model('q.bin')\n"
        "with net.create_extractor() as extractor:\n"
        "    extractor.input('data', ncnn.Mat(x))\n"
        "    assert extractor.extract('only')[0] == 0 and (x == 1).all()\n"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
