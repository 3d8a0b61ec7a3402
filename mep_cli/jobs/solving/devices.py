"""Turns the names of a device and a kernel into what will run."""

import re
from dataclasses import dataclass
from typing import Any

import jax

from mep_cli.forks import has_jax_started
from mep_cli.kernels.choice import choose
from mep_cli.kernels.native import loader
from mep_cli.kernels.native.xla_call import why_not_on_gpus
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
    note: Note | None  # Why it runs in a slower way than it might, if nobody asked for that.


class _Platforms:
    """JAX starts every platform that it has, unless it is told which before it starts any."""

    def __init__(self) -> None:
        self._has_overruled = False
        self._setting: str | None = None  # The one that was overruled.

    def only_the_cpu(self) -> None:
        setting = jax.config.values["jax_platforms"]
        if setting != "cpu" and not has_jax_started():
            self._has_overruled, self._setting = True, setting
            jax.config.update("jax_platforms", "cpu")

    def as_they_were(self) -> None:
        """For a Dask worker, whose next job may want an accelerator."""
        if self._has_overruled:
            from jax.extend.backend import clear_backends

            self._has_overruled = False
            jax.config.update("jax_platforms", self._setting)
            clear_backends()


_platforms = _Platforms()


def _devices(asked: str, platform: str) -> list[Any]:
    if platform == "cpu":
        _platforms.only_the_cpu()
    else:
        _platforms.as_they_were()
    try:
        return jax.local_devices(backend=None if platform == "auto" else platform)
    except (RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split())[:400] or "no platform could start"
        other = "" if platform == "cpu" else ", or use --device cpu"
        raise MepError(
            f"--device {asked}: JAX finds no such device ({cause}). {_TO_INSTALL[platform]}{other}."
        ) from None


def place(device: str, kernel: KernelName, is_float64: bool = False) -> Placement:
    match = re.fullmatch(r"(auto|cpu|gpu|tpu)(?::(\d{1,9}))?", device)
    if not match:
        raise MepError(f"there is no device {device!r}. Use auto, cpu, gpu or tpu, as in gpu:1.")
    platform, index = match[1], int(match[2] or 0)
    if platform == "auto" and kernel == "native":
        platform = "cpu"
    devices = _devices(device, platform)
    if index >= len(devices):
        raise MepError(f"--device {device}: there are {len(devices)}. Count them from 0.")
    chosen = devices[index]
    note = None
    if chosen.platform == "tpu" and is_float64:  # Its bits cannot be taken apart there.
        if platform == "tpu":
            raise MepError(
                f"--device {device}: a TPU cannot project float64, which is also how text is read. "
                "Add --dtype float32, or use --device cpu."
            )
        chosen, index = _devices(device, "cpu")[0], 0
        note = Note("A TPU cannot project float64, so the CPU did. With --dtype float32 it can.")
    on_cpu = chosen.platform == "cpu"
    why_not_native = loader.why_missing() or (None if on_cpu else why_not_on_gpus())
    if kernel == "native" and not on_cpu and why_not_native:
        raise MepError(f"{why_not_native}. Otherwise use --kernel portable or --device cpu.")
    if kernel == "auto":
        kernel = "portable" if why_not_native else "native"
        if why_not_native and chosen.platform != "tpu":
            note = note or Note(f"The portable kernel ran, which is slower: {why_not_native}.")
    name = chosen.platform if on_cpu and not index else f"{chosen.platform}:{index}"
    return Placement(chosen, name, kernel, choose(kernel).vector_path if on_cpu else "", note)
