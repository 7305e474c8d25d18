import operator
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from ncnnq.quant import calibrate, open_samples
from ncnnq.quant.calibration import collect
from ncnnq.quant.parallel.mapping import map_merge, map_samples
from ncnnq.quant.plan.table import format_table
from ncnnq.runtime import DataError
from ncnnq.runtime.threads import ordered_map
from support.pipeline import RAW, arrays, save_pictures, small_model

MODEL = small_model()
SAMPLES = open_samples(arrays(23), MODEL)


def positions(chunk):
    return [sample.position for sample in chunk]


class PicklingExecutor(ThreadPoolExecutor):
    """Sends calls and results as bytes, as a cluster does."""

    def submit(self, call):
        packed = pickle.dumps(call)
        return super().submit(lambda: pickle.loads(pickle.dumps(pickle.loads(packed)())))


@pytest.mark.parametrize("threads", [1, 3])
def test_results_merge_in_order_and_progress_counts_each_sample(threads):
    steps = []
    merged = map_merge(positions, operator.add, SAMPLES, threads, lambda *step: steps.append(step))
    assert merged == list(range(23))
    assert list(dict.fromkeys(steps)) == [("", done, 23) for done in range(24)]
    assert list(map_samples(lambda sample: sample.position, SAMPLES, threads)) == merged


def test_without_a_chunk_size_each_thread_fills_one_result():
    parts = map_merge(lambda chunk: [positions(chunk)], operator.add, SAMPLES, 3, chunk_size=None)
    assert len(parts) == 3
    assert sorted(position for part in parts for position in part) == list(range(23))


def test_only_a_few_items_run_ahead():
    started = []
    results = ordered_map(started.append, range(1000), threads=2)
    next(results)
    results.close()
    assert len(started) <= 4


def test_one_corrupt_file_brings_the_list_of_all(tmp_path):
    paths = save_pictures(tmp_path, 6)
    for path in (paths[0], paths[5]):
        path.write_text("damaged")
    with pytest.raises(DataError, match=r"(?s)0\.png.*5\.png"):
        map_merge(positions, operator.add, open_samples(tmp_path, MODEL, RAW)[:2])


@pytest.mark.parametrize("chunk_size", [2000, None])
def test_ctrl_c_ends_a_long_chunk(chunk_size):
    seen = []

    def job(chunk):
        for sample in chunk:
            seen.append(sample)
            if len(seen) == 2:
                signal.raise_signal(signal.SIGINT)
            threading.Event().wait(0.01)

    with pytest.raises(KeyboardInterrupt):
        map_merge(job, operator.add, SAMPLES.subset([0] * 2000), 1, chunk_size=chunk_size)
    assert len(seen) < 2000


@pytest.mark.parametrize("method", ["kl", "auto"])
def test_another_executor_gives_the_same_table(method, monkeypatch):
    local = calibrate(MODEL, SAMPLES, method=method, threads=1)
    with PicklingExecutor(2) as executor:
        monkeypatch.setattr(collect, "workers", lambda *_: nullcontext((executor, 3)))
        remote = calibrate(MODEL, SAMPLES, method=method)
    assert format_table(MODEL, remote) == format_table(MODEL, local)
