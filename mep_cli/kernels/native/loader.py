"""Finds and loads the compiled kernel. Imports no JAX."""

import ctypes
import itertools
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mep_cli.kernels import native
from mep_cli.rules.errors import MepError

_FILE = "libmep_native.so"
XLA_ENTRY = "mep_project_v2"
C_ENTRY = "mep_solve_v1"
GRADIENT_ENTRY = "mep_gradient_v1"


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


def _find() -> Path | None:
    for folder in native.__path__:
        if (path := Path(folder, _FILE)).exists():
            return path
    # In a checkout the source folder shadows the installed package, which has the kernel.
    from importlib.metadata import distributions

    for installed in distributions(name="mep-cli"):
        if (path := Path(str(installed.locate_file(f"mep_cli/kernels/native/{_FILE}")))).exists():
            return path
    return None


@cache
def _load() -> Library | str:
    """The library, or why there is none."""
    path = _find()
    if path is None:
        return "the native kernel was not built; install GCC or Clang and reinstall mep"
    try:
        handle = ctypes.CDLL(str(path))
        for entry in (XLA_ENTRY, C_ENTRY, GRADIENT_ENTRY):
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
