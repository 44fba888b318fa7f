import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

import trainmon

pytestmark = pytest.mark.slow


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)  # as in a new process
    yield Accelerator(cpu=True, gradient_accumulation_steps=2)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_a_requested_evaluation_that_raises_costs_no_leftover_step(accelerator):
    loader, held_out = accelerator.prepare(DataLoader(torch.zeros(5)), DataLoader(torch.zeros(3)))

    def evaluate(step):
        for _ in rec.batches(held_out):
            raise OSError("the validation data is gone")

    with trainmon.Recorder(total_epochs=1, evaluate=evaluate, serve=False) as rec:
        rec.request_evaluation()
        for _ in rec.batches(loader):
            with accelerator.accumulate():
                if accelerator.sync_gradients:
                    rec.step()
    assert rec.status().step == 3
