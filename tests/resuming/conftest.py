import pytest
import torch

import trainmon


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def recorder(out):
    def make(state, **settings):
        defaults = {"serve": False, "progress": False, "checkpoints": out}
        return trainmon.Recorder("test", state=state, **defaults | settings)

    return make


@pytest.fixture
def count(recorder):
    """Runs a loop that adds 1 to the model's bias at each step. Returns the steps that it took."""

    def run(total_steps, state=(), model=None, **settings):
        model, taken = model or counter(), []
        with recorder({"model": model, **dict(state)}, total_steps=total_steps, **settings) as rec:
            for step in rec.steps():
                assert model.bias.item() == step
                model.bias.data += 1
                taken.append(step + 1)
                rec.step()
        return taken

    return run


def counter(inputs=1):
    model = torch.nn.Linear(inputs, 1)
    torch.nn.init.zeros_(model.bias)
    return model


def bias_in(checkpoint):
    return torch.load(checkpoint / "model.pt", weights_only=True)["bias"].item()
