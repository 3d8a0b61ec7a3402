"""The functions of JAX and of PyTorch behind one face, with NumPy arrays in and out."""

from functools import partial

import ml_dtypes
import numpy as np

from support.cases import where_it_runs


class Jax:
    def __init__(self):
        import jax

        import mep_cli

        self._module, static = mep_cli, ("norm", "kernel")

        def both(scores, mask, **options):
            return mep_cli.project(scores, mask, **options), mep_cli.levels(scores, mask, **options)

        def total(scores, margin, **options):
            return mep_cli.loss(scores, margin=margin, **options).sum()

        self._both = jax.jit(both, static_argnames=static)
        self._gradients = jax.jit(jax.value_and_grad(total, (0, 1)), static_argnames=static)
        self._numpy = partial(jax.tree.map, np.asarray)

    def call(self, name, *arrays, **options):
        with where_it_runs(options.get("kernel")):
            return self._numpy(getattr(self._module, name)(*arrays, **options))

    def targets_and_levels(self, scores, mask, **options):
        """From one program, whatever the margin, since compiling takes a second or two."""
        return self._numpy(self._both(scores, mask, **options))

    def loss_and_gradients(self, scores, margin, **options):
        """The sum of the losses, and its gradients in the scores and in the margin."""
        value, gradients = self._numpy(self._gradients(scores, margin, **options))
        return value, *gradients


def to_tensor(array, device="cpu"):
    import torch

    array = np.array(array)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_numpy(result):
    import torch

    if isinstance(result, tuple):
        return tuple(map(to_numpy, result))
    result = result.detach().cpu()
    if result.dtype == torch.bfloat16:
        return result.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return result.numpy()


class Torch:
    def __init__(self, device):
        import mep_cli.torch

        self._module, self._device = mep_cli.torch, device

    def call(self, name, scores, *arrays, **options):
        options |= {"reduction": "none"} if name.endswith("loss") else {}
        if name == "linear_loss":
            arrays = [to_tensor(array, self._device) for array in arrays]
            options |= {k: to_tensor(v, self._device) for k, v in options.items() if k == "bias"}
        return to_numpy(
            getattr(self._module, name)(to_tensor(scores, self._device), *arrays, **options)
        )

    def targets_and_levels(self, scores, mask, **options):
        return tuple(self.call(name, scores, mask, **options) for name in ("project", "levels"))

    def loss_and_gradients(self, scores, margin, **options):
        x, m = (to_tensor(array, self._device).requires_grad_() for array in (scores, margin))
        value = self._module.loss(x, margin=m, reduction="sum", **options)
        value.backward()
        return to_numpy((value, x.grad, m.grad))
