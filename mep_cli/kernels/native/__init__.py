"""The compiled kernels for CPUs and for CUDA. Each has a way in from XLA and one from plain C."""
