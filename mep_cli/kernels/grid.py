"""The fixed-point grid on which L2 is solved; `Grid` in native/cpp/rounding.h is its twin.

A step is a quarter ulp of the row's largest relevant number. Sums of integers are exact in any
order, so the level does not depend on how a device, a chunk or padding arranges them.
"""

import numpy as np

from mep_cli.kernels import keys
from mep_cli.kernels.arrays import astype, bitcast, dtype_of, library_of, where
from mep_cli.kernels.signature import AnyArray


class Grid:
    def __init__(self, lowest: AnyArray, highest: AnyArray, margin: AnyArray) -> None:
        """All three are keys."""
        self._float = keys.float_dtype(lowest)
        self._mantissa = keys.mantissa_bits(lowest)
        self._bias = int(np.finfo(self._float).maxexp) - 1
        maximum = library_of(lowest).maximum
        # In floats: of int32 keys, XLA for an H100 lost the first `abs`, and L2 came out wrong.
        low, high, gap = (abs(keys.to_float(key)) for key in (lowest, highest, margin))
        top = bitcast(maximum(maximum(low, high), gap), dtype_of(lowest)) >> self._mantissa
        # The scale can exceed the range of one float, so it has two factors.
        shift = self._mantissa + 2 + self._bias - top
        self._first, self._second = shift >> 1, shift - (shift >> 1)

    def _power(self, exponent: AnyArray) -> AnyArray:
        return bitcast((exponent + self._bias) << self._mantissa, self._float)

    def snap(self, key: AnyArray) -> AnyArray:
        """Steps from zero, truncated. Values too far out to matter are clipped."""
        limit = 2.0 ** (self._mantissa + 5)
        steps = keys.to_float(key) * self._power(self._first) * self._power(self._second)
        return astype(steps.clip(-limit, limit), dtype_of(key))

    def key_up(self, steps: AnyArray) -> AnyArray:
        """The key of the least float that is no less than `steps`."""
        nearest = keys.to_key(astype(steps, self._float))
        up = where(astype(keys.to_float(nearest), dtype_of(steps)) < steps, nearest + 1, nearest)
        value = keys.to_float(up) * self._power(-self._first) * self._power(-self._second)
        return keys.to_key(value)
