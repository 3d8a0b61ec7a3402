"""The C++ kernel for CPUs, with one way in from XLA and one from plain C."""
