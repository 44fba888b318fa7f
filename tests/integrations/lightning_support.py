"""A tiny LightningModule that scripts what happens around it."""

import os
import re
import shutil

import lightning.pytorch
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.integrations import streams
from tests.integrations.streams import BATCH, Stream
from tests.integrations.support import ScriptedJob
from trainmon.integrations.lightning import TrainmonCallback

__all__ = [
    "AsyncCheckpointIO",
    "CSVLogger",
    "EarlyStopping",
    "Job",
    "ModelCheckpoint",
    "Stream",
    "TorchCheckpointIO",
    "TrainmonCallback",
]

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
        loss = job.shown(self.layer(batch).square().mean(), self.global_step + 1)
        job.losses.append(loss.item())
        self.log("train/size", float(index))
        return loss

    def validation_step(self, batch, index):
        self.job.in_evaluation_batch()
        self.log("score", float(self.global_step), sync_dist=True)

    def on_validation_end(self):
        score = self.trainer.callback_metrics[SCORE].item()
        self.job.in_evaluation_end(self.global_step, score)

    def on_train_epoch_end(self):
        self.job.epoch_ends.append((self.current_epoch, self.global_step))

    def on_save_checkpoint(self, checkpoint):
        self.job.spend(5)
        self.job.saves.append(self.global_step)

    def configure_optimizers(self):
        self.job.planned = self.trainer.estimated_stepping_batches  # starts the loader's workers
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class Sensitive(Scripted):
    """Its weights show a hook or a scheduler's step that was left out or repeated."""

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.log("mean loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        self.layer.bias.data += 0.1

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.layer.weight.data *= 0.9

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
        schedulers = [
            {"monitor": "train/size", "interval": "step"},
            {"monitor": "mean loss", "interval": "epoch"},
        ]
        for each in schedulers:  # nothing passes this threshold, so each call lowers the rate
            each["scheduler"] = ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=1)
        return [optimizer], schedulers


class Averaging(Scripted):
    """Swaps in other weights by its own hooks, as a hand-written moving average does."""

    def on_validation_start(self):
        self.layer.weight.data.neg_()

    def on_validation_end(self):
        self.layer.weight.data.neg_()
        super().on_validation_end()


class Manual(Scripted):
    """Returns no loss, and only logs one."""

    def __init__(self, job):
        super().__init__(job)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        loss, optimizer = super().training_step(batch, index), self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log("critic", loss)


class Picklable(lightning.pytorch.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class SpawningData(lightning.pytorch.LightningDataModule):
    """Its worker gets a copy of it, and with that of the trainer and of every callback."""

    def collate(self, items):
        return torch.stack(items)

    def train_dataloader(self):
        worker = {"num_workers": 1, "multiprocessing_context": "spawn"}
        return DataLoader(rows(1), BATCH, collate_fn=self.collate, **worker)


def bare_trainer(folder, package=lightning.pytorch, **args):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"num_sanity_val_steps": 0, "accelerator": "cpu", **quiet}
    return package.Trainer(default_root_dir=folder, **(defaults | args))


class Job(ScriptedJob):
    """With a clock, a batch takes 1 s, a validation 10 s a batch, and a save 5 s."""

    RESUME = "ckpt_path"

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
        module=Scripted,
        loader=DataLoader,
        **args,
    ):
        torch.manual_seed(0)
        super().__init__(TrainmonCallback, settings)
        self.folder, self.losses = folder / "checkpoints", []
        self.model = type("Model", (module, package.LightningModule), {})(self)
        self.hooks = self.model
        self.loader = loader(rows(10) if data is None else data, BATCH, num_workers=workers)
        self.validation = DataLoader(rows(evaluation), BATCH) if evaluation else None
        defaults = {
            "max_epochs": -1 if "max_steps" in args else 1,
            "limit_val_batches": 1.0 if evaluation else 0,
            "enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks),
        }
        callbacks = [*callbacks, *filter(None, [self.callback])]
        self.trainer = bare_trainer(folder, package, callbacks=callbacks, **(defaults | args))

    def train(self, **kwargs):
        self.trainer.fit(self.model, self.loader, self.validation, **self.resuming, **kwargs)
        return self.callback and self.recorder.status()

    @property
    def global_step(self):
        return self.trainer.global_step

    def checkpoint(self, step):
        return self.folder / f"last-step={step}.ckpt"

    def damage(self, step):
        os.truncate(self.checkpoint(step), 100)

    def stored_state(self, step):
        return torch.load(self.checkpoint(step), weights_only=True)["callbacks"]["TrainmonCallback"]

    def resume_from(self, step):
        self.resuming = {"ckpt_path": self.checkpoint(step)}

    def resume_from_own(self, step):
        [path] = self.folder.glob(f"epoch=*-step={step}.ckpt")
        self.resuming = {"ckpt_path": path}

    def after_update(self, step, work):
        class Hook(lightning.pytorch.Callback):
            def on_train_batch_end(self, trainer, *_):
                if trainer.global_step == step:
                    work()

        self.trainer.callbacks.insert(0, Hook())

    def remove_evaluation(self):
        self.trainer.limit_val_batches, self.model.validation_step = 1.0, None

    def prepare_second_call(self):
        self.model.train()
        self.trainer.fit_loop.max_epochs = 2

    def block_save(self, step):
        self.at[step] = lambda: (shutil.rmtree(self.folder), self.folder.touch())
        self.at[step + 1] = self.folder.unlink

    def checkpoints(self):
        """The steps of those that trainmon wrote."""
        return sorted(
            int(re.split("[=-]", path.stem)[2]) for path in self.folder.glob("last-step=*")
        )


def job(
    folder, settings, *, epochs=None, accumulation=1, own_saves=None, own_evaluations=None, **args
):
    """A Job in the words that all frameworks share. The own intervals are steps, or "epoch"."""
    if keep := args.pop("keep", None):
        settings = {**settings, "keep": keep}
    if epochs:
        args["max_epochs"] = epochs
    if own_saves:
        steps = None if own_saves == "epoch" else own_saves
        args["callbacks"] = [ModelCheckpoint(every_n_train_steps=steps)]
    if own_evaluations not in (None, "epoch"):
        args |= {"val_check_interval": own_evaluations, "check_val_every_n_epoch": None}
    return Job(folder, settings, accumulate_grad_batches=accumulation, **args)


def pose_as(monkeypatch, version):
    for package in ("lightning.pytorch", "pytorch_lightning"):
        monkeypatch.setattr(f"{package}.__version__", version)


def resumable_job(folder, settings, **args):
    """Five batches an epoch, in steps of two. Lightning leaves it to the loader to resume."""
    args = {"callbacks": [ModelCheckpoint(save_last=True)], "evaluation": 3, **args}
    parts = {"data": rows(5), "loader": StatefulDataLoader, "module": Sensitive}
    return job(folder, settings, accumulation=2, **parts, **args)
