"""What PyTorch is doing around a call, which decides whether values can be looked at."""

import torch
from torch import Tensor


def is_transformed() -> bool:
    """Whether torch.func is at work. PyTorch has no public way to ask."""
    return bool(torch._C._are_functorch_transforms_active())


def is_at_hand(tensor: Tensor) -> bool:
    """Whether its values can be read without a wait for a device, and without baking them in."""
    is_plain = tensor.is_cpu and type(tensor) in (Tensor, torch.nn.Parameter)
    return is_plain and not (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed()
    )
