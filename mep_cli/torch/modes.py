"""What PyTorch is doing around a call, which decides whether values can be looked at."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_transformed() -> bool:
    """Whether torch.func is at work. PyTorch has no public way to ask."""
    return bool(torch._C._are_functorch_transforms_active())


def is_eager() -> bool:
    """Whether operations simply run, and nothing records or rewrites them."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or is_transformed()
        or is_in_torch_dispatch_mode()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether it has memory of its own, unlike a fake, a distributed or a batched tensor."""
    is_subclass = type(tensor) not in (Tensor, torch.nn.Parameter)
    return not is_subclass and not tensor.is_meta and torch._C._has_storage(tensor)


def is_at_hand(tensor: Tensor) -> bool:
    """Whether its values can be read without a wait for a device, and without baking them in."""
    return is_eager() and tensor.is_cpu and is_plain(tensor)
