"""One of two DDP processes on this machine. Their mean gradient must be that of all the rows."""

import os
import sys

import torch
import torch.distributed as distributed

from mep_cli.torch import MEPLoss

rank = int(sys.argv[1])
store = f"file://{os.path.abspath('meeting')}"
distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
torch.manual_seed(0)
inputs, labels, layer = torch.randn(16, 4), torch.randint(5, (16,)), torch.nn.Linear(4, 5)
labels[8:] = layer(inputs[8:]).argmax(dim=1)  # So that one process has a gradient of exactly 0.
criterion = MEPLoss(0.0)
wanted = torch.autograd.grad(criterion(layer(inputs), labels), layer.weight)[0]

model = torch.nn.parallel.DistributedDataParallel(layer)
for _ in range(2):
    model.zero_grad()
    criterion(model(inputs.chunk(2)[rank]), labels.chunk(2)[rank]).backward()
    torch.testing.assert_close(layer.weight.grad, wanted)
assert wanted.any()
distributed.destroy_process_group()
