"""The kernels: two implementations of `signature.Kernel` that give the same bits."""
