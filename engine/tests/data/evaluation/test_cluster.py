import json
import subprocess
import sys

import numpy as np
import pytest

import graphmill_engine as gm
from data_models import as_ctf, classifier, labelled
from graphmill_engine.graph.reductions import REDUCTIONS

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster(tmp_path):
    """A scheduler's address, and the processes of its two workers."""
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(0, processes=True, scheduler_kwargs={"dashboard": False}, **local) as scheduler:
        address = scheduler.scheduler_address
        flags = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard", "--no-nanny", "--nthreads=1"]
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, *flags, "--local-directory", tmp_path]
        workers = [subprocess.Popen(command) for _ in range(2)]
        try:
            with distributed.Client(address, set_as_default=False) as client:
                client.wait_for_workers(2, timeout=120)
            yield address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_local_result(cluster, tmp_path):
    address, workers = cluster
    features, classes = labelled(3000)
    (tmp_path / "d").write_text(as_ctf(features / 7, classes, np.arange(3000) // 3))
    model = json.dumps(classifier(("batch", "sequence"))).encode()
    reductions = [gm.Reduction(f"{op} {axis}", "z", op, axis) for op in REDUCTIONS for axis in ("all", "batch")]

    def kill_midway(_, sequences):
        if sequences > 300 and workers[0].poll() is None:
            workers[0].kill()
            workers[0].wait()

    local_lines, lines = [], []
    local = gm.data.evaluate(model, "d", root=tmp_path, reductions=reductions, write=local_lines.append)
    remote = gm.data.evaluate(
        model,
        "d",
        root=tmp_path,
        reductions=reductions,
        write=lines.append,
        batch_size=12,
        dask=address,
        progress=kill_midway,
    )
    assert workers[0].poll() is not None and len(lines) > 10
    assert b"".join(lines) == b"".join(local_lines)
    np.testing.assert_equal(vars(remote), vars(local))


@pytest.mark.slow
def test_a_scheduler_that_dies_is_told_as_an_error_of_ours(tmp_path):
    features, classes = labelled(3000)
    (tmp_path / "d").write_text(as_ctf(features, classes, np.arange(3000)))
    model, file = json.dumps(classifier(("batch", "sequence"))).encode(), tmp_path / "scheduler.json"
    local = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard", "--scheduler-file", file]
    worker = ["distributed.cli.dask_worker", "--no-nanny", "--nthreads=1", "--local-directory", tmp_path]
    commands = [["distributed.cli.dask_scheduler", "--port=0"], worker]
    processes = [subprocess.Popen([sys.executable, "-m", *command, *local]) for command in commands]

    def kill_scheduler(*_):
        processes[0].kill()
        processes[0].wait()

    try:
        with distributed.Client(scheduler_file=file, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(1, timeout=120)
            address = client.scheduler.address
        with pytest.raises(gm.DeviceError, match=r"The Dask cluster at tcp://127\.0\.0\.1:\d+ failed"):
            gm.data.evaluate(model, "d", root=tmp_path, batch_size=4, dask=address, progress=kill_scheduler)
    finally:
        for process in processes:
            process.kill()
            process.wait()
