import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from ncnnq.quant.tasks.metrics import paired_shares, share
from ncnnq.runtime import DataError, ModelError
from ncnnq.runtime.preprocess import Preprocessing
from support.comparing import sample, score, task_for
from support.graphs import noise
from support.pipeline import save_pictures


def out(values):
    return {"out": np.asarray(values, np.float32)}


def steps(*picks):
    return out(np.eye(5)[list(picks)])


@pytest.mark.parametrize(
    ("outputs", "name"),
    [
        (out(noise((1000,))), "classification"),
        (out(noise((10, 1, 1))), "classification"),
        (out(noise((512,))), "embedding"),
        (out(np.tile([0.1, -0.1], 50)), "embedding"),
        (out(noise((21, 32, 64))), "segmentation"),
        (out(noise((3, 64, 128))), "image"),
        (steps(0, 1, 0, 2), "text"),
        (out(noise((48, 2, 4))), "outputs"),
        (out([1]), "outputs"),
    ],
)
def test_the_task_follows_from_the_outputs(outputs, name):
    assert task_for(outputs, (64, 32)).name == name


def test_a_task_that_does_not_fit_is_refused():
    with pytest.raises(ModelError, match=r"needs a row of scores.*\(3, 4, 4\)"):
        task_for(out(noise((3, 4, 4))), task="classification")
    with pytest.raises(DataError, match="give --task"):
        task_for(out(noise((48, 2, 4))), labels=[1])


@pytest.mark.parametrize(("hits", "total"), [(0, 10), (310, 400), (7, 7)])
def test_intervals_are_wilsons(hits, total):
    interval = binomtest(hits, total).proportion_ci(method="wilson")
    assert share("", "", hits, total).interval == pytest.approx(100 * np.array(interval), abs=1e-4)


def test_the_interval_of_a_change_covers_the_truth():
    rng, covered = np.random.default_rng(0), 0
    outcomes = [(1, 1), (1, 0), (0, 1), (0, 0)]
    for _ in range(1000):
        right = rng.choice(outcomes, 200, p=[0.7, 0.06, 0.03, 0.21])
        low, high = paired_shares("x", "", right)[2].interval
        covered += low <= -3 <= high
    assert 930 < covered < 975


def test_top_1_and_top_5():
    rising, data = out(np.arange(8)), [noise((3, 4, 4))] * 3
    task = task_for(rising, data=data, labels=[7, 3, 2])
    metrics = score(task, [(rising, rising), (rising, out(np.zeros(8))), (rising, rising)])
    expected = {"top1_float": 1, "top1_int8": 1, "top5_float": 2, "top5_int8": 2, "agreement": 2}
    assert {key: round(metrics[key] * 3 / 100) for key in expected} == expected


def test_mask_iou(tmp_path):
    before, after = np.zeros((2, 4, 4), int)
    before[1:3, :2], after[1:3, :3] = 2, 2
    pair = [out(np.eye(4)[mask].transpose(2, 0, 1)) for mask in (before, after)]
    assert score(task_for(pair[0], (4, 4)), [pair]) == pytest.approx(
        {"mask_iou": 100 * (10 / 12 + 4 / 6) / 2, "pixel_agreement": 100 * 14 / 16}
    )
    single = [out(mask[None] - 1) for mask in (before, after)]
    task = task_for(single[0], task="segmentation")
    assert score(task, [single])["mask_iou"] == pytest.approx(100 * 4 / 6)

    # The letterbox's border and the pixels of 255 do not count.
    Image.new("RGB", (8, 4)).save(photo := tmp_path / "photo.jpg")
    (tmp_path / "masks").mkdir()
    mask = np.tile(np.uint8([2, 2, 2, 2, 0, 0, 255, 255]), (4, 1))
    Image.fromarray(mask).save(tmp_path / "masks" / "photo.png")
    settings = Preprocessing((4, 4), resize="letterbox")
    metrics = score(task_for(pair[0], (4, 4), [photo], settings, tmp_path / "masks"), [pair])
    assert (metrics["miou_float"], metrics["miou_int8"]) == pytest.approx((100, 100 / 3))


@pytest.mark.parametrize(("black", "white"), [(0, 1), (-1, 1), (0, 255)])
def test_psnr_is_on_the_outputs_own_range(tmp_path, black, white):
    files, settings = save_pictures(tmp_path, 1), Preprocessing((20, 14), pixel="BGR")
    target = settings.load(files[0]) / 255
    before = target * 0.8 + 0.1
    pair = [out(black + (white - black) * x) for x in (before, before + 0.01)]
    metrics = score(task_for(pair[0], data=files, preprocessing=settings, labels=tmp_path), [pair])
    assert metrics["psnr_db"] == pytest.approx(40, abs=0.01)
    assert metrics["psnr_float"] == pytest.approx(-10 * np.log10(np.mean((before - target) ** 2)))


def test_embeddings():
    before = [(1, 0), (1, 0.1), (0, 1), (0.1, 1)]
    after = [(2, 0), (1, 0.1), (0, 1), (1, 0.6)]
    task = task_for(out(before[0]), data=[noise((3, 4, 4))] * 4, labels=[*"aabb"], task="embedding")
    metrics = score(task, [(out(a), out(b)) for a, b in zip(before, after, strict=True)])
    assert metrics["cosine_min"] == pytest.approx(0.7 / np.sqrt(1.01 * 1.36))
    assert (metrics["nearest_float"], metrics["nearest_int8"]) == (100, 75)


def test_ctc_strings():
    before, shifted, other = (
        steps(0, 1, 1, 0, 1, 4, 2),
        steps(1, 0, 1, 4, 2, 2, 0),
        steps(1, 1, 4, 2),
    )
    data = [noise((3, 4, 8))] * 2
    task = task_for(before, data=data, labels=["aa b"] * 2, names=[*"abc"])
    assert task.describe(sample(), before, None) == ["aa b"]
    for names in (["blank", *"abc "], [*"-abc "], [*"abc "], [*"abc ."]):
        assert task_for(before, data=data, names=names).describe(sample(), before, None) == ["aa b"]
    metrics = score(task, [(before, shifted), (before, other)])
    assert (metrics["agreement"], metrics["character_agreement"]) == (50, 100 * 7 / 8)
    assert (metrics["accuracy_float"], metrics["accuracy_int8"]) == (100, 50)
    with pytest.raises(DataError, match="2 characters do not fit"):
        task_for(before, data=data, names=[*"ab"])
