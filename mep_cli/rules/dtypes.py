"""The dtypes in which scores are stored and solved.

bfloat16 comes from ml_dtypes, which is loaded only where that is used: its import can take many
times as long as the rest of a small command.
"""

from typing import Any

import numpy as np

from mep_cli.rules.errors import MepError

FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")


def dtype_named(name: str) -> np.dtype:
    if not name.startswith(("bfloat16", "float8")):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype) -> bool:
    return dtype in (FLOAT32, FLOAT64, FLOAT16) or is_bfloat16(dtype)


def finfo(dtype: np.dtype) -> Any:
    """As `np.finfo`, for bfloat16 too."""
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def target_dtype(dtype: np.dtype, name: str = "scores") -> np.dtype:
    """The dtype of the targets for scores of `dtype`."""
    if is_float(dtype):
        return dtype
    if dtype.kind in "iu":
        return FLOAT32 if dtype.itemsize <= 2 else FLOAT64
    hint = " Booleans make a mask: are the arguments swapped?" if dtype.kind == "b" else ""
    raise MepError(
        f"{name}: {dtype} cannot hold scores; use {', '.join(FLOAT_NAMES)} or integers.{hint}"
    )


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The precision in which targets of `dtype` are solved."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def negated(values: np.ndarray) -> np.ndarray:
    """Floats with the other sign. All other bits are kept, in a NaN too."""
    bits = values.view(f"u{values.itemsize}")
    return (bits ^ bits.dtype.type(1 << 8 * values.itemsize - 1)).view(values.dtype)


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round to `dtype`. What overflows becomes infinite, and its row is judged after that."""
    with np.errstate(all="ignore"):
        return values.astype(dtype, copy=False)


def aligned_empty(count: int, dtype: np.dtype) -> np.ndarray:
    """A flat array on a 64-byte boundary, which JAX can use in place."""
    size = count * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype)
