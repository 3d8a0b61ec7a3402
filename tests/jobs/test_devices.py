"""Choosing a device, with stand-ins for the accelerators that a test machine lacks."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support.processes import environment


def test_an_error_carries_the_cause(sample, refused, monkeypatch):
    def broken(backend):
        raise RuntimeError("the driver is too old")

    monkeypatch.setattr(jax, "local_devices", broken)
    refused("project s.npy --top 1 --margin 1", "the driver is too old", "--device cpu")


def test_float64_does_not_go_to_a_tpu(sample, mep, refused, monkeypatch):
    devices, tpus = {"cpu": jax.devices("cpu"), "cuda": []}, [SimpleNamespace(platform="tpu")]
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices.get(backend, tpus))
    job = "project s.npy --labels y.npy --margin 0.3"
    refused(f"{job} --device tpu", "--dtype float32")
    summary = mep(f"{job} --json").json
    assert summary["device"] == "cpu" and "TPU" in summary["notes"][0]
    assert np.load("s.mep.npy").tolist() == sample.targets.tolist()


SCRIPT = """
from jax.extend.backend import register_backend_factory
from mep_cli.cli.main import run

def start():
    print("started")
    raise RuntimeError("out of order")

register_backend_factory("accelerator", start, priority=500, fail_quietly=False)
for device in ("cpu", "auto", "cpu"):
    print(run(f"project s.npy --top 1 --margin 1 -q --device {device}".split()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("platforms", ["", "accelerator"])
def test_the_cpu_neither_starts_an_accelerator_nor_is_stopped_by_one(platforms, sample):
    options = {"env": environment(JAX_PLATFORMS=platforms), "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", SCRIPT], **options)
    assert done.stdout.split() == ["0", "started", "2", "0"] and "out of order" in done.stderr


THREE_GPUS = """
from types import SimpleNamespace
import jax
from jax._src import xla_bridge
from mep_cli.engine.devices import place
from mep_cli.rules.errors import MepError

def local_devices(backend):
    options = xla_bridge._options_from_jax_configs("cuda")  # What JAX gives its plug-in.
    started = options.get("visible_devices", [0, 1, 2])
    if max(started) > 2:
        raise RuntimeError("no such ordinal")
    return [SimpleNamespace(platform="gpu", local_hardware_id=number) for number in started]

jax.local_devices = local_devices
for device in ("gpu:1", "gpu:2", "auto", "gpu:3", "gpu"):
    try:
        placed = place(device, "portable")
        print(placed.device_name, placed.device.local_hardware_id, len(local_devices("gpu")))
    except MepError as error:
        print("count from 0" in str(error))
"""


def test_only_the_chosen_gpu_starts(tmp_path):
    options = {"env": environment(JAX_PLATFORMS=""), "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", THREE_GPUS], cwd=tmp_path, **options)
    wanted = ["gpu:1 1 1", "gpu:2 2 1", "gpu:0 0 1", "True", "gpu:0 0 1"]
    assert done.stdout.splitlines() == wanted, done.stderr
