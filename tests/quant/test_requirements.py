"""`require`: the quickest model that is accurate enough."""

import numpy as np
import pytest

from ncnnq.cli.main import app
from ncnnq.quant import open_samples, pipeline, quantize
from ncnnq.quant.data.labels import read_labels
from ncnnq.quant.reports.findings import Speed
from ncnnq.quant.reports.summary import describe_estimate, describe_speed
from ncnnq.runtime import DataError, write_ncnn
from support.graphs import graph_of, noise
from support.pipeline import conv, invoke, small_model
from support.uneven import wheel_sqnr
from support.wheel import run_wheel

CHAIN = graph_of(
    *(conv(f"c{n + 1}", f"c{n}" if n else "data", 128, 128, activation_type=1) for n in range(6))
)
ARRAYS = [noise((128, 8, 8), seed) for seed in range(16)]


def test_a_higher_limit_takes_a_slower_point_and_holds_on_other_samples():
    loose = quantize(CHAIN, ARRAYS[:12], require={"sqnr_db": 1})
    assert loose.record.curve[0].chosen
    limit = loose.record.metrics["sqnr_db"] + 3
    strict = quantize(CHAIN, ARRAYS[:12], require={"sqnr_db": limit})
    assert wheel_sqnr(CHAIN, strict.graph, ARRAYS[12:]) > limit - 0.5
    curve = strict.record.curve
    (index,) = (n for n, point in enumerate(curve) if point.chosen)
    assert (curve[index - 1].meets, curve[index].meets) == (False, True)
    assert sum(point.meets is not None for point in curve) <= 5


def test_a_limit_out_of_reach_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ncnn(CHAIN, "m.param")
    np.save("x.npy", np.stack(ARRAYS[:6]))
    arguments = ["quantize", "m.param", "--data=x.npy", "-o", "q.param", "--html=q.html"]
    result = invoke(app, *arguments, "--require=sqnr_db=120")
    assert result.exit_code == 3
    assert "At best" in result.stderr and not list(tmp_path.glob("q.*"))
    assert invoke(app, *arguments, "--require=sqnr_db=10").exit_code == 0
    assert "Accuracy against time and size" in (tmp_path / "q.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"require": {"sqnr": 30}}, "did you mean sqnr_db"),
        ({"require": {"sqnr_db": 30}, "method": "kl"}, "needs the method auto"),
        ({"target": "x68"}, "the target must be"),
    ],
)
def test_a_mistake_is_refused_before_the_long_work(monkeypatch, keywords, message):
    monkeypatch.setattr(pipeline, "optimize", None)
    with pytest.raises(DataError, match=message):
        quantize(CHAIN, ARRAYS[:3], **keywords)


def test_labels_by_position_follow_the_held_back_samples():
    model, arrays = small_model(), [noise((3, 12, 16), seed) for seed in range(9)]
    labels = [int(run_wheel(model, {"data": x})["out"].argmax()) for x in arrays]
    # Every other label is made wrong.
    labels = [label if n % 2 else int(label == 0) for n, label in enumerate(labels)]
    result = quantize(model, arrays, labels=labels, task="classification")
    held = [int(name.split()[-1]) for name in result.held_back.names]
    expected = 100 * np.mean([n % 2 for n in held])
    assert result.record.metrics["top1_float"] == pytest.approx(expected, abs=1e-3)

    part = open_samples(arrays, model).subset([7, 2, 4])[1:]
    assert [label.text for label in read_labels(list("abcdefghi"), part)] == ["c", "e"]


def test_a_slower_model_is_called_so():
    speed = Speed(10, 12.5, 1, "arm", 1.3)
    assert "SLOWER than float (0.80x)" in describe_speed(speed)
    estimate, advice = describe_estimate(speed)
    assert "estimate" in estimate and "1.30x as fast" in estimate and "--target x86" in advice
