"""A tiny LightningModule that scripts what happens around it."""

import lightning.pytorch
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset

from tests.integrations.support import ScriptedJob
from trainmon.integrations.lightning import TrainmonCallback

__all__ = ["CSVLogger", "EarlyStopping", "Job", "ModelCheckpoint", "TrainmonCallback"]

BATCH = 2

torch.set_num_threads(1)  # on busy cores, threads that wait for each other take far longer


def rows(batches):
    return torch.arange(batches * BATCH * 4.0).reshape(-1, 4).sin()


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class SizedStream(Stream):
    def __init__(self, batches, *, declares):
        super().__init__(rows(batches))
        self.declares = declares

    def __len__(self):
        return self.declares * BATCH


class Scripted:
    def __init__(self, job):
        super().__init__()
        self.job, self.layer = job, torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        job = self.job
        assert self.training
        job.in_step(self.global_step + 1)
        loss = self.layer(batch).square().mean()
        job.losses.append(loss.item())
        job.draws.append(torch.rand(1).item())
        self.log("train/size", float(index))
        return loss

    def validation_step(self, batch, index):
        self.job.in_evaluation_batch()
        self.log("score", float(self.global_step), sync_dist=True)

    def on_validation_end(self):
        self.job.evaluations.append(self.global_step)

    def on_save_checkpoint(self, checkpoint):
        self.job.spend(5)
        self.job.saves.append(self.global_step)

    def configure_optimizers(self):
        self.job.planned = self.trainer.estimated_stepping_batches  # starts the loader's workers
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class Job(ScriptedJob):
    """With a clock, a batch takes 1 s, a validation 10 s a batch, and a save 5 s."""

    def __init__(
        self,
        folder,
        settings=None,
        *,
        data=None,
        workers=0,
        evaluation=0,
        callbacks=(),
        package=lightning.pytorch,
        **args,
    ):
        torch.manual_seed(0)
        super().__init__(TrainmonCallback, settings)
        self.folder, self.losses, self.draws = folder / "checkpoints", [], []
        self.model = type("Model", (Scripted, package.LightningModule), {})(self)
        self.loader = DataLoader(rows(10) if data is None else data, BATCH, num_workers=workers)
        self.validation = DataLoader(rows(evaluation), BATCH) if evaluation else None
        defaults = {
            "max_epochs": -1 if "max_steps" in args else 1,
            "limit_val_batches": 1.0 if evaluation else 0,
            "enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks),
            "num_sanity_val_steps": 0,
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "accelerator": "cpu",
        }
        self.trainer = package.Trainer(
            default_root_dir=folder,
            callbacks=[*callbacks, *filter(None, [self.callback])],
            **{**defaults, **args},
        )

    def train(self, **kwargs):
        self.trainer.fit(self.model, self.loader, self.validation, **self.resuming, **kwargs)
        return self.callback and self.recorder.status()

    def resume_from(self, step):
        self.resuming = {"ckpt_path": self.folder / f"last-step={step}.ckpt"}

    def block_save(self, step):
        self.at[step], self.at[step + 1] = self.folder.touch, self.folder.unlink
        self.folder.parent.mkdir(parents=True, exist_ok=True)

    def checkpoints(self):
        """The steps of those that trainmon wrote."""
        return sorted(int(path.stem.split("=")[1]) for path in self.folder.glob("last-step=*"))
