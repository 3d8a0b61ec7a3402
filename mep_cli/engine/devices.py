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
# JAX's own settings. Unlike CUDA_VISIBLE_DEVICES, they leave the GPUs' numbers as they are.
_VISIBLE_GPUS = {"jax_cuda_visible_devices", "jax_rocm_visible_devices"}


@dataclass(frozen=True)
class Placement:
    device: Any
    device_name: str
    kernel: KernelName
    vector_path: str
    note: Note | None  # Why it runs in a slower way than it might, if nobody asked for that.


class _Limits:
    """JAX starts every platform and every GPU that it finds, unless it is told otherwise first."""

    def __init__(self) -> None:
        self._ours: dict[str, str] = {}
        self._overruled: dict[str, str | None] = {}

    @property
    def hides_gpus(self) -> bool:
        return self._ours.keys() >= _VISIBLE_GPUS

    def start_only(self, platform: str, index: int) -> None:
        if self._overruled.get("jax_platforms", jax.config.values["jax_platforms"]) == "cpu":
            return
        wanted = {"jax_platforms": "cpu"}
        if platform != "cpu":
            wanted = dict.fromkeys(_VISIBLE_GPUS, str(index))
            if self._ours and self._ours != wanted:
                self._lift()
        if not has_jax_started():
            for name, value in wanted.items():
                self._overruled.setdefault(name, jax.config.values[name])
                jax.config.update(name, value)
            self._ours |= wanted

    def _lift(self) -> None:
        """For a Dask worker, whose next job may want another device."""
        from jax.extend.backend import clear_backends

        for name, value in self._overruled.items():
            jax.config.update(name, value)
        self._ours, self._overruled = {}, {}
        clear_backends()


_limits = _Limits()


def _device(asked: str, platform: str, index: int) -> Any:
    _limits.start_only(platform, index)
    try:
        devices = jax.local_devices(backend=None if platform == "auto" else platform)
    except (RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split())[:400] or "no platform could start"
        counting = "Devices count from 0. " if index else ""
        other = "" if platform == "cpu" else ", or use --device cpu"
        raise MepError(
            f"--device {asked}: JAX finds no such device ({cause}). "
            f"{counting}{_TO_INSTALL[platform]}{other}."
        ) from None
    if _limits.hides_gpus and devices[0].platform == "gpu":
        return devices[0]
    if index >= len(devices):
        raise MepError(f"--device {asked}: there are {len(devices)}. Count them from 0.")
    return devices[index]


def place(device: str, kernel: KernelName, is_float64: bool = False) -> Placement:
    match = re.fullmatch(r"(auto|cpu|gpu|tpu)(?::(\d{1,9}))?", device)
    if not match:
        raise MepError(f"there is no device {device!r}. Use auto, cpu, gpu or tpu, as in gpu:1.")
    platform, index = match[1], int(match[2] or 0)
    if platform == "auto" and kernel == "native":
        platform = "cpu"
    chosen = _device(device, platform, index)
    note = None
    if chosen.platform == "tpu" and is_float64:  # Its bits cannot be taken apart there.
        if platform == "tpu":
            raise MepError(
                f"--device {device}: a TPU cannot project float64, which is also how text is read. "
                "Add --dtype float32, or use --device cpu."
            )
        chosen, index = _device(device, "cpu", 0), 0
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
