"""Needs a CUDA device, so `make test` leaves it out. Run it with `make test-gpu`."""

import signal

import torch

from trainmon import Checkpoints, Recorder


def train(folder, stop_at=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)
    scaler, noise = torch.amp.GradScaler(growth_interval=2), torch.Generator("cuda").manual_seed(1)
    totals = {"loss": 0.0}
    state = {
        "model": model,
        "optimizer": optimizer,
        "scaler": scaler,
        "noise": noise,
        "totals": totals,
    }
    with Recorder(total_steps=12, state=state, checkpoints=folder, serve=False) as rec:
        for step in rec.steps():
            with torch.autocast("cuda"):
                loss = (
                    model(torch.randn(8, 4, device="cuda", generator=noise)).float().square().mean()
                )
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            totals["loss"] += loss.detach()
            if step == stop_at:
                signal.raise_signal(signal.SIGTERM)
            rec.step(loss=loss)
    return [*model.parameters(), totals["loss"]]


def test_a_run_on_the_device_resumes_bit_for_bit(tmp_path):
    train(tmp_path / "stopped", stop_at=6)
    stored = torch.load(Checkpoints(tmp_path / "stopped").latest() / "model.pt", weights_only=True)
    assert all(tensor.is_cpu for tensor in stored.values())
    assert all(map(torch.equal, train(tmp_path / "stopped"), train(tmp_path / "undisturbed")))
