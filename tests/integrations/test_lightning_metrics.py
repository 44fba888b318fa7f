"""What a module logs, in each of Lightning's ways, stands at its step in the history."""

import numpy as np
import pytest
import torch

import trainmon

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore:::.*lightning.*"),
]


def fit(folder, stop_at=None, checkpoint=None):
    import lightning

    from trainmon.integrations.lightning import TrainmonCallback

    monitor = TrainmonCallback(name="run", serve=False)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            step = self.global_step + 1.0
            self.log("both", step, on_step=True, on_epoch=True)
            if step % 3 == 0:
                self.log("third", step)
            if step == stop_at:
                monitor.recorder.request_stop()
            return self.layer(batch).sum()

        def on_train_batch_end(self, *arguments):
            self.log("late", float(self.global_step))

        def validation_step(self, batch, index):
            self.log("score", float(self.global_step))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": plateau, "monitor": "score"}]

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        default_root_dir=folder, max_epochs=2, val_check_interval=4, callbacks=[monitor], **quiet
    )
    loader = torch.utils.data.DataLoader(torch.ones(6, 1))
    trainer.fit(Module(), loader, loader, ckpt_path=checkpoint)
    return monitor.recorder.status()


def test_through_a_resume_between_a_validation_and_the_scheduler_that_reads_it(pl, tmp_path):
    fit(tmp_path, checkpoint=fit(tmp_path, stop_at=5).last_checkpoint.path)
    history = trainmon.history("run")

    def logged(name):
        has_value = np.isfinite(history[name])
        assert history[name][has_value].tolist() == history["step"][has_value].tolist()
        return history["step"][has_value].tolist()

    assert logged("both") == logged("late") == list(range(1, 13))
    assert (logged("third"), logged("score")) == ([3, 6, 9, 12], [4, 10])
    assert history["both_epoch"][-1] == 9.5
