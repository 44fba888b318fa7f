"""A tiny language model for the Trainer, and a callback that scripts what happens around it."""

import torch
from torch.utils.data import IterableDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from tests.integrations.support import ScriptedJob
from trainmon.integrations.transformers import TrainmonCallback

LENGTH = 8
BATCH = 2

torch.set_num_threads(1)  # on busy cores, threads that wait for each other take far longer


def examples(batches):
    ids = torch.randint(32, (batches * BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class SizedStream(Stream):
    def __init__(self, batches, *, declares):
        super().__init__(examples(batches))
        self.declares = declares

    def __len__(self):
        return self.declares * BATCH


class Script(TrainerCallback):
    def __init__(self, job):
        self.job = job

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        self.job.in_step(state.global_step + 1)

    def on_prediction_step(self, args, state, control, **kwargs):
        self.job.in_evaluation_batch()

    def on_evaluate(self, args, state, control, **kwargs):
        self.job.evaluations.append(state.global_step)

    def on_save(self, args, state, control, **kwargs):
        self.job.saves.append(state.global_step)

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.job.logs.append(state.global_step)


class Job(ScriptedJob):
    """With a clock, a step takes 1 s, an evaluation 10 s a batch, and a save 5 s."""

    def __init__(self, folder, settings=None, *, data=None, evaluation=3, metrics=None, **args):
        super().__init__(TrainmonCallback, settings)
        torch.manual_seed(0)
        size = {"vocab_size": 32, "n_positions": LENGTH, "n_embd": 8, "n_layer": 1, "n_head": 1}
        config = GPT2Config(**size, bos_token_id=0, eos_token_id=0)
        self.folder, self.script, self.logs = folder, Script(self), []
        spend = self.spend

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
            "disable_tqdm": True,
            "use_cpu": True,
        }
        self.model = Model(config)
        self.trainer = Trainer(
            self.model,
            TrainingArguments(str(folder), **{**defaults, **args}),
            train_dataset=examples(10) if data is None else data,
            eval_dataset=examples(evaluation) if evaluation else None,
            compute_metrics=metrics,
            callbacks=[*filter(None, [self.callback]), self.script],
        )

    def train(self, **kwargs):
        self.trainer.train(**self.resuming, **kwargs)
        return self.callback and self.recorder.status()

    def resume_from(self, step):
        self.resuming = {"resume_from_checkpoint": str(self.folder / f"checkpoint-{step}")}

    def block_save(self, step):
        (self.folder / f"checkpoint-{step}/training_args.bin").mkdir(parents=True)

    def checkpoints(self):
        return sorted(int(path.name.split("-")[1]) for path in self.folder.glob("checkpoint-*"))
