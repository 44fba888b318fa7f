"""Warms up, and then uses trainmon by itself."""

import torch

import trainmon

weight = torch.nn.Parameter(torch.ones(()))
optimizer = torch.optim.SGD([weight], lr=0.1)


def train():
    weight.square().backward()
    optimizer.step()


train()
with trainmon.Recorder(total_steps=5) as rec:
    for _ in rec.steps():
        train()
        rec.step(own=1.0)
train()
