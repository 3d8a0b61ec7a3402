"""The kernel for any device, in plain `jax.numpy`."""
