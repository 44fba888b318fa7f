"""The jobs that wrote the frameworks' stored checkpoints, and that resume from them."""

import torch

STEPS, STOP_STEP = 10, 7  # in two epochs


def zeroed_layer():
    layer = torch.nn.Linear(2, 1)
    for weights in layer.parameters():
        torch.nn.init.zeros_(weights)
    return layer


def loss_of(layer, inputs):
    return (layer(inputs) - 1).square().mean()


# All rows are alike, so that the weights do not depend on how a framework's version shuffles.
ROWS = [{"inputs": torch.tensor([1.0, 2.0])}] * 10


def train_with_transformers(folder, *, checkpoint=None, stop=False):
    """Returns the last status and the weights."""
    from transformers import Trainer, TrainingArguments

    from trainmon.integrations.transformers import TrainmonCallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = zeroed_layer()

        def forward(self, inputs):
            if stop and trainer.state.global_step + 1 == STOP_STEP:
                callback.recorder.request_stop()
            return {"loss": loss_of(self.layer, inputs)}

    arguments = TrainingArguments(
        str(folder),
        num_train_epochs=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        optim="adamw_torch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    model, callback = Model(), TrainmonCallback("trainer", serve=False)
    trainer = Trainer(model, arguments, train_dataset=ROWS, callbacks=[callback])
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return callback.recorder.status(), model.layer.weight.flatten().tolist()


def train_with_lightning(folder, *, checkpoint=None, stop=False):
    """Returns the last status and the weights."""
    from lightning.pytorch import LightningModule, Trainer

    from trainmon.integrations.lightning import TrainmonCallback

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = zeroed_layer()

        def training_step(self, batch):
            if stop and self.global_step + 1 == STOP_STEP:
                callback.recorder.request_stop()
            return loss_of(self.layer, batch["inputs"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    model, callback = Model(), TrainmonCallback("lightning", serve=False)
    trainer = Trainer(
        default_root_dir=folder,
        max_epochs=2,
        callbacks=[callback],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(ROWS, 2), ckpt_path=checkpoint)
    return callback.recorder.status(), model.layer.weight.flatten().tolist()
