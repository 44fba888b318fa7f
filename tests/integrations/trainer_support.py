"""A tiny language model for the Trainer, and a callback that scripts what happens around it."""

import json
import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from tests.integrations import streams
from tests.integrations.streams import BATCH, Stream
from tests.integrations.support import ScriptedJob
from trainmon.integrations.transformers import TrainmonCallback

__all__ = ["Job", "Stream", "TrainmonCallback"]

LENGTH = 8
SCORE = "eval_loss"
FROM_THE_LATEST = {"resume_from_checkpoint": True}

torch.set_num_threads(1)  # on busy cores, threads that wait for each other take far longer


def examples(batches):
    ids = torch.randint(32, (batches * BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


rows = examples


class SizedStream(streams.SizedStream):
    rows = staticmethod(rows)


class Script(TrainerCallback):
    def __init__(self, job):
        self.job = job

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        self.job.in_step(state.global_step + 1)

    def on_prediction_step(self, args, state, control, **kwargs):
        self.job.in_evaluation_batch()

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        self.job.in_evaluation_end(state.global_step, metrics[SCORE])

    def on_save(self, args, state, control, **kwargs):
        self.job.saves.append(state.global_step)

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.job.logs.append(state.global_step)


class Job(ScriptedJob):
    """With a clock, a step takes 1 s, an evaluation 10 s a batch, and a save 5 s."""

    RESUME = "resume_from_checkpoint"

    def __init__(self, folder, settings=None, *, data=None, evaluation=3, metrics=None, **args):
        super().__init__(TrainmonCallback, settings)
        torch.manual_seed(0)
        size = {"vocab_size": 32, "n_positions": LENGTH, "n_embd": 8, "n_layer": 1, "n_head": 1}
        config = GPT2Config(**size, bos_token_id=0, eos_token_id=0)
        self.folder, self.script, self.logs = folder, Script(self), []
        self.hooks, spend = self.script, self.spend

        class Model(GPT2LMHeadModel):
            def save_pretrained(self, *args, **kwargs):
                spend(5)
                return super().save_pretrained(*args, **kwargs)

        defaults = {
            "per_device_train_batch_size": BATCH,
            "per_device_eval_batch_size": BATCH,
            "num_train_epochs": 1,
            "learning_rate": 0.01,
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": "none",  # transformers 4 reports to whatever is installed
            "disable_tqdm": True,
            "use_cpu": True,
        }
        self.model = Model(config)
        self.model.register_forward_hook(self._show_loss)
        self.trainer = Trainer(
            self.model,
            TrainingArguments(str(folder), **{**defaults, **args}),
            train_dataset=examples(10) if data is None else data,
            eval_dataset=examples(evaluation) if evaluation else None,
            compute_metrics=metrics,
            callbacks=[*filter(None, [self.callback]), self.script],
        )

    def _show_loss(self, model, inputs, output):
        if model.training:
            output["loss"] = self.shown(output["loss"], self.global_step + 1)

    def train(self, **kwargs):
        self.trainer.train(**self.resuming, **kwargs)
        return self.callback and self.recorder.status()

    @property
    def global_step(self):
        return self.trainer.state.global_step

    def checkpoint(self, step):
        return self.folder / f"checkpoint-{step}"

    def damage(self, step):
        os.truncate(self.checkpoint(step) / "optimizer.pt", 100)

    def stored_state(self, step):
        state = json.loads((self.checkpoint(step) / "trainer_state.json").read_text())
        return state["stateful_callbacks"]["trainmon"]

    def resume_from(self, step):
        self.resuming = {"resume_from_checkpoint": str(self.checkpoint(step))}

    def resume_from_own(self, step):
        self.trainer.args.restore_callback_states_from_checkpoint = True
        self.resume_from(step)

    def after_update(self, step, work):
        self.script.on_step_end = lambda *_, **__: work() if self.global_step == step else None

    def remove_evaluation(self):
        self.trainer.eval_dataset = None

    def prepare_second_call(self):
        """The Trainer starts afresh by itself."""

    def block_save(self, step):
        (self.checkpoint(step) / "training_args.bin").mkdir(parents=True)

    def checkpoints(self):
        return sorted(int(path.name.split("-")[1]) for path in self.folder.glob("checkpoint-*"))


def job(
    folder,
    settings,
    *,
    epochs=1,
    accumulation=1,
    workers=0,
    own_saves=None,
    own_evaluations=None,
    keep=None,
    **args,
):
    """A Job in the words that all frameworks share. The own intervals are steps, or "epoch"."""
    for action, every in (("save", own_saves), ("eval", own_evaluations)):
        if every == "epoch":
            args[f"{action}_strategy"] = "epoch"
        elif every:
            args |= {f"{action}_strategy": "steps", f"{action}_steps": every}
    args |= {"gradient_accumulation_steps": accumulation, "dataloader_num_workers": workers}
    return Job(folder, settings, num_train_epochs=epochs, **{"save_total_limit": keep, **args})


def pose_as(monkeypatch, version):
    monkeypatch.setattr("trainmon.integrations.transformers.transformers.__version__", version)


def resumable_job(folder, settings, **args):
    """Five batches an epoch, in steps of two."""
    return job(folder, settings, data=examples(5), accumulation=2, evaluation=3, **args)
