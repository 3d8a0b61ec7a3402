"""The MEP loss for PyTorch, in plain torch operations. It does not import JAX."""

from mep_cli.torch.losses import MEPLoss, loss

__all__ = ["MEPLoss", "loss"]
