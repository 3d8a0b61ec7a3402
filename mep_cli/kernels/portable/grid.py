"""The fixed-point grid on which L2 is solved; `Grid` in native/cpp/rounding.h is its twin.

A step is a quarter ulp of the row's largest relevant number. Sums of integers are exact in any
order, so the level does not depend on how a device, a chunk or padding arranges them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.kernels import keys


class Grid:
    def __init__(self, lowest: jax.Array, highest: jax.Array, margin: jax.Array) -> None:
        """All three are keys."""
        self._float = keys.float_dtype(lowest)
        self._mantissa = keys.mantissa_bits(lowest)
        self._bias = int(np.finfo(self._float).maxexp) - 1
        top = jnp.maximum(jnp.maximum(jnp.abs(lowest), jnp.abs(highest)), margin) >> self._mantissa
        # The scale can exceed the range of one float, so it has two factors.
        shift = self._mantissa + 2 + self._bias - top
        self._first, self._second = shift >> 1, shift - (shift >> 1)

    def _power(self, exponent: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type((exponent + self._bias) << self._mantissa, self._float)

    def snap(self, key: jax.Array) -> jax.Array:
        """Steps from zero, truncated. Values too far out to matter are clipped."""
        limit = 2.0 ** (self._mantissa + 5)
        steps = keys.to_float(key) * self._power(self._first) * self._power(self._second)
        return jnp.clip(steps, -limit, limit).astype(key.dtype)

    def key_up(self, steps: jax.Array) -> jax.Array:
        """The key of the least float that is no less than `steps`."""
        nearest = keys.to_key(steps.astype(self._float))
        up = jnp.where(keys.to_float(nearest).astype(steps.dtype) < steps, nearest + 1, nearest)
        value = keys.to_float(up) * self._power(-self._first) * self._power(-self._second)
        return keys.to_key(value)
