"""Finds and loads the compiled kernels. Imports no JAX."""

import ctypes
import itertools
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mep_cli.kernels import native
from mep_cli.rules.errors import MepError

XLA_ENTRY = "mep_project_v2"
CUDA_XLA_ENTRY = "mep_cuda_project_v1"
_ENTRIES = XLA_ENTRY, "mep_solve_v2", "mep_gradient_v1", "mep_ascend_v3", "mep_search_v1"


@dataclass(frozen=True)
class Library:
    handle: ctypes.CDLL
    vector_paths: tuple[str, ...]  # Fastest first.

    def vector_path(self) -> str:
        """The fastest path, or the one that MEP_VECTOR_PATH asks for."""
        path = os.environ.get("MEP_VECTOR_PATH") or self.vector_paths[0]
        if path not in self.vector_paths:
            raise MepError(
                f"MEP_VECTOR_PATH is {path!r}, which this processor lacks. "
                f"Unset it, or use one of {', '.join(self.vector_paths)}."
            )
        return path


def _find(file: str) -> Path | None:
    for folder in native.__path__:
        if (path := Path(folder, file)).exists():
            return path
    # In a checkout the source folder shadows the installed package, which has the kernel.
    from importlib.metadata import distributions

    for installed in distributions(name="mep-cli"):
        if (path := Path(str(installed.locate_file(f"mep_cli/kernels/native/{file}")))).exists():
            return path
    return None


@cache
def _load() -> Library | str:
    """The library, or why there is none."""
    path = _find("libmep_native.so")
    if path is None:
        return "the native kernel was not built; install GCC or Clang and reinstall mep"
    try:
        handle = ctypes.CDLL(str(path))
        for entry in _ENTRIES:
            getattr(handle, entry)
    except (OSError, AttributeError) as error:
        return f"the native kernel did not load ({error}); reinstall mep"
    handle.mep_vector_path.restype = ctypes.c_char_p
    names = itertools.takewhile(bool, map(handle.mep_vector_path, itertools.count()))
    return Library(handle, tuple(name.decode() for name in names))


def why_missing() -> str | None:
    library = _load()
    return library if isinstance(library, str) else None


def require() -> Library:
    library = _load()
    if isinstance(library, str):
        raise MepError(f"{library}, or use the portable kernel")
    return library


def open_cuda(path: Path) -> ctypes.CDLL:
    handle = ctypes.CDLL(str(path))
    for entry in (handle.mep_cuda_check_v1, handle.mep_cuda_solve_v1, handle.mep_cuda_gradient_v1):
        entry.restype = ctypes.c_char_p
    return handle


@cache
def _load_cuda() -> ctypes.CDLL | str:
    """Loading it does not start CUDA."""
    path = _find("libmep_cuda.so")
    if path is None:
        return (
            "the CUDA kernel was not built; put nvcc 12 or later on the PATH and reinstall mep, "
            "with pip install -v to see any error"
        )
    try:
        return open_cuda(path)
    except (OSError, AttributeError) as error:
        return f"the CUDA kernel did not load ({error}); reinstall mep"


def has_cuda() -> bool:
    return not isinstance(_load_cuda(), str)


@cache
def why_no_cuda(device: int) -> str | None:
    """`device` is a GPU's number, as CUDA counts them."""
    handle = _load_cuda()
    if isinstance(handle, str):
        return handle
    if error := handle.mep_cuda_check_v1(device):
        return (
            f"the CUDA kernel cannot run on this GPU ({error.decode()}); reinstall mep on this "
            "machine, with an nvcc that is no newer than its driver"
        )
    return None


def require_cuda(device: int) -> ctypes.CDLL:
    handle = _load_cuda()
    if why_no_cuda(device) or isinstance(handle, str):
        raise MepError(f"{why_no_cuda(device)}, or use the portable kernel")
    return handle
