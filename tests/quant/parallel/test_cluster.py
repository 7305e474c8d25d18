import socket
import sys

import psutil
import pytest
from distributed import Client, LocalCluster

from ncnnq.cli.dropin import ncnn2table
from ncnnq.cli.main import app
from ncnnq.quant import calibrate, compare
from ncnnq.quant.parallel import cluster
from ncnnq.quant.parallel import mapping as parallel
from ncnnq.quant.plan.table import format_table
from ncnnq.runtime import NcnnqError, write_ncnn
from ncnnq.runtime.layer import LAYER_TYPES
from support.comparing import to_int8
from support.pipeline import RAW, arrays, invoke, save_pictures, small_model

MODEL = small_model()


@pytest.fixture(scope="module")
def client():
    """Two worker processes, on the loopback interface only and without a dashboard."""
    local = {"host": "127.0.0.1", "dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as machines,
        Client(machines, set_as_default=False) as client,
    ):
        yield client


def test_the_cluster_listens_on_loopback_only(client):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [x for process in family for x in process.net_connections() if x.status == "LISTEN"]
    assert {x.laddr.ip for x in sockets} == {"127.0.0.1"}


def test_the_command_writes_the_same_table(client, tmp_path, monkeypatch):
    # The workers were started in another folder.
    monkeypatch.chdir(tmp_path)
    save_pictures(tmp_path / "photos", 7)
    write_ncnn(MODEL, "m.param")
    start = (ncnn2table.app, "m.param", "m.bin", "photos")
    assert invoke(*start, "here.table", "norm=1", "method=kl").exit_code == 0
    scheduler = ("--scheduler", client.scheduler.address)
    result = invoke(*start, "there.table", "norm=1", "method=kl", *scheduler)
    assert result.exit_code == 0, result.output
    assert (tmp_path / "there.table").read_bytes() == (tmp_path / "here.table").read_bytes()


def test_a_comparison_is_the_same(client, tmp_path):
    files = save_pictures(tmp_path, 9)
    arguments = (MODEL, to_int8(MODEL, files, RAW), files, RAW)
    here, there = (compare(*arguments, labels=[1] * 9, scheduler=x) for x in (None, client))
    assert (there.metrics, there.outputs, there.worst) == (here.metrics, here.outputs, here.worst)

    files[5].write_bytes(b"broken")
    with pytest.raises(NcnnqError, match=r"5\.png: not an image"):
        compare(*arguments, scheduler=client)


def test_plugins_reach_the_workers(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(LAYER_TYPES, "Double", None)
    (tmp_path / "double.py").write_text(
        "from ncnnq.runtime import Layer, register\n"
        "@register\n"
        "class Double(Layer):\n"
        "    def forward(self, x): return 2 * x\n"
    )
    (tmp_path / "m.param").write_text("7767517\n2 2\nInput x 0 1 x 0=4 1=4 2=3\nDouble d 1 1 x y\n")
    (tmp_path / "m.bin").touch()
    save_pictures(tmp_path / "photos", 2)
    options = ("--data", "photos", "--plugin", "double.py", "--scheduler", client.scheduler.address)
    result = invoke(app, "compare", "m.param", "m.param", "--norm", 1, *options)
    assert "150.00 dB" in result.stdout, result.output


def test_the_table_is_the_same_when_a_worker_is_killed_midway(client, monkeypatch):
    monkeypatch.setattr(parallel, "_MOST_SAMPLES_SENT", 4)
    data, killed = arrays(60), []

    def kill_one(stage, done, total):
        if total / 3 < done < total and not killed:
            killed.append(client.cluster.workers[0].process.process._process)
            killed[0].kill()

    there = calibrate(MODEL, data, method="kl", scheduler=client, progress=kill_one)
    killed[0].join(10)
    assert killed[0].exitcode
    assert format_table(MODEL, there) == format_table(MODEL, calibrate(MODEL, data, method="kl"))


def test_a_wrong_address_gets_a_message(monkeypatch):
    monkeypatch.setattr(cluster, "_WAIT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for address in ("nonsense://x", f"127.0.0.1:{silent.getsockname()[1]}"):
            with pytest.raises(NcnnqError, match="cannot use the Dask scheduler"):
                compare(MODEL, MODEL, arrays(1), scheduler=address)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(NcnnqError, match=r"ncnnq\[dask\]"):
        compare(MODEL, MODEL, arrays(1), scheduler="unused")
