"""Turns the names of a device and a kernel into what will run."""

import re
from dataclasses import dataclass
from typing import Any

import jax

from mep_cli.kernels.choice import choose
from mep_cli.kernels.native import loader
from mep_cli.kernels.signature import KernelName
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note

_TO_INSTALL = {
    "gpu": "In mep's folder, run pip install '.[cuda]' for NVIDIA's driver 580 or later, or "
    "'.[cuda12]' for 525 or later",
    "tpu": "Install JAX's TPU plug-in (pip install 'jax[tpu]') on a TPU host",
    "cpu": "Check JAX_PLATFORMS",
    "auto": "Check JAX_PLATFORMS",
}


@dataclass(frozen=True)
class Placement:
    device: Any
    device_name: str
    kernel: KernelName
    vector_path: str
    note: Note | None  # Why the portable kernel runs on a CPU, if nobody asked for it.


def place(device: str, kernel: KernelName) -> Placement:
    match = re.fullmatch(r"(auto|cpu|gpu|tpu)(?::(\d{1,9}))?", device)
    if not match:
        raise MepError(f"there is no device {device!r}. Use auto, cpu, gpu or tpu, as in gpu:1.")
    platform, index = match[1], int(match[2] or 0)
    if platform == "auto" and kernel == "native":
        platform = "cpu"
    try:
        devices = jax.local_devices(backend=None if platform == "auto" else platform)
    except (RuntimeError, AssertionError):
        other = ", or use --device cpu" if platform in ("gpu", "tpu") else ""
        raise MepError(
            f"--device {device}: JAX finds no such device. {_TO_INSTALL[platform]}{other}."
        ) from None
    if index >= len(devices):
        raise MepError(f"--device {device}: there are {len(devices)}. Count them from 0.")
    chosen = devices[index]
    on_cpu = chosen.platform == "cpu"
    if kernel == "native" and not on_cpu:
        raise MepError(
            "the native kernel runs on CPUs only. Use --kernel portable or --device cpu."
        )
    note = None
    if kernel == "auto":
        why_missing = loader.why_missing()
        kernel = "native" if on_cpu and not why_missing else "portable"
        if on_cpu and why_missing:
            note = Note(f"The portable kernel ran, which is slower: {why_missing}.")
    name = chosen.platform if on_cpu and not index else f"{chosen.platform}:{index}"
    return Placement(chosen, name, kernel, choose(kernel).vector_path, note)
