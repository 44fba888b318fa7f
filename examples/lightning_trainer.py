"""A Lightning fit. Stop it with `trainmon stop` or SIGTERM, and run it again to resume."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from trainmon.integrations.lightning import TrainmonCallback


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
        )

    def training_step(self, batch):
        x, y = batch
        return torch.nn.functional.mse_loss(self.layers(x), y)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader(size):
    inputs = torch.randn(size, 16)
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=32)


torch.manual_seed(0)
monitor = TrainmonCallback(save_every="15m", eval_every="5m")
trainer = lightning.Trainer(max_epochs=100, callbacks=[monitor])
trainer.fit(Regressor(), loader(2048), loader(256), ckpt_path=monitor.latest(trainer))
sys.exit(monitor.recorder.exit_code)
