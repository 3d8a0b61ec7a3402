"""The few operations that NumPy, JAX and PyTorch spell differently. Dtypes are NumPy's here.

With these, a rule is written once for all three. None of the libraries is imported for it.
"""

import sys
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mep_cli.kernels.signature import AnyArray
from mep_cli.rules.dtypes import dtype_named


def _torch_of(array: AnyArray) -> Any:
    """`torch`, if the array is a tensor."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(array, torch.Tensor) else None


def library_of(array: AnyArray) -> ModuleType:
    """`numpy`, `jax.numpy` or `torch`."""
    return _torch_of(array) or array.__array_namespace__()


@cache
def _numpy_dtype(dtype: object) -> np.dtype:
    return dtype_named(str(dtype).removeprefix("torch."))


def dtype_of(array: AnyArray) -> np.dtype:
    return _numpy_dtype(array.dtype) if _torch_of(array) else array.dtype


def astype(array: AnyArray, dtype: DTypeLike) -> AnyArray:
    torch = _torch_of(array)
    return array.to(getattr(torch, np.dtype(dtype).name)) if torch else array.astype(dtype)


def bitcast(array: AnyArray, dtype: DTypeLike) -> AnyArray:
    torch = _torch_of(array)
    return array.view(getattr(torch, np.dtype(dtype).name) if torch else dtype)


def where(condition: AnyArray, if_true: AnyArray, if_false: AnyArray) -> AnyArray:
    return library_of(condition).where(condition, if_true, if_false)


def row_sums(values: AnyArray) -> AnyArray:
    return values.sum(axis=-1, keepdims=True)
