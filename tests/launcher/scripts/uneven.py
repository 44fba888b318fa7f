"""Two ranks under `Join`, without end. Takes a rank, and the steps that it has more at first."""

import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms import Join

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = 10 + int(sys.argv[2]) * (dist.get_rank() == int(sys.argv[1]))
while True:
    with Join([model]):
        for batch in torch.utils.data.DataLoader(torch.randn(batches, 2)):
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
            time.sleep(0.01)
    batches = 10
