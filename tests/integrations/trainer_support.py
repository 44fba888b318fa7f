"""A tiny language model for the Trainer, and a callback that scripts what happens around it."""

import torch
from torch.utils.data import IterableDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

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
    """Notes what the Trainer does, and calls `at[step]` in the middle of that step."""

    def __init__(self, clock, at):
        self.clock, self.at = clock, at
        self.saves, self.evaluations, self.logs = [], [], []
        self.evaluation_batches = 0
        self.at_evaluation_batch = {}

    def spend(self, seconds):
        if self.clock:
            self.clock.advance(seconds)

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        self.spend(1)
        self.at.pop(state.global_step + 1, lambda: None)()

    def on_prediction_step(self, args, state, control, **kwargs):
        self.spend(10)
        self.evaluation_batches += 1
        self.at_evaluation_batch.pop(self.evaluation_batches, lambda: None)()

    def on_evaluate(self, args, state, control, **kwargs):
        self.evaluations.append(state.global_step)

    def on_save(self, args, state, control, **kwargs):
        self.saves.append(state.global_step)

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.logs.append(state.global_step)


class Job:
    """With a clock, a step takes 1 s, an evaluation 10 s a batch, and a save 5 s."""

    def __init__(self, folder, settings=None, *, data=None, evaluation=3, metrics=None, **args):
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=32, n_positions=LENGTH, n_embd=8, n_layer=1, n_head=1)
        config.bos_token_id = config.eos_token_id = 0
        self.folder, self.at, self.statuses = folder, {}, {}
        self.script = script = Script((settings or {}).get("clock"), self.at)
        self.callback = None
        if settings is not None:
            self.callback = TrainmonCallback(**{"serve": False, **settings})

        class Model(GPT2LMHeadModel):
            def save_pretrained(self, *args, **kwargs):
                script.spend(5)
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
        self.trainer = Trainer(
            Model(config),
            TrainingArguments(str(folder), **{**defaults, **args}),
            train_dataset=examples(10) if data is None else data,
            eval_dataset=examples(evaluation) if evaluation else None,
            compute_metrics=metrics,
            callbacks=[*filter(None, [self.callback]), script],
        )

    @property
    def recorder(self):
        return self.callback.recorder

    def look_after(self, step):
        """Keeps the status as it is once `step` is over."""
        self.at[step + 1] = lambda: self.statuses.update({step: self.recorder.status()})

    def train(self, **kwargs):
        self.trainer.train(**kwargs)
        return self.callback and self.recorder.status()

    def checkpoints(self):
        return sorted(int(path.name.split("-")[1]) for path in self.folder.glob("checkpoint-*"))

    def weights(self):
        return torch.cat([p.detach().flatten() for p in self.trainer.model.parameters()]).tolist()
