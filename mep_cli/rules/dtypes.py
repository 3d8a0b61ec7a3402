"""The dtypes in which scores are stored and solved."""

import ml_dtypes
import numpy as np

from mep_cli.rules.errors import MepError

FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
FLOATS = {dtype.name: dtype for dtype in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)}


def is_float(dtype: np.dtype) -> bool:
    return dtype in FLOATS.values()


def target_dtype(dtype: np.dtype, name: str = "scores") -> np.dtype:
    """The dtype of the targets for scores of `dtype`."""
    if is_float(dtype):
        return dtype
    if dtype.kind in "iu":
        return FLOAT32 if dtype.itemsize <= 2 else FLOAT64
    hint = " Booleans make a mask: are the arguments swapped?" if dtype.kind == "b" else ""
    raise MepError(
        f"{name}: {dtype} cannot hold scores; use {', '.join(FLOATS)} or integers.{hint}"
    )


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The precision in which targets of `dtype` are solved."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round to `dtype`. What overflows becomes infinite, and its row is judged after that."""
    with np.errstate(all="ignore"):
        return values.astype(dtype, copy=False)
