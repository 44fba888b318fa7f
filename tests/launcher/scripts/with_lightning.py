"""Takes a folder, a number of steps and perhaps one of processes."""

import sys
import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, rows):
        time.sleep(0.01)
        return self.layer(torch.dropout(rows, 0.5, True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


torch.manual_seed(0)
model, loader = Model(), torch.utils.data.DataLoader(torch.randn(32, 4), 8, shuffle=True)
trainer = lightning.Trainer(
    default_root_dir=sys.argv[1],
    max_steps=int(sys.argv[2]),
    devices=int(sys.argv[3]) if sys.argv[3:] else 1,
    accelerator="cpu",
    enable_checkpointing=False,
    enable_progress_bar=False,
    logger=False,
)
trainer.fit(model, loader)
print("weights:", model.layer.weight.tolist())
