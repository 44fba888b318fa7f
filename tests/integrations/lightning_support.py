"""A tiny LightningModule that scripts what happens around it."""

import lightning.pytorch
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from tests.integrations import streams
from tests.integrations.streams import BATCH, Stream
from tests.integrations.support import ScriptedJob
from trainmon.integrations.lightning import TrainmonCallback

__all__ = ["CSVLogger", "EarlyStopping", "Job", "ModelCheckpoint", "Stream", "TrainmonCallback"]

SCORE = "score"
FROM_THE_LATEST = {"ckpt_path": "last"}

torch.set_num_threads(1)  # on busy cores, threads that wait for each other take far longer


def rows(batches):
    return torch.arange(batches * BATCH * 4.0).reshape(-1, 4).sin()


class SizedStream(streams.SizedStream):
    rows = staticmethod(rows)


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
        self.hooks = self.model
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

    @property
    def global_step(self):
        return self.trainer.global_step

    def checkpoint(self, step):
        return self.folder / f"last-step={step}.ckpt"

    def stored_state(self, step):
        return torch.load(self.checkpoint(step), weights_only=True)["callbacks"]["TrainmonCallback"]

    def resume_from(self, step):
        self.resuming = {"ckpt_path": self.checkpoint(step)}

    def resume_from_own(self, step):
        [path] = self.folder.glob(f"epoch=*-step={step}.ckpt")
        self.resuming = {"ckpt_path": path}

    def remove_evaluation(self):
        self.trainer.limit_val_batches, self.model.validation_step = 1.0, None

    def prepare_second_call(self):
        self.model.train()
        self.trainer.fit_loop.max_epochs = 2

    def block_save(self, step):
        self.at[step], self.at[step + 1] = self.folder.touch, self.folder.unlink
        self.folder.parent.mkdir(parents=True, exist_ok=True)

    def checkpoints(self):
        """The steps of those that trainmon wrote."""
        return sorted(int(path.stem.split("=")[1]) for path in self.folder.glob("last-step=*"))


def job(
    folder, settings, *, epochs=None, accumulation=1, own_saves=None, own_evaluations=None, **args
):
    """A Job in the words that all frameworks share. The own intervals are steps, or "epoch"."""
    if epochs:
        args["max_epochs"] = epochs
    if own_saves:
        steps = None if own_saves == "epoch" else own_saves
        args["callbacks"] = [ModelCheckpoint(every_n_train_steps=steps)]
    if own_evaluations not in (None, "epoch"):
        args |= {"val_check_interval": own_evaluations, "check_val_every_n_epoch": None}
    return Job(folder, settings, accumulate_grad_batches=accumulation, **args)


def resumable_job(folder, settings, **args):
    """All batches are alike, since Lightning reads the data from its start again."""
    own = [ModelCheckpoint(save_last=True)]
    return job(folder, settings, data=rows(1).repeat(10, 1), callbacks=own, **args)
