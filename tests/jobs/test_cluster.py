"""Shards on Dask. Every cluster here is bound to 127.0.0.1."""

import errno
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.files import save_table
from support.folders import make_shards, outputs
from support.processes import environment, open_when_read, start, wait_until

JOB = "project in --labels :y --margin 0.3"

pytestmark = pytest.mark.slow


@pytest.fixture
def dask(mep, tmp_path):
    """Starts a scheduler or a worker in another folder. All are killed after the test."""
    os.mkdir("elsewhere")
    processes = []

    def call(*arguments):
        local = "--host 127.0.0.1 --protocol tcp --no-dashboard --dashboard-address 127.0.0.1:0"
        command = [sys.executable, "-m", "dask", *arguments, *local.split()]
        command += ["--scheduler-file", tmp_path / "scheduler.json"]
        variables = environment()
        variables.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
        processes.append(
            subprocess.Popen(command, cwd="elsewhere", env=variables, stderr=subprocess.DEVNULL)
        )
        return processes[-1]

    yield call
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def cluster(dask, tmp_path):
    """The scheduler's process, and a client, once two workers have joined."""
    from distributed import Client

    scheduler = dask("scheduler", "--port", "0")
    for _ in range(2):
        dask("worker", "--nthreads", "1", "--no-nanny", "--local-directory", tmp_path / "elsewhere")
    client = Client(scheduler_file=tmp_path / "scheduler.json", timeout=120)
    client.wait_for_workers(2, timeout=120)
    yield scheduler, client
    with suppress(Exception):
        client.close(timeout=2)


def test_an_unreachable_scheduler(refused):
    make_shards(["0.parquet"])
    with socket.socket() as ours:  # Bound but not listening, so the port is ours and refuses.
        ours.bind(("127.0.0.1", 0))
        refused(
            f"{JOB} -o out --scheduler tcp://127.0.0.1:{ours.getsockname()[1]}", "no Dask scheduler"
        )


def test_a_cluster_that_loses_a_worker_gives_the_same_bits(mep, cluster):
    _, client = cluster
    make_shards([f"{i}.parquet" for i in range(40)], rows=100, n=1000)
    mep(f"{JOB} -o local")
    Path("in/bad.parquet").write_bytes(b"PAR1\x15broken")
    os.rename("in/20.parquet", "aside")
    os.mkfifo("in/20.parquet")  # Whoever takes this shard holds it until it is killed.
    fifo = os.stat("in/20.parquet")

    def has_a_fifo_open():
        """Runs on a worker. Its process id, if it is reading that shard."""
        for descriptor in range(1024):
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), fifo):
                    return os.getpid()
        return None

    run = start(f"{JOB} -o out --scheduler {client.scheduler.address}")
    with open_when_read("in/20.parquet"):
        wait_until(lambda: any(client.run(has_a_fifo_open).values()))
        (holder,) = filter(None, client.run(has_a_fifo_open).values())
        os.replace("aside", "in/20.parquet")
        assert not Path("out/20.parquet").exists()
        os.kill(holder, signal.SIGKILL)
        errors = run.communicate(timeout=300)[1].decode()
    assert run.returncode == 2 and "bad.parquet" in errors and "41 shards, 1 failed" in errors
    assert outputs("out") == outputs("local")


def test_workers_are_checked_set_up_and_tried_again(mep, refused, cluster):
    _, client = cluster
    make_shards(["0.parquet"])
    job = f"{JOB} -o out --scheduler {client.scheduler.address}"

    def fail_once():
        real = os.fsync

        def fsync(descriptor):
            os.fsync = real
            raise OSError(errno.EIO, "Input/output error")

        os.fsync = fsync

    client.run(fail_once)
    assert mep(f"{job} --json").json["rows"] == 12
    assert "false" in client.run(os.getenv, "XLA_PYTHON_CLIENT_PREALLOCATE").values()

    def pass_for_another_version():
        from mep_cli.shards import cluster

        cluster.__version__ = "0.0.1"
        cluster.this_build.cache_clear()

    client.run(pass_for_another_version)
    refused(job, "has mep 0.0.1", "Install the same mep")


def test_a_key_in_two_shards(mep, refused, cluster):
    os.mkdir("in")
    for shard, key in enumerate("abcdea"):
        save_table(f"in/{shard}.parquet", q=[key, key], x=[1.5, 2.5], y=[1, 0])
    address = cluster[1].scheduler.address
    job = f"project in:x --by :q --mask :y --margin 1 -o out --scheduler {address}"
    refused(job, "the key 'a'", "in/0.parquet", "in/5.parquet")
    os.remove("in/5.parquet")
    assert mep(f"{job} --json").json["rows"] == 5


def test_a_scheduler_that_is_lost(cluster):
    scheduler, client = cluster
    make_shards(["0.parquet"])
    os.mkfifo("in/1.parquet")
    run = start(f"{JOB} -o out --scheduler {client.scheduler.address}")
    with open_when_read("in/1.parquet"):
        scheduler.kill()
        error = run.communicate(timeout=300)[1].decode()
    assert error.count("\n") == 1, error
    assert run.returncode == 2 and "scheduler was lost" in error and "--resume" in error


def test_predict_gives_the_answers_of_a_local_run(mep, cluster):
    _, client = cluster
    make_shards([f"{i}.parquet" for i in range(4)], n=5)
    np.save("w", np.eye(5, dtype=np.float32))
    mep("predict in --dot w.npy -o local")
    mep(f"predict in --dot w.npy -o out --scheduler {client.scheduler.address}")
    assert outputs("out") == outputs("local") != {}
