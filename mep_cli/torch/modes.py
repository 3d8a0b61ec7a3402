"""What PyTorch is doing around a call, which decides whether values can be looked at."""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_transformed() -> bool:
    """Whether torch.func is at work. PyTorch has no public way to ask."""
    return bool(torch._C._are_functorch_transforms_active())


def is_kept_for_later() -> bool:
    """Whether a graph is being made that may be run on inputs that need gradients."""
    is_exporting = getattr(torch.compiler, "is_exporting", None)  # From PyTorch 2.7 on.
    return torch.jit.is_tracing() or (is_exporting is not None and is_exporting())


def is_compiled_plainly() -> bool:
    """Whether torch.compile is at work, and only backward passes will differentiate its graph."""
    return torch.compiler.is_compiling() and not (
        is_kept_for_later() or is_transformed() or forward_ad._current_level >= 0
    )


def _is_rewritten() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed()


def _is_in_a_tracing_mode() -> bool:
    """As with `make_fx` and fake tensors, unlike a mode that only counts or caches."""
    if not is_in_torch_dispatch_mode():
        return False
    from torch._guards import active_fake_mode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None or active_fake_mode() is not None


def is_eager() -> bool:
    """Whether operations simply run, and nothing watches or rewrites them."""
    return not (_is_rewritten() or is_in_torch_dispatch_mode())


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values, unlike a fake, a distributed or a batched tensor's."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and torch._C._has_storage(tensor)
        and not (tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())
    )


def is_at_hand(tensor: Tensor) -> bool:
    """Whether its values can be read without a wait for a device, and without baking them in."""
    return (
        not _is_rewritten() and tensor.is_cpu and is_plain(tensor) and not _is_in_a_tracing_mode()
    )


def has_tangent(*tensors: Tensor) -> bool:
    """Whether one may have a forward derivative, which an operator would drop."""
    if is_transformed():
        return True
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
