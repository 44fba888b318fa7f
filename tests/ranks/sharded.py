"""Trains under torchrun, every rank writing into each checkpoint: sharded.py FOLDER ddp|fsdp."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, DistributedSampler

import trainmon

DATA = torch.linspace(-1, 1, 96 * 4).view(96, 4)


def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loader_for(rank, size):
    """Each step sees the same eight items, on any number of ranks."""
    return DataLoader(DATA, 8 // size, sampler=DistributedSampler(DATA, size, rank))


def learn(model, optimizer, batch):
    loss = (model(batch) - batch[:, :2]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def main(folder, kind):
    dist.init_process_group("gloo")
    saving_group = dist.new_group()  # a background save must not share the model's
    model = build()
    if kind == "fsdp":
        fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, checkpoints = optimizer_for(model), trainmon.Checkpoints(folder / "checkpoints")

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "recorder": rec}

    def save(step):
        write = dcp.async_save if kind == "fsdp" else dcp.save
        return checkpoints.save(
            step, lambda to: write(state(), checkpoint_id=to, process_group=saving_group)
        )

    rec = trainmon.Recorder("sharded", total_epochs=3, save=save, save_every="5 steps")
    if latest := checkpoints.latest():
        loaded = state()
        dcp.load(loaded, checkpoint_id=latest)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    with rec:
        for _ in rec.epochs():
            for batch in rec.batches(loader_for(dist.get_rank(), dist.get_world_size())):
                rec.step(loss=learn(model, optimizer, batch), samples=len(batch))
                if not latest and rec.status().step >= 14:
                    (folder / "ready").touch()
                    time.sleep(0 if rec.due.stop else 1)  # until the test's signal comes
    (folder / f"status-{os.environ['RANK']}.json").write_text(json.dumps(rec.status().to_json()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
