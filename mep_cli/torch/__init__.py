"""The projection and its loss for PyTorch. It does not import JAX."""

from mep_cli.torch.linear import linear_loss
from mep_cli.torch.losses import MEPLoss, loss
from mep_cli.torch.projection import gap, levels, project

__all__ = ["MEPLoss", "gap", "levels", "linear_loss", "loss", "project"]
