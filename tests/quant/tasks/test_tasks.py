import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from ncnnq.quant import compare, open_samples
from ncnnq.quant.tasks.metrics import paired_shares, share
from ncnnq.quant.tasks.probes import by_detail
from ncnnq.runtime import DataError, ModelError
from ncnnq.runtime.layers.shapes import Reshape
from ncnnq.runtime.preprocess import Preprocessing
from support.comparing import sample, score, task_for
from support.graphs import graph_of, noise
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


@pytest.mark.parametrize("size", [(1, 1), (16, 12), (32, 32)])
def test_a_small_input_makes_no_classifier_a_detector(size):
    assert task_for(out(noise((1000,))), size).name == "classification"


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
    settings = Preprocessing((4, 4), norm=1, resize="letterbox")
    metrics = score(task_for(pair[0], (4, 4), [photo], settings, tmp_path / "masks"), [pair])
    assert (metrics["miou_float"], metrics["miou_int8"]) == pytest.approx((100, 100 / 3))


@pytest.mark.parametrize(("black", "white"), [(0, 1), (-1, 1), (0, 255)])
def test_psnr_is_on_the_outputs_own_range(tmp_path, black, white):
    files, settings = save_pictures(tmp_path, 1), Preprocessing((20, 14), norm=1, pixel="BGR")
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


def passing(shape):
    """A model that gives its input, so that the samples are the outputs."""
    layer = Reshape("out", ["data"], ["out"], **dict(zip("whc", shape[::-1], strict=False)))
    return graph_of(layer)


@pytest.mark.parametrize(
    ("dull", "usual", "task", "details"),
    [
        (np.zeros((3, 8, 8)), np.abs(noise((3, 8, 8))) * 80, "image", "from 0 to 255"),
        (np.full((1, 8, 8), 0.1), noise((1, 8, 8)) * 5, "segmentation", "above 0 "),
        (np.eye(5)[[0, 1, 2, 3]] / 2, np.eye(5)[[4, 4, 1, 4]], "text", "blank 4"),
    ],
)
def test_a_dull_sample_in_any_place_changes_no_guess(dull, usual, task, details):
    graph = passing(dull.shape)
    for data in ([dull, usual], [usual, dull], [*[dull] * 3, usual, *[dull] * 3, usual]):
        assert details in compare(graph, graph, data, task=task, threads=1).task_details


def test_the_largest_files_are_probed(tmp_path):
    files = save_pictures(tmp_path, 3)
    Image.new("RGB", (20, 14)).save(files[0])
    samples = open_samples(files, passing((3, 14, 20)), Preprocessing((20, 14), norm=1))
    assert by_detail(samples)[-1] == 0


@pytest.mark.parametrize(
    ("masks", "iou"),
    [
        ([(0, 0, 255, 255), (0, 1, 1, 255)], 100),
        ([(0, 0, 0, 255), (0, 255, 255, 255)], 100 * (4 / 5 + 3 / 4) / 2),
        ([(0, 1, 2, 250), (3, 254, 255, 255)], 100 * (4 / 5 + 3 / 4) / 2),
    ],
)
def test_what_255_means_is_decided_for_the_whole_set(tmp_path, masks, iou):
    files, found = save_pictures(tmp_path / "photos", 2), [(0, 0, 0, 0), (0, 1, 1, 1)]
    (tmp_path / "masks").mkdir()
    for file, mask in zip(files, masks, strict=True):
        Image.fromarray(np.uint8([mask] * 4)).save(tmp_path / "masks" / file.name)
    outputs = [out(np.eye(2)[np.array([row] * 4)].transpose(2, 0, 1)) for row in found]
    settings = Preprocessing((4, 4), norm=1)
    task = task_for(outputs[0], (4, 4), files, settings, tmp_path / "masks")
    assert score(task, [(x, x) for x in outputs], (4, 4))["miou_float"] == pytest.approx(iou)
