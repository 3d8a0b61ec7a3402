"""Settings for a process of ours, which must be made before JAX starts."""

import os


def share_the_gpu() -> None:
    """JAX would otherwise take most of one, and a second mep beside this would not fit."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
